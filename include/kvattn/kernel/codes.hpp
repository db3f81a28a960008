// Reads a block of integer codes as vectors of quads, and its scales as vectors of tokens.
#pragma once

#include <kvattn/kernel/cells.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

// A reader loads `steps` vectors: for each lane, that many successive quads of the summed axis.
// Strides are in bytes, from one lane to the next and from one summed cell to the next. Given the
// store's own, `lane_stride` and `key_stride` return them as constants where they can.

/// The quads are stored as they are needed.
struct TiledReader {
  static constexpr int steps = 1;
  KVATTN_STEP static Index lane_stride(Index) { return 4; }
  KVATTN_STEP static Index key_stride(Index) { return block_tokens; }
  KVATTN_STEP static void load(const std::byte* from, Index, Index, Ints (&quads)[steps]) {
    quads[0] = simd::held(simd::load_ints(from));
  }
};

/// The summed axis is innermost, so each lane has a line of its own.
struct AlongReader {
  static constexpr int steps = 4;
  KVATTN_STEP static Index lane_stride(Index stride) { return stride; }
  KVATTN_STEP static Index key_stride(Index) { return 1; }
  KVATTN_STEP static void load(const std::byte* from, Index stride, Index, Ints (&quads)[steps]) {
    simd::load_transposed(from, stride, quads);
  }
};

/// The lanes' axis is innermost, so each cell of a quad has a line of its own.
struct AcrossReader {
  static constexpr int steps = 1;
  KVATTN_STEP static Index lane_stride(Index) { return 1; }
  KVATTN_STEP static Index key_stride(Index stride) { return stride; }
  KVATTN_STEP static void load(const std::byte* from, Index, Index stride, Ints (&quads)[steps]) {
    quads[0] = simd::load_interleaved(from, stride);
  }
};

/// The unsigned codes in quads of cells: the low nibbles for part 0, the high ones for part 1.
template <Precision P>
KVATTN_STEP Ints unsigned_codes(Ints cells, int part) {
  if constexpr (P == Precision::s8) {
    return cells ^ simd::splat(static_cast<std::int32_t>(0x80808080));
  }
  if constexpr (P == Precision::u8) return cells;
  return (part == 0 ? cells : simd::shift_right(cells, 4)) & simd::splat(0x0f0f0f0f);
}

/// Half a vector of 4-bit cells, as a whole one whose low nibbles are first their low ones, and
/// then their high ones.
KVATTN_STEP Ints load_both_nibbles(const std::byte* from) {
  const Ints cells = simd::load_twice(from);
  return simd::as_ints(simd::keep_first(simd::as_floats(cells), lanes / 2,
                                        simd::as_floats(simd::shift_right(cells, 4))));
}

/// What the codes of a vector of tokens stand for: value = (code - centre) * scale + middle.
struct Scaling {
  Floats scale;
  Floats middle;  // zero if the format has no offset
};

/// From adjacent halves, `at` bytes into a block's scales and offsets.
template <Precision P>
KVATTN_STEP Scaling load_scaling(const Planes& block, Index at) {
  using Halves = FloatCells<Precision::f16>;
  const Floats scale = Halves::load(block.scales + at);
  if constexpr (!traits(P).offset) return {scale, simd::zero()};
  const Floats centre = simd::splat(float{traits(P).centre()});
  return {scale, simd::fma(scale, centre, Halves::load(block.offsets + at))};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
