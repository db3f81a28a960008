// Reads a sparse model's indexers, the keys that they leave to attention, and its compression.
#pragma once

#include "tune/config/layer_types.hpp"

namespace kvattn::bench {

/// The indexer that chooses the keys for a layer with this attention. Throws UnknownModel.
Attention read_indexer(const Fields& fields, const Attention& attention);

/// With two stages, the indexer that runs before that one.
Attention first_stage(const Attention& indexer);

/// What attention reads of a cache whose keys each stand for `pool` tokens.
Sparsity chosen_by(const Attention& indexer, Index pool = 1);

/// The tokens of each compressed key, in a layer of this type.
Index compression(const Fields& fields, LayerType type);

}  // namespace kvattn::bench
