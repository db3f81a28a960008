// How an integer format chooses a group's scale and offset.
#pragma once

#include <kvattn/core/half.hpp>
#include <kvattn/core/precision.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The nearest half at or beyond `value`, going up or down. Zero comes out positive, so that the
/// stored bytes do not depend on which zero a vector's minimum happened to keep.
inline Half round_toward(float value, bool up) {
  Half half(value);
  // Without branches, which would be mispredicted half of the time.
  const float excess = static_cast<float>(half) - value;
  const int short_of = static_cast<int>(up ? excess < 0 : excess > 0);
  const int outward = (half.bits >> 15) ^ static_cast<int>(up);
  const int bits = half.bits + short_of * (2 * outward - 1);
  half.bits = static_cast<std::uint16_t>(bits == 0x8000 ? 0 : bits);
  return half;
}

struct GroupScale {
  Half scale;
  Half offset;
};

/// Fits values from `low` to `high`. The offset rounds down and the scale outward, so that the
/// codes as stored still span the range, and no value is off by more than half a step.
template <Precision P>
GroupScale fit_scale(float low, float high) {
  constexpr int centre = traits(P).centre();
  if constexpr (traits(P).offset) {
    const Half offset = round_toward(low, false);
    return {round_toward((high - static_cast<float>(offset)) / (2 * centre - 1), true), offset};
  } else if constexpr (P == Precision::s8) {
    return {round_toward((-low > high ? -low : high) / (centre - 1), true), {}};
  } else {
    // Codes run from -8 to 7. The larger end takes -8; the other may lose up to one step.
    const float scale = (-low >= high ? low : high) / -centre;
    return {round_toward(scale, scale >= 0), {}};
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
