// Terms that formats and layouts share: sides, blocks, tiles, cells and planes.
#pragma once

#include <kvattn/core/index.hpp>

#include <span>

namespace kvattn::detail {

enum class Side { keys, values };

inline constexpr Index block_tokens = 16;  // what layouts place and files store
inline constexpr Index tile_tokens = 64;   // what kernels work on
inline constexpr Index tile_blocks = tile_tokens / block_tokens;
inline constexpr Index scale_bytes = 2;  // scales and offsets are f16

/// All that a layout needs to know of a format.
struct Packing {
  Index bits = 0;          // for each value
  Index scale_planes = 0;  // 0; 1 for scales; 2 for scales and offsets
  bool quads = false;      // whether `Tiled` keeps four cells together, for byte dot products

  /// A cell is the smallest thing with an address: one value, or a byte of two 4-bit codes.
  /// 3-bit codes are addressed as 4-bit ones, once their block is widened.
  KVATTN_INLINE constexpr Index cell_bytes() const { return bits < 8 ? 1 : bits / 8; }
  KVATTN_INLINE constexpr Index per_cell() const { return bits < 8 ? 2 : 1; }
  KVATTN_INLINE constexpr bool needs_widening() const { return bits == 3; }
};

/// A plane is one of a store's arrays: codes, scales or offsets. These point to where a store, a
/// block or a token starts in each. If the format lacks a plane, its pointer still points into the
/// store, and is never read.
struct Planes {
  std::byte* codes;
  std::byte* scales;
  std::byte* offsets;
};

using Plane = std::byte* Planes::*;

/// The planes that a format has beside its codes, for a range-based loop.
KVATTN_INLINE std::span<const Plane> scale_planes(const Packing& packing) {
  static constexpr Plane both[] = {&Planes::scales, &Planes::offsets};
  return {both, to_size(packing.scale_planes)};
}

}  // namespace kvattn::detail
