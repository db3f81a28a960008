// Works out which layers of a sparse model attend to a selection, or to compressed keys.
#pragma once

#include "tune/config/layer_types.hpp"

namespace kvattn::bench {

/// As `read_layer_types`, for any style of model. A sparse one has a count. Throws UnknownModel.
std::vector<LayerType> read_sparse_types(const Fields& fields);

}  // namespace kvattn::bench
