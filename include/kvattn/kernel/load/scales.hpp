// Gathers a tile's scales and offsets, where its tokens' do not lie side by side.
//
//   to[block].scales[group][token] = the scale of that token and group, and the offsets likewise
#pragma once

#include <kvattn/kernel/tile.hpp>
#include <kvattn/simd/gather.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The scratch that it takes.
KVATTN_INLINE Index gathered_scale_bytes(const Geometry& geometry) {
  return geometry.packing.scale_planes * geometry.groups * tile_tokens * scale_bytes;
}

/// It reads whole blocks. `to` may be the tile's own, and those past its last token repeat the
/// first.
KVATTN_KERNEL inline void gather_scales(const Geometry& geometry, const Tile& tile, Planes* to,
                                        std::byte* scratch) {
  constexpr Index group_bytes = block_tokens * scale_bytes;
  const Index groups = geometry.groups;  // copies, which the stores below cannot alias
  const Index group_stride = geometry.scale_group_stride;
  const Index used = ceil_div(tile.tokens, block_tokens);
  const Planes start = tile.blocks[0];
  for (Index b = 0; b < used; ++b) {
    Planes block = tile.blocks[b];
    for (const Plane plane : scale_planes(geometry.packing)) {
      for (Index first = 0; first < block_tokens; first += 8) {
        Index at[8];
        unroll<8>([&](int i) KVATTN_LAMBDA {
          at[i] = tile.offsets->scales[b * block_tokens + first + i];
        });
        for (Index group = 0; group < groups; ++group) {
          const std::byte* const from = opaque(start.*plane + group * group_stride);
          simd::gather_eight(scratch + group * group_bytes + first * scale_bytes,
                             [&](int i) KVATTN_LAMBDA { return from + at[i]; });
        }
      }
      block.*plane = scratch;
      scratch += groups * group_bytes;
    }
    to[b] = block;
  }
  for (Index b = used; b < tile_blocks; ++b) to[b] = to[0];
}

}  // namespace kvattn::detail::inline KVATTN_ABI
