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
  KVATTN_INLINE static void prefetch(const std::byte* from, Index, Index, Index ahead) {
    simd::prefetch(from, ahead);
  }
};

/// The summed axis is innermost, so each lane has a line of its own.
struct AlongReader {
  static constexpr int steps = 4;
  KVATTN_INLINE static Index lane_stride(Index stride) { return stride; }
  KVATTN_INLINE static void load(const std::byte* from, Index stride, Index, Ints (&quads)[steps]) {
    simd::load_transposed(from, stride, quads);
  }
  KVATTN_INLINE static void prefetch(const std::byte* from, Index stride, Index, Index ahead) {
    for_cells<1, lanes>([&](int, int l) KVATTN_LAMBDA { simd::prefetch(from + l * stride, ahead); });
  }
};

/// The lanes' axis is innermost, so each cell of a quad has a line of its own.
struct AcrossReader {
  static constexpr int steps = 1;
  KVATTN_INLINE static Index lane_stride(Index) { return 1; }
  KVATTN_INLINE static void load(const std::byte* from, Index, Index stride, Ints (&quads)[steps]) {
    quads[0] = simd::load_interleaved(from, stride);
  }
  KVATTN_INLINE static void prefetch(const std::byte* from, Index, Index stride, Index ahead) {
    for_cells<1, 4>([&](int, int i) KVATTN_LAMBDA { simd::prefetch(from + i * stride, ahead); });
  }
};

/// Whether vector `n` of a panel starts on lines that the vectors before it did not touch.
template <class Reader>
KVATTN_INLINE bool starts_lines(int n) {
  return n * lanes * Reader::lane_stride(cache_line) % cache_line == 0;
}

/// The unsigned codes in quads of cells: the low nibbles for part 0, the high ones for part 1.
template <Precision P>
KVATTN_INLINE Ints unsigned_codes(Ints cells, int part) {
  if constexpr (P == Precision::s8) return cells ^ simd::splat(static_cast<std::int32_t>(0x80808080));
  if constexpr (P == Precision::u8) return cells;
  return (part == 0 ? cells : simd::shift_right(cells, 4)) & simd::splat(0x0f0f0f0f);
}

/// For one group of a vector of tokens: value = (code - centre) * scale + middle.
struct GroupScales {
  Floats scale;
  Floats middle;
};

template <Precision P>
KVATTN_INLINE GroupScales load_scales(const Geometry& geometry, const Tile& tile, Index token,
                                      Index group) {
  const Planes& block = tile.blocks[block_of(token)];
  const Index stride = geometry.scale_token_stride;
  const Index at = within_block(token) * stride + group * geometry.scale_group_stride;
  const auto load = [&](const std::byte* plane) KVATTN_LAMBDA {
    simd::prefetch(plane + at, tile.scales_ahead[block_of(token)]);
    return FloatCells<Precision::f16>::gather(plane + at, stride, lanes);
  };
  const Floats scale = load(block.scales);
  if constexpr (!traits(P).offset) return {scale, simd::zero()};
  return {scale, simd::fma(scale, simd::splat(float{traits(P).centre()}), load(block.offsets))};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
