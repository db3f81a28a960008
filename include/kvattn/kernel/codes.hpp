// Reads a block of integer codes as vectors of quads, and its scales as vectors of tokens.
#pragma once

#include <kvattn/kernel/cells.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

// A reader loads `steps` vectors: for each lane, that many successive quads of the summed axis.
// Strides are in bytes, from one lane to the next and from one summed cell to the next.

/// The quads are stored as they are needed.
struct TiledReader {
  static constexpr int steps = 1;
  KVATTN_INLINE static Index lane_stride(Index) { return 4; }
  KVATTN_INLINE static void load(const std::byte* from, Index, Index, Ints (&quads)[steps]) {
    quads[0] = simd::load_ints(from);
  }
};

/// The summed axis is innermost, so each lane has a line of its own.
struct AlongReader {
  static constexpr int steps = 4;
  KVATTN_INLINE static Index lane_stride(Index stride) { return stride; }
  KVATTN_INLINE static void load(const std::byte* from, Index stride, Index, Ints (&quads)[steps]) {
    simd::load_transposed(from, stride, quads);
  }
};

/// The lanes' axis is innermost, so each cell of a quad has a line of its own.
struct AcrossReader {
  static constexpr int steps = 1;
  KVATTN_INLINE static Index lane_stride(Index) { return 1; }
  KVATTN_INLINE static void load(const std::byte* from, Index, Index stride, Ints (&quads)[steps]) {
    quads[0] = simd::load_interleaved(from, stride);
  }
};

/// The unsigned codes in quads of cells: the low nibbles for part 0, the high ones for part 1.
template <Precision P>
KVATTN_INLINE Ints unsigned_codes(Ints cells, int part) {
  if constexpr (P == Precision::s8)
    return cells ^ simd::splat(static_cast<std::int32_t>(0x80808080));
  if constexpr (P == Precision::u8) return cells;
  return (part == 0 ? cells : simd::shift_right(cells, 4)) & simd::splat(0x0f0f0f0f);
}

/// One group's scales for each token of a tile: value = (code - centre) * scale + middle. Both are
/// zero past the tile's tokens, whatever the memory there holds.
template <Precision P>
struct alignas(cache_line) GroupScales {
  float scale[tile_tokens];
  float middle[tile_tokens];  // unset if the format has no offset

  [[gnu::noinline]] void load(const Geometry& geometry, const Tile& tile, Index group) {
    const Index stride = geometry.scale_token_stride;
    const Index at = group * geometry.scale_group_stride;
    prefetch_burst(*tile.ahead);
    if (stride == scale_bytes && tile.tokens == tile_tokens) [[likely]] {
      for_cells<1, tile_blocks>([&](int, int b) KVATTN_LAMBDA {
        load_block(tile, b * block_tokens, at, [](const std::byte* from, Index t) KVATTN_LAMBDA {
          return Halves::load(from + t * scale_bytes);
        });
      });
      return;
    }
    for (Index first = 0; first < tile.tokens; first += block_tokens) {
      load_block(tile, first, at, [&](const std::byte* from, Index t) KVATTN_LAMBDA {
        return simd::keep_first(Halves::gather(from + t * stride, stride, lanes),
                                tile.tokens - first - t, simd::zero());
      });
    }
    for (Index t = round_up(tile.tokens, block_tokens); t < tile_tokens; t += lanes) {
      simd::store(scale + t, simd::zero());
      simd::store(middle + t, simd::zero());
    }
  }

 private:
  using Halves = FloatCells<Precision::f16>;

  template <class Load>
  KVATTN_INLINE void load_block(const Tile& tile, Index first, Index at, Load read) {
    const std::byte* const scales = tile.blocks[block_of(first)].scales + at;
    const std::byte* const offsets = tile.blocks[block_of(first)].offsets + at;
    for_cells<1, block_tokens / lanes>([&](int, int v) KVATTN_LAMBDA {
      const Floats step = read(scales, v * lanes);
      simd::store(scale + first + v * lanes, step);
      if constexpr (traits(P).offset) {
        simd::store(
            middle + first + v * lanes,
            simd::fma(step, simd::splat(float{traits(P).centre()}), read(offsets, v * lanes)));
      }
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
