// What xsimd lacks on AVX-512 F, BW, DQ and VL. generic.hpp says what each operation means.
#pragma once

#include <kvattn/simd/x86.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

inline constexpr int registers = 32;

using Words = __m256i;

KVATTN_INLINE Ints as_ints(Floats x) { return _mm512_castps_si512(x); }
KVATTN_INLINE Floats as_floats(Ints x) { return _mm512_castsi512_ps(x); }
// xsimd 8 leaves this one unfused under clang.
KVATTN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KVATTN_INLINE Ints shift_right(Ints x, int n) { return _mm512_srl_epi32(x, _mm_cvtsi32_si128(n)); }

KVATTN_INLINE __mmask16 lanes_below(Index n) {
  return static_cast<__mmask16>((1U << greater(0, lesser(n, lanes))) - 1);
}

KVATTN_INLINE Floats keep_first(Floats x, Index n, Floats fill) {
  return _mm512_mask_blend_ps(lanes_below(n), fill, x);
}

template <int Distance>
KVATTN_INLINE Floats swap_lanes(Floats x) {
  if constexpr (Distance == 1) return _mm512_permute_ps(x, _MM_SHUFFLE(2, 3, 0, 1));
  if constexpr (Distance == 2) return _mm512_permute_ps(x, _MM_SHUFFLE(1, 0, 3, 2));
  if constexpr (Distance == 4) return _mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(2, 3, 0, 1));
  return _mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(1, 0, 3, 2));
}

KVATTN_INLINE Floats select_less(Ints a, Ints b, Floats x, Floats y) {
  return _mm512_mask_blend_ps(_mm512_cmplt_epi32_mask(a, b), y, x);
}

KVATTN_INLINE Floats load_floats(const void* from, Index n) {
  return _mm512_maskz_loadu_ps(lanes_below(n), from);
}
KVATTN_INLINE Words load_words(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
KVATTN_INLINE Words load_words(const void* from, Index n) {
  return _mm256_maskz_loadu_epi16(lanes_below(n), from);
}
KVATTN_INLINE void store_words(void* to, Words x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), x);
}

KVATTN_INLINE Ints load_twice(const void* from) { return _mm512_broadcast_i64x4(load_words(from)); }

KVATTN_INLINE Ints widen(Words x) { return _mm512_cvtepu16_epi32(x); }
KVATTN_INLINE Words narrow(Ints x) { return _mm512_cvtepi32_epi16(x); }
KVATTN_INLINE Floats from_halves(Words halves) { return _mm512_cvtph_ps(halves); }
KVATTN_INLINE Words to_halves(Floats x) {
  return _mm512_maskz_cvtps_ph(lanes_below(lanes), x, _MM_FROUND_TO_NEAREST_INT);
}

KVATTN_INLINE Ints load_bytes(const void* from) {
  return _mm512_cvtepu8_epi32(load_sixteen_bytes(from));
}
KVATTN_INLINE void store_bytes(void* to, Ints x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8(x));
}

template <class Op>
KVATTN_INLINE Ints reduce_four(const Ints (&x)[4], Op op) {
  const Ints all = reduce_four_in_128(x, op);
  const Ints half = op(all, _mm512_shuffle_i32x4(all, all, _MM_SHUFFLE(1, 0, 3, 2)));
  return op(half, _mm512_shuffle_i32x4(half, half, _MM_SHUFFLE(2, 3, 0, 1)));
}

/// Sixteen bytes from each of four places, side by side.
template <class At>
KVATTN_INLINE __m512i load_four_rows(At at) {
  __m512i rows = _mm512_castsi128_si512(load_sixteen_bytes(at(0)));
  rows = _mm512_inserti32x4(rows, load_sixteen_bytes(at(1)), 1);
  rows = _mm512_inserti32x4(rows, load_sixteen_bytes(at(2)), 2);
  return _mm512_inserti32x4(rows, load_sixteen_bytes(at(3)), 3);
}

template <class At>
KVATTN_INLINE void load_transposed(At at, Ints (&quads)[4]) {
  __m512i rows[4];
  KVATTN_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = load_four_rows([&](int k) KVATTN_LAMBDA { return at(i + 4 * k); });
  }
  transpose_in_128(rows, quads);
}

/// Transposes the 4 x 4 matrix of 32-bit lanes.
KVATTN_INLINE __m512i transpose_lanes(__m512i x) {
  return _mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), x);
}

template <class At>
KVATTN_INLINE Ints load_interleaved(At at) {
  const __m512i order =
      _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  return _mm512_shuffle_epi8(transpose_lanes(load_four_rows(at)), order);
}

#if defined(KVATTN_BFLOAT_DOTS) || defined(KVATTN_UNIT_AMX)
KVATTN_INLINE Words round_factors(Floats x) {
  return __builtin_bit_cast(Words, _mm512_cvtneps_pbh(x));
}
KVATTN_INLINE Floats pair_bfloats(Words low, Words high) {
  const Ints lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const Ints order = lane | shift_left(lane + splat(32), 16);
  return as_floats(
      _mm512_permutex2var_epi16(_mm512_castsi256_si512(low), order, _mm512_castsi256_si512(high)));
}
KVATTN_INLINE Floats dot_bfloats(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, __m512(a)),
                          __builtin_bit_cast(__m512bh, __m512(b)));
}
#endif

KVATTN_INLINE Ints pack_bytes(const Ints (&x)[4]) {
  return transpose_lanes(
      _mm512_packs_epi16(_mm512_packs_epi32(x[0], x[1]), _mm512_packs_epi32(x[2], x[3])));
}

KVATTN_INLINE Ints pack_words(Ints a, Ints b) {
  const __m512i order =
      _mm512_broadcast_i32x4(_mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
  const __m512i words = _mm512_shuffle_epi8(_mm512_packs_epi32(a, b), order);
  return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), words);
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
