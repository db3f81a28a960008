// Chooses the f16 scale and offset of a group, for a vector of groups at once.
//
//   with offsets:  offset = low, and scale = (high - offset) / peak
//   without:       scale = (whichever of low and high is further from zero) / peak
//
// The offset is rounded down and the scale away from zero. Codes are then rounded against them as
// stored, so no value is off by more than half a stored step.
#pragma once

#include <kvattn/kernel/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// To halves: away from zero in the lanes where `outward` is 1, and toward it where it is 0. Zero
/// comes out positive, so that the stored bytes do not depend on which zero a minimum kept.
KVATTN_INLINE simd::Words round_directed(Floats x, Ints outward) {
  const simd::Words nearest = simd::to_halves(x);
  const Ints zero = simd::splat(0);
  const Ints excess = simd::magnitude(simd::from_halves(nearest)) - simd::magnitude(x);
  const Ints bits = simd::widen(nearest) + (simd::shift_right(excess, 31) & outward) -
                    (simd::shift_right(zero - excess, 31) & ~outward);
  const Ints unless_zero = (zero - (bits & simd::splat(0x7fff))) >> 31;
  return simd::narrow(bits & unless_zero);
}

/// A lane for each group.
struct GroupScales {
  std::uint16_t scale_bits[lanes];
  std::uint16_t offset_bits[lanes];
  float scales[lanes];
  float offsets[lanes];

  /// For groups whose values reach from `low` to `high`.
  template <class F>
  KVATTN_STEP void fit(Floats low, Floats high) {
    simd::Words offset = simd::narrow(simd::splat(0));
    Floats extreme = simd::select_less(simd::magnitude(low), simd::magnitude(high), high, low);
    if constexpr (F::has_offsets) {
      offset = round_directed(low, simd::shift_right(simd::as_ints(low), 31));
      extreme = high - simd::from_halves(offset);
    } else if constexpr (F::peak > 0) {
      extreme = simd::as_floats(simd::magnitude(extreme));  // the opposite level exists too
    }
    const Floats scale = extreme / simd::splat(float{F::peak});
    const simd::Words rounded = round_directed(scale, simd::splat(1));
    simd::store_words(scale_bits, rounded);
    simd::store_words(offset_bits, offset);
    simd::store_floats(scales, simd::from_halves(rounded));
    simd::store_floats(offsets, simd::from_halves(offset));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
