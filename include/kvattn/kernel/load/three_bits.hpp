// Turns 3-bit codes into the 4-bit cells that kernels read, and back.
//
// A block of 3-bit codes is a block of 4-bit cells whose last quarter lies in the spare bits of the
// other three. For each i within a quarter, and k from 0 to 2:
//
//   stored[k][i] = cells[k][i] | (bit k of each nibble of cells[3][i]) << 3
#pragma once

#include <kvattn/kernel/panels.hpp>
#include <kvattn/layout/placement.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// From a block's 3-bit codes to its 4-bit cells. It reads and writes up to a vector past them.
KVATTN_STEP void widen_block(const std::byte* from, std::byte* to, Index quarter) {
  // Backwards, so that a vector which reaches into the next quarter is overwritten.
  for (Index i = round_down(quarter - 1, 4 * lanes); i >= 0; i -= 4 * lanes) {
    Ints last = simd::splat(0);
    unroll<3>([&](int k) KVATTN_LAMBDA {
      const Ints stored = simd::load_ints(from + k * quarter + i);
      simd::store_ints(to + k * quarter + i, stored & simd::splat(0x77777777));
      last = last | (simd::shift_right(stored, 3 - k) & simd::splat(0x11111111 << k));
    });
    simd::store_ints(to + 3 * quarter + i, last);
  }
}

inline void narrow_block(const std::byte* from, std::byte* to, Index quarter) {
  for (Index i = 0; i < quarter; i += 4) {
    std::uint32_t cells[4];
    copy_cells<4>(reinterpret_cast<std::byte*>(cells), 4, from + i, quarter, 4);
    unroll<3>([&](int k) KVATTN_LAMBDA { cells[k] |= (cells[3] >> k & 0x11111111) << 3; });
    copy_cells<4>(to + i, quarter, reinterpret_cast<std::byte*>(cells), 4, 3);
  }
}

KVATTN_INLINE Index quarter_bytes(const Geometry& geometry) {
  return tiled_code_bytes(geometry) / 3;
}

/// For `TileKernel::packed_tile_bytes`. Vectors may reach past the last block's cells.
inline Index widened_tile_bytes(const Geometry& geometry) {
  return round_up(4 * tile_blocks * quarter_bytes(geometry), cache_line) + cache_line;
}

/// For `TileKernel::pack_tile`.
KVATTN_KERNEL inline void widen_tile(const Geometry& geometry, const Tile& tile, Planes* to,
                                     std::byte* scratch) {
  const Index quarter = quarter_bytes(geometry);
  for (Index b = 0; b < tile_blocks; ++b, scratch += 4 * quarter) {
    const Planes block = tile.blocks[b];
    widen_block(block.codes, scratch, quarter);
    to[b] = {scratch, block.scales, block.offsets};
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
