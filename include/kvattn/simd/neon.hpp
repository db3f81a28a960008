// What xsimd lacks on 64-bit Arm. generic.hpp says what each operation means.
#pragma once

#include <kvattn/simd/batch.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI::simd {

inline constexpr int registers = 32;

using Words = uint16x4_t;

KVATTN_INLINE uint32x4_t as_unsigned(Ints x) { return vreinterpretq_u32_s32(x); }
KVATTN_INLINE int16x8_t as_words(Ints x) { return vreinterpretq_s16_s32(x); }
KVATTN_INLINE int8x16_t as_bytes(Ints x) { return vreinterpretq_s8_s32(x); }

KVATTN_INLINE Ints as_ints(Floats x) { return vreinterpretq_s32_f32(x); }
KVATTN_INLINE Floats as_floats(Ints x) { return vreinterpretq_f32_s32(x); }
KVATTN_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
KVATTN_INLINE Ints shift_right(Ints x, int n) { return vreinterpretq_s32_u32(as_unsigned(x) >> n); }
KVATTN_INLINE Floats nearest(Floats x) { return vrndnq_f32(x); }
KVATTN_INLINE Ints to_ints(Floats x) { return vcvtnq_s32_f32(x); }
KVATTN_INLINE Ints held(Ints x) { return x; }

/// Hides where x came from, so that -ffast-math cannot undo its rounding.
KVATTN_INLINE Floats as_rounded(float32x4_t x) {
  asm("" : "+w"(x));
  return x;
}

template <int Distance>
KVATTN_INLINE Floats swap_lanes(Floats x) {
  if constexpr (Distance == 1) return vrev64q_f32(x);
  return vextq_f32(x, x, 2);
}

KVATTN_INLINE Floats select_less(Ints a, Ints b, Floats x, Floats y) {
  return vbslq_f32(vcltq_s32(a, b), x, y);
}

KVATTN_INLINE Floats keep_first(Floats x, Index n, Floats fill) {
  return select_less(int32x4_t{0, 1, 2, 3}, splat(static_cast<std::int32_t>(n)), x, fill);
}

/// NEON has no masked loads, so this loads the first n of four elements one by one.
template <class Cell, class Vector>
KVATTN_INLINE Vector load_first(const void* from, Index n) {
  const auto cell = [&](Index i) KVATTN_LAMBDA {
    Cell x = 0;
    if (i < n) std::memcpy(&x, static_cast<const std::byte*>(from) + i * Index{sizeof x}, sizeof x);
    return x;
  };
  return Vector{cell(0), cell(1), cell(2), cell(3)};
}

KVATTN_INLINE Floats load_floats(const void* from, Index n) {
  return load_first<float, float32x4_t>(from, n);
}
KVATTN_INLINE Words load_words(const void* from, Index n) {
  return load_first<std::uint16_t, Words>(from, n);
}
KVATTN_INLINE Words load_words(const void* from) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const std::uint8_t*>(from)));
}
KVATTN_INLINE void store_words(void* to, Words x) {
  vst1_u8(static_cast<std::uint8_t*>(to), vreinterpret_u8_u16(x));
}

KVATTN_INLINE Ints load_twice(const void* from) {
  return vreinterpretq_s32_u16(vcombine_u16(load_words(from), load_words(from)));
}

KVATTN_INLINE Ints widen(Words x) { return vreinterpretq_s32_u32(vmovl_u16(x)); }
KVATTN_INLINE Words narrow(Ints x) { return vmovn_u32(as_unsigned(x)); }
KVATTN_INLINE Floats from_halves(Words halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
}
KVATTN_INLINE Words to_halves(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

KVATTN_INLINE std::uint32_t load_four_bytes(const void* from) {
  std::uint32_t four = 0;
  std::memcpy(&four, from, sizeof four);
  return four;
}
KVATTN_INLINE Ints load_bytes(const void* from) {
  return widen(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(load_four_bytes(from))))));
}
KVATTN_INLINE void store_bytes(void* to, Ints x) {
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(narrow(x), narrow(x)));
  std::memcpy(to, &bytes, lanes);
}

template <class Op>
KVATTN_INLINE Ints reduce_four(const Ints (&x)[4], Op op) {
  const Ints low = op(vuzp1q_s32(x[0], x[1]), vuzp2q_s32(x[0], x[1]));
  const Ints high = op(vuzp1q_s32(x[2], x[3]), vuzp2q_s32(x[2], x[3]));
  return op(vuzp1q_s32(low, high), vuzp2q_s32(low, high));
}

template <class At>
KVATTN_INLINE void load_transposed(At at, Ints (&quads)[4]) {
  const int32x4x2_t even = vzipq_s32(load_ints(at(0)), load_ints(at(2)));
  const int32x4x2_t odd = vzipq_s32(load_ints(at(1)), load_ints(at(3)));
  quads[0] = vzip1q_s32(even.val[0], odd.val[0]);
  quads[1] = vzip2q_s32(even.val[0], odd.val[0]);
  quads[2] = vzip1q_s32(even.val[1], odd.val[1]);
  quads[3] = vzip2q_s32(even.val[1], odd.val[1]);
}

