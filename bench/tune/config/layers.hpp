// Sorts a config's layers into kinds.
#pragma once

#include "tune/config/layer_types.hpp"

namespace kvattn::bench {

/// Gives an empty model its kinds, its layers, and the notes on them. Throws UnknownModel.
void add_layers(Model& model, const Fields& fields, const LayerTypes& types);

}  // namespace kvattn::bench
