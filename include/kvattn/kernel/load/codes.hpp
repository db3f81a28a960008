// Loads a block's integer codes as vectors of quads, and its scales as vectors of tokens.
//
// A quad is the four codes in a 32-bit lane that a byte dot product adds up: four columns of a key,
// or four tokens of a value. That axis is the summed axis.
#pragma once

#include <kvattn/kernel/load/cells.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

// A loader fills `steps` vectors: for each lane, that many successive quads. Strides are in bytes,
// from one lane to the next and from one summed cell to the next. `lane_stride` and `key_stride`
// take the store's strides, and return them as constants where the arrangement fixes them.

/// The quads are stored as they are needed.
struct TiledLoader {
  static constexpr int steps = 1;
  KVATTN_STEP static Index lane_stride(Index) { return 4; }
  KVATTN_STEP static Index key_stride(Index) { return block_tokens; }
  KVATTN_STEP static void load(const std::byte* from, Index, Index, Ints (&quads)[steps]) {
    quads[0] = simd::held(simd::load_ints(from));
  }
};

/// The summed axis is innermost, so each lane loads from a place of its own.
struct AlongLoader {
  static constexpr int steps = 4;
  KVATTN_STEP static Index lane_stride(Index stride) { return stride; }
  KVATTN_STEP static Index key_stride(Index) { return 1; }
  KVATTN_STEP static void load(const std::byte* from, Index stride, Index, Ints (&quads)[steps]) {
    simd::load_transposed(from, stride, quads);
  }
};

/// The lanes' axis is innermost, so each cell of a quad loads from a place of its own.
struct AcrossLoader {
  static constexpr int steps = 1;
  KVATTN_STEP static Index lane_stride(Index) { return 1; }
  KVATTN_STEP static Index key_stride(Index stride) { return stride; }
  KVATTN_STEP static void load(const std::byte* from, Index, Index stride, Ints (&quads)[steps]) {
    quads[0] = simd::load_interleaved(from, stride);
  }
};

/// The unsigned codes in quads of cells. For 4-bit codes, those in one `nibble`.
template <class F>
KVATTN_STEP Ints unsigned_codes(Ints cells, int nibble) {
  if constexpr (F::flip != 0) cells = cells ^ simd::splat(static_cast<int>(F::flip * 0x01010101U));
  if constexpr (F::per_cell == 1) return cells;
  return (nibble == 0 ? cells : simd::shift_right(cells, 4)) & simd::splat(0x0f0f0f0f);
}

/// Loads half a vector of 4-bit cells. The low nibbles of the result's first half are their low
/// nibbles, and those of its second half their high ones.
KVATTN_STEP Ints load_both_nibbles(const std::byte* from) {
  const Ints cells = simd::load_twice(from);
  return simd::as_ints(simd::keep_first(simd::as_floats(cells), lanes / 2,
                                        simd::as_floats(simd::shift_right(cells, 4))));
}

/// The scales and offsets of a vector of tokens, `at` bytes into a block's scales. The offset is
/// that of the centre code, and zero in a format without offsets:
///
///   value = (code - centre) * scale + offset
template <class F>
KVATTN_STEP Scaling load_centred(const Planes& block, Index at) {
  const Floats scale = load_halves(block.scales + at);
  if constexpr (!F::has_offsets) return {scale, simd::zero()};
  return {scale, simd::fma(scale, simd::splat(float{F::centre}), load_halves(block.offsets + at))};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