/// Byte i of the result is byte order[i] of x, or zero if that is negative.
KVATTN_INLINE Ints shuffle_bytes(Ints x, int8x16_t order) {
  return vreinterpretq_s32_s8(vqtbl1q_s8(as_bytes(x), vreinterpretq_u8_s8(order)));
}

template <class At>
KVATTN_INLINE Ints load_interleaved(At at) {
  const uint32x4_t rows = {load_four_bytes(at(0)), load_four_bytes(at(1)), load_four_bytes(at(2)),
                           load_four_bytes(at(3))};
  return shuffle_bytes(vreinterpretq_s32_u32(rows),
                       int8x16_t{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
}

// These put the bytes for each factor in one half, which takes one widening multiply-add.
KVATTN_INLINE Ints even_bytes(Ints x) {
  return shuffle_bytes(x, int8x16_t{0, -1, 4, -1, 8, -1, 12, -1, 2, -1, 6, -1, 10, -1, 14, -1});
}
KVATTN_INLINE Ints odd_bytes(Ints x) {
  return shuffle_bytes(x, int8x16_t{1, -1, 5, -1, 9, -1, 13, -1, 3, -1, 7, -1, 11, -1, 15, -1});
}
KVATTN_INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
  const int32x4_t first = vmlal_laneq_s16(sum, vget_low_s16(as_words(a)), as_words(b), 0);
  return vmlal_high_laneq_s16(first, as_words(a), as_words(b), 1);
}

KVATTN_INLINE Ints sum_words(Ints x) { return vpaddlq_s16(as_words(x)); }
KVATTN_INLINE Ints add_words(Ints a, Ints b) {
  return vreinterpretq_s32_s16(vaddq_s16(as_words(a), as_words(b)));
}

#ifdef __ARM_FEATURE_DOTPROD
inline constexpr ByteCodes byte_codes = ByteCodes::any_signed;
KVATTN_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints factors) {
  return vdotq_s32(sum, as_bytes(codes), as_bytes(factors));
}

/// It stays in one lane, since a splat would take a vector instruction, and its address another.
struct Quad {
  float bits;
};
KVATTN_INLINE Quad load_quad(const std::byte* four) {
  Quad quad{};
  std::memcpy(&quad.bits, four, sizeof quad.bits);
  return quad;
}
KVATTN_INLINE Ints dot_bytes(Ints sum, Ints codes, Quad factors) {
  int32x4_t native = sum;
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(native) : "w"(int32x4_t(codes)), "w"(factors.bits));
  return native;
}
#else
inline constexpr ByteCodes byte_codes = ByteCodes::nibbles;
KVATTN_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints factors) {
  const int8x16_t a = as_bytes(codes);
  const int8x16_t b = as_bytes(factors);
  return vpadalq_s16(sum,
                     vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
#endif

#ifdef KVATTN_BFLOAT_DOTS
// These are in assembly because clang 14 crashes on constant vectors of bf16.
KVATTN_INLINE Words round_factors(Floats x) {
  Words rounded;
  asm("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(float32x4_t(x)));
  return rounded;
}
KVATTN_INLINE Floats pair_bfloats(Words low, Words high) {
  float32x4_t pairs;  // of the intrinsics, clang makes three instructions
  asm("zip1 %0.8h, %1.8h, %2.8h" : "=w"(pairs) : "w"(low), "w"(high));
  return pairs;
}
KVATTN_INLINE Floats dot_bfloats(Floats a, Floats b, Floats sum) {
  float32x4_t native = sum;
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(native) : "w"(float32x4_t(a)), "w"(float32x4_t(b)));
  return native;
}
#endif

KVATTN_INLINE int16x8_t low_words(Ints a, Ints b) { return vuzp1q_s16(as_words(a), as_words(b)); }

KVATTN_INLINE Ints pack_bytes(const Ints (&x)[4]) {
  return vreinterpretq_s32_s8(vuzp1q_s8(vreinterpretq_s8_s16(low_words(x[0], x[1])),
                                        vreinterpretq_s8_s16(low_words(x[2], x[3]))));
}

/// Bytes such that x = low + 256 * high, both with signs, for x of at most 127 * 256 in magnitude.
KVATTN_INLINE void split_bytes(const Ints (&x)[4], Ints& low, Ints& high) {
  const int16x8_t words[2] = {low_words(x[0], x[1]), low_words(x[2], x[3])};
  const auto plus = [&](int i, std::int16_t n) KVATTN_LAMBDA {
    return vreinterpretq_s8_s16(vaddq_s16(words[i], vdupq_n_s16(n)));
  };
  low = vreinterpretq_s32_s8(vuzp1q_s8(plus(0, 0), plus(1, 0)));
  high = vreinterpretq_s32_s8(vuzp2q_s8(plus(0, 128), plus(1, 128)));
}

KVATTN_INLINE Ints pack_words(Ints a, Ints b) {
  return shuffle_bytes(vreinterpretq_s32_s16(low_words(a, b)),
                       int8x16_t{0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15});
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
