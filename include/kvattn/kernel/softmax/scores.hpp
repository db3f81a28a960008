// What may happen to a row of a tile's scores before the softmax. Scores are in base 2.
//
// The functions work on whole vectors, and so may also change what lies past the tile's tokens.
#pragma once

#include <kvattn/kernel/load/cells.hpp>
#include <kvattn/kernel/softmax/state.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Overwrites the `hidden` scores, so that even a NaN among them has no effect.
inline void hide_scores(float* scores, Range hidden) {
  for (Index t = round_down(hidden.first, lanes); t < hidden.end; t += lanes) {
    const Floats x = simd::load_floats(scores + t);
    const Floats rest = simd::keep_first(simd::splat(hidden_score), hidden.end - t, x);
    simd::store_floats(scores + t, simd::keep_first(x, hidden.first - t, rest));
  }
}

/// score = cap * tanh(score / cap). An infinite score stays so, and does not pass for the cap.
inline void cap_scores(float* scores, Index tokens, float cap) {
  const Floats inverse = simd::splat(1 / cap);
  for (Index t = 0; t < tokens; t += lanes) {
    const Floats x = simd::load_floats(scores + t);
    const Floats capped = simd::tanh(x * inverse) * simd::splat(cap);
    simd::store_floats(
        scores + t, simd::select_less(simd::magnitude(x), simd::splat(infinity_bits), capped, x));
  }
}

/// For ALiBi: subtracts slope * |distance + t| from score t.
inline void slope_scores(float* scores, Index tokens, float slope, Index distance) {
  static constexpr float steps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (Index t = 0; t < tokens; t += lanes) {
    const Floats away = simd::splat(static_cast<float>(distance + t)) + simd::load_floats(steps);
    const Floats x = simd::load_floats(scores + t);
    simd::store_floats(scores + t,
                       simd::fma(simd::as_floats(simd::magnitude(away)), simd::splat(-slope), x));
  }
}

/// For a negative float its magnitude's bits, and for any other a negative number.
KVATTN_INLINE Ints depth_of(Floats x) { return simd::as_ints(x) ^ simd::splat(INT32_MIN); }

/// Adds a bias in natural units. Minus infinity hides. The lowest finite floats, which many masks
/// use, stay finite.
inline void bias_scores(float* scores, Index tokens, const float* bias) {
  constexpr float lowest = lowest_bias / log2_e;
  for (Index t = 0; t < tokens; t += lanes) {
    const Floats given = simd::load_floats(bias + t);
    const Ints depth = depth_of(given);
    const Floats kept =
        simd::select_less(depth_of(simd::splat(lowest)), depth, simd::splat(lowest), given);
    const Floats sum = simd::fma(kept, simd::splat(log2_e), simd::load_floats(scores + t));
    const Ints infinite = simd::splat(infinity_bits);
    const Floats hidden = simd::select_less(infinite, depth, given, simd::splat(hidden_score));
    simd::store_floats(scores + t, simd::select_less(depth, infinite, sum, hidden));
  }
}

/// Turns scores into factor * 2^(score - maximum), in the caller's memory and no further.
inline void exponentiate(float* scores, Index count, float maximum, float factor) {
  using Cells = FloatCells<F32Traits>;
  for (Index t = 0; t < count; t += lanes) {
    std::byte* const at = float_row(scores + t).data;
    Floats x[1] = {Cells::gather(at, Cells::size, count - t) - simd::splat(maximum)};
    simd::exp2(x);
    Cells::scatter(at, Cells::size, count - t, x[0] * simd::splat(factor));
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
