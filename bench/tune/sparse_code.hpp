// The lines to paste that only a sparse model has.
#pragma once

#include <string>

#include "tune/settings.hpp"

namespace kvattn::bench {

/// What a kind's calls take, and how they join the rest of a layer. Empty for a dense kind.
std::string sparse_constants(const Attention& attention);

}  // namespace kvattn::bench
