// Selects the instruction set, and builds the operations that are the same on all of them.
#pragma once

#include <kvattn/core/index.hpp>
#include <kvattn/simd/isa_name.hpp>

#if defined(KVATTN_ISA_AVX512)
#include <kvattn/simd/avx512.hpp>
#elif defined(KVATTN_ISA_AVX2)
#include <kvattn/simd/avx2.hpp>
#elif defined(KVATTN_ISA_NEON)
#include <kvattn/simd/neon.hpp>
#else
#include <kvattn/simd/generic.hpp>
#ifdef __AVX2__
#pragma message("kvattn: add -mfma -mf16c to -mavx2, or the slow generic kernels are used")
#endif
#endif

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI::simd {

KVATTN_INLINE Floats zero() { return splat(0.0F); }

/// A vector whose `/` is correctly rounded, as it must be for all CPUs to store the same bytes. On
/// NEON, older releases of xsimd refine an estimate of the reciprocal.
#ifdef KVATTN_ISA_NEON
using Divisible = float32x4_t;
#else
using Divisible = Floats;
#endif

KVATTN_INLINE Floats divide(Divisible a, Divisible b) { return a / b; }

/// The bits of |x|. As integers they order as the floats do, with infinity and then NaN on top, so
/// their maximum cannot lose a NaN as a float maximum can.
KVATTN_INLINE Ints magnitude(Floats x) { return as_ints(x) & splat(INT32_MAX); }

KVATTN_INLINE Floats from_bfloats(Words x) { return as_floats(shift_left(widen(x), 16)); }

KVATTN_INLINE Words to_bfloats(Floats x) {
  // A NaN is cut down to the plain quiet one, whose rounding cannot carry into the sign.
  const Ints excess = max(magnitude(x) - splat(0x7fc00000), splat(0));
  const Ints bits = magnitude(x) - excess;
  const Ints rounded = bits + splat(0x7fff) + (shift_right(bits, 16) & splat(1));
  const Ints is_nan = shift_right(splat(0x7f800000) - bits, 31);
  return narrow(shift_right(rounded | (as_ints(x) & splat(INT32_MIN)), 16) | shift_left(is_nan, 6));
}

/// Whether `dot_words` takes any two int16 in a lane, at twice the rate of float products.
#if defined(KVATTN_ISA_AVX512) || defined(KVATTN_ISA_AVX2)
inline constexpr bool has_word_dots = true;
#else
inline constexpr bool has_word_dots = false;
#endif
/// Whether `dot_bytes` takes any unsigned and signed bytes, at twice that rate again.
inline constexpr bool has_byte_dots = has_word_dots && byte_codes == ByteCodes::any_unsigned;
inline constexpr bool has_bfloat_dots = KVATTN_BIT(KVATTN_BFLOAT_DOTS) == 1;

#if !defined(KVATTN_BFLOAT_DOTS) && !defined(KVATTN_UNIT_AMX)
// Kernels use these three only where the CPU has them. There, subnormal numbers may count as zero.
KVATTN_INLINE Words round_factors(Floats x) { return to_bfloats(x); }

/// Each lane holds the bits of two bf16, the one from `low` first.
KVATTN_INLINE Floats pair_bfloats(Words low, Words high) {
  return as_floats(widen(low) | shift_left(widen(high), 16));
}

/// Adds to each lane the dot product of two such pairs.
KVATTN_INLINE Floats dot_bfloats(Floats a, Floats b, Floats sum) {
  const auto low = [](Floats x) { return as_floats(shift_left(as_ints(x), 16)); };
  const auto high = [](Floats x) { return as_floats(as_ints(x) & splat(-0x10000)); };
  return fma(low(a), low(b), fma(high(a), high(b), sum));
}
#endif

/// Places that lie `stride` bytes apart, for `load_transposed` and `load_interleaved`.
KVATTN_INLINE auto strided(const std::byte* first, Index stride) {
  return [=](int i) KVATTN_LAMBDA { return first + i * stride; };
}

/// Four bytes, in every lane.
KVATTN_INLINE Ints splat_quad(const std::byte* four) {
  std::int32_t quad = 0;
  std::memcpy(&quad, four, sizeof quad);
  return splat(quad);
}

#if !defined(KVATTN_ISA_NEON) || !defined(__ARM_FEATURE_DOTPROD)
/// The same, as the factors of `dot_bytes` only.
using Quad = Ints;
KVATTN_INLINE Quad load_quad(const std::byte* four) { return splat_quad(four); }
#endif

#ifdef KVATTN_ISA_NEON
/// Whether a vector takes so little work that the upkeep of a loop counts beside it.
inline constexpr bool has_short_steps = true;
#else
inline constexpr bool has_short_steps = false;

/// Bytes such that x = low + 256 * high, both with signs, for x of at most 127 * 256 in magnitude.
KVATTN_INLINE void split_bytes(const Ints (&x)[4], Ints& low, Ints& high) {
  Ints lows[4];
  Ints highs[4];
  KVATTN_UNROLL
  for (int v = 0; v < 4; ++v) {
    highs[v] = (x[v] + splat(128)) >> 8;
    lows[v] = x[v] - shift_left(highs[v], 8);
  }
  low = pack_bytes(lows);
  high = pack_bytes(highs);
}
#endif

// Operations for `reduce_four`, which moves floats as their bits.
inline constexpr auto add_floats = [](Ints a, Ints b) KVATTN_LAMBDA {
  return as_ints(as_floats(a) + as_floats(b));
};
inline constexpr auto max_floats = [](Ints a, Ints b) KVATTN_LAMBDA {
  return as_ints(max(as_floats(a), as_floats(b)));
};
inline constexpr auto add_ints = [](Ints a, Ints b) KVATTN_LAMBDA -> Ints { return a + b; };
inline constexpr auto max_ints = [](Ints a, Ints b) KVATTN_LAMBDA { return max(a, b); };

/// All lanes of one vector, joined by `op`.
template <class Op>
KVATTN_INLINE float reduce(Floats x, Op op) {
  const Ints bits = as_ints(x);
  float totals[lanes];
  store_floats(totals, as_floats(reduce_four({bits, bits, bits, bits}, op)));
  return totals[0];
}

/// 2^x for x below 127, within 3e-7; exactly 1 at 0, and 0 below -126.5. Minus infinity gives NaN,
/// as NaN does, so that an infinite key cannot pass for an unimportant one. It works on N vectors
/// in step, because each alone is one long chain of dependent operations.
template <int N>
KVATTN_INLINE void exp2(Floats (&x)[N]) {
  constexpr float leading = 0.0013264727F;
  constexpr float coefficients[] = {0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1.0F};
#ifdef KVATTN_ISA_NEON
  // Here conversions are slow, and each constant that is added to takes a copy. So a sum does the
  // rounding, and leaves the exponent in its low bits; and the terms go in pairs.
  constexpr float rounder = 0x1.8p23F;
  KVATTN_UNROLL
  for (Floats& own : x) {
    const Floats sum = as_rounded(own + splat(rounder + 127));
    const Floats fraction = own - as_rounded(sum - splat(rounder + 127));
    const Floats square = fraction * fraction;
    Floats power = fma(fraction, splat(leading), splat(coefficients[0]));
    power = fma(power, square, fma(fraction, splat(coefficients[1]), splat(coefficients[2])));
    power = fma(power, square, fma(fraction, splat(coefficients[3]), splat(coefficients[4])));
    own = power * as_floats(shift_left(as_ints(max(sum, splat(rounder))), 23));
  }
#else
  Floats fraction[N];
  Floats power[N];
  KVATTN_UNROLL
  for (int n = 0; n < N; ++n) {
    const Floats whole = nearest(x[n]);
    fraction[n] = x[n] - whole;
    power[n] = splat(leading);
    x[n] =
        as_floats(to_ints(fma(max(whole, splat(-127.0F)), splat(0x1p23F), splat(127 * 0x1p23F))));
  }
  KVATTN_UNROLL
  for (const float coefficient : coefficients) {
    KVATTN_UNROLL
    for (int n = 0; n < N; ++n) power[n] = fma(power[n], fraction[n], splat(coefficient));
  }
  KVATTN_UNROLL
  for (int n = 0; n < N; ++n) x[n] = x[n] * power[n];
#endif
}

KVATTN_INLINE Floats exp2(float x) {
  Floats result[1] = {splat(x)};
  exp2(result);
  return result[0];
}

/// Within a relative 5e-7, for x that is not NaN. It is x times a ratio of polynomials in x^2, with
/// the least largest error up to 8.5, from where on tanh is 1 as near as a float can tell.
KVATTN_INLINE Floats tanh(Floats x) {
  constexpr float above[] = {2.12993901e-5F, 3.53707891e-3F, 0.134158598F, 1.0F};
  constexpr float below[] = {3.35377296e-4F, 2.60344924e-2F, 0.46749186F, 1.0F};
  x = min(max(x, splat(-8.5F)), splat(8.5F));
  const Floats square = x * x;
  Floats numerator = splat(1.43330321e-8F);
  Floats denominator = splat(8.17189147e-7F);
  KVATTN_UNROLL
  for (int i = 0; i < 4; ++i) {
    numerator = fma(numerator, square, splat(above[i]));
    denominator = fma(denominator, square, splat(below[i]));
  }
  return x * numerator / denominator;
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
