// From a kernel's type to the descriptor that a table points to.
#pragma once

#include <kvattn/kernel/load/rotated.hpp>
#include <kvattn/kernel/load/three_bits.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The descriptor of a kernel, which is compiled if this is named.
template <class Kernel>
inline constexpr TileKernel described = Kernel::describe();

/// A kernel of the 4-bit formats, as the compact format F uses it.
template <class F, Side S, class Kernel>
struct Rotated {
  static constexpr TileKernel describe() {
    TileKernel kernel = Kernel::describe();
    kernel.rotate = S == Side::keys ? rotate_queries : rotate_outputs;
    if constexpr (F::packing.needs_widening()) {
      kernel.pack_tile = widen_tile;
      kernel.packed_tile_bytes = widened_tile_bytes;
    }
    return kernel;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
