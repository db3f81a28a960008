// The rotation of the compact formats, one entry of its matrix at a time.
#pragma once

#include <kvattn/core/index.hpp>

#include <bit>

namespace kvattn::tests {

/// What m R S, of kernel/codec/rotation.hpp, makes of dim `from` in dim `to`.
inline double rotated(Index dim, Index to, Index from) {
  const Index p = dim & -dim;
  const Index m = dim / p;
  const auto flips = static_cast<std::uint32_t>(from * from) * 2654435761U >> 31;
  const int signs = std::popcount(detail::to_size(to & from & (p - 1))) + static_cast<int>(flips);
  const Index size = (to / p == from / p ? m : 0) - (m > 1 ? 2 : 0);
  return static_cast<double>(signs % 2 == 0 ? size : -size);
}

}  // namespace kvattn::tests
