// Chooses the f16 scale and offset of a group, for a vector of groups at once.
//
//   with offsets:  offset = low, and scale = (high - offset) / peak
//   without:       scale = (whichever of low and high is further from zero) / peak
//
// The offset is rounded down and the scale away from zero. Codes are then rounded against them as
// stored, so no value is off by more than half a stored step.
//
// Values that were decoded from codes need other rules, or each encoding would add to their error.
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

KVATTN_INLINE simd::Words floor_to_halves(Floats x) {
  return round_directed(x, simd::shift_right(simd::as_ints(x), 31));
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
      offset = floor_to_halves(low);
      extreme = high - simd::from_halves(offset);
    } else if constexpr (F::peak > 0) {
      extreme = simd::as_floats(simd::magnitude(extreme));  // the opposite level exists too
    }
    const Floats scale = simd::divide(extreme, simd::splat(float{F::peak}));
    set(round_directed(scale, simd::splat(1)), offset);
  }

  /// After `fit`, for a `group` that may have been decoded whole and rounded to f16 since. If its
  /// values lie on a grid, this finds the scale and the offset that they had, and so their codes.
  /// Their `low` and `high` alone would give a grid that creeps a little further each time.
  template <class F>
  KVATTN_NOINLINE void recover(Index lane, std::span<const float> group, float low, float high) {
    if (!(low < high)) return;
    const double step = (static_cast<double>(high) - static_cast<double>(low)) / F::peak;
    const auto level_of = [&](float x) {
      const int nearest = static_cast<int>(2 * static_cast<double>(x - low) / step + 1) / 2;
      return static_cast<double>(nearest);
    };
    // The line through the levels and the values, by least squares.
    const auto count = static_cast<double>(group.size());
    double levels = 0;
    double squares = 0;
    double values = 0;
    double products = 0;
    for (const float x : group) {
      const double level = level_of(x);
      levels += level;
      squares += level * level;
      values += static_cast<double>(x);
      products += level * static_cast<double>(x);
    }
    const double slope = (count * products - levels * values) / (count * squares - levels * levels);
    const Half scale(static_cast<float>(slope));
    const auto unit = static_cast<double>(static_cast<float>(scale));
    const double start = (values - unit * levels) / count;
    if (start < -double{F::largest} || start > double{F::largest}) return;
    const Half offset(static_cast<float>(start));
    for (const float x : group) {
      const double miss = static_cast<double>(x - static_cast<float>(offset)) - level_of(x) * unit;
      if (4 * miss > unit || 4 * miss < -unit) return;
    }
    scale_bits[lane] = scale.bits;
    offset_bits[lane] = offset.bits;
    scales[lane] = static_cast<float>(scale);
    offsets[lane] = static_cast<float>(offset);
  }

  /// For groups that mix decoded values with new ones. The scale is a power of two, and the offset
  /// a multiple of it. Each such grid holds all points of the coarser ones, so a value that passes
  /// through any number of them ends up less than one step of the coarsest from where it began.
  template <class F>
  KVATTN_STEP void nest(Floats low, Floats high) {
    const Floats range = high - simd::from_halves(floor_to_halves(low));
    // A half must hold the scale, and an int the offset's multiple of it.
    const Floats least = simd::max(simd::as_floats(simd::magnitude(low)) * simd::splat(0x1p-22F),
                                   simd::splat(0x1p-24F));
    const Floats most = simd::max(range * simd::splat(2 / float{F::peak + 1}), least);
    const Floats fine = simd::as_floats(simd::as_ints(most) & simd::splat(0x7f800000));
    const auto offset_for = [&](Floats scale) KVATTN_LAMBDA {
      const Floats multiple = simd::to_floats(simd::to_ints(simd::divide(low, scale))) * scale;
      return floor_to_halves(
          simd::min(simd::max(multiple, simd::splat(-F::largest)), simd::splat(F::largest)));
    };
    const Floats top = simd::max(high - simd::from_halves(offset_for(fine)), simd::zero());
    const Floats reach = fine * simd::splat(float{F::peak} + 0.5F);
    const Floats scale =
        simd::select_less(simd::magnitude(reach), simd::magnitude(top), fine + fine, fine);
    set(simd::to_halves(scale), offset_for(scale));
  }

 private:
  KVATTN_STEP void set(simd::Words scale, simd::Words offset) {
    simd::store_words(scale_bits, scale);
    simd::store_words(offset_bits, offset);
    simd::store_floats(scales, simd::from_halves(scale));
    simd::store_floats(offsets, simd::from_halves(offset));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
