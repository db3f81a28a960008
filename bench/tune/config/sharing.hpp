// Which layers of a sparse model use an earlier layer's selection, or its keys.
#pragma once

#include "tune/config/layer_types.hpp"

namespace kvattn::bench {

struct LayerSharing {
  Index source = 0;          // the layer whose keys it attends to, which may be itself
  bool has_indexer = false;  // with two stages, the first
};

/// One for each layer. Throws UnknownModel.
std::vector<LayerSharing> read_sharing(const Fields& fields, const std::vector<LayerType>& types);

}  // namespace kvattn::bench
