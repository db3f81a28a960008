// What xsimd lacks on AVX2 with FMA and F16C. generic.hpp says what each operation means.
#pragma once

#include <kvattn/simd/x86.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI::simd {

inline constexpr int registers = 16;

using Words = __m128i;

KVATTN_INLINE Ints as_ints(Floats x) { return _mm256_castps_si256(x); }
KVATTN_INLINE Floats as_floats(Ints x) { return _mm256_castsi256_ps(x); }
KVATTN_INLINE Floats fma(Floats a, Floats b, Floats c) { return xsimd::fma(a, b, c); }
KVATTN_INLINE Ints shift_right(Ints x, int n) { return _mm256_srli_epi32(x, n); }

KVATTN_INLINE __m256i lanes_below(Index n) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(n)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

KVATTN_INLINE Floats keep_first(Floats x, Index n, Floats fill) {
  return _mm256_blendv_ps(fill, x, _mm256_castsi256_ps(lanes_below(n)));
}

template <int Distance>
KVATTN_INLINE Floats swap_lanes(Floats x) {
  if constexpr (Distance == 1) return _mm256_permute_ps(x, _MM_SHUFFLE(2, 3, 0, 1));
  if constexpr (Distance == 2) return _mm256_permute_ps(x, _MM_SHUFFLE(1, 0, 3, 2));
  return _mm256_permute2f128_ps(x, x, 1);
}

KVATTN_INLINE Floats select_less(Ints a, Ints b, Floats x, Floats y) {
  return _mm256_blendv_ps(y, x, _mm256_castsi256_ps(_mm256_cmpgt_epi32(b, a)));
}

KVATTN_INLINE Floats load_floats(const void* from, Index n) {
  return _mm256_maskload_ps(static_cast<const float*>(from), lanes_below(n));
}

KVATTN_INLINE Words load_words(const void* from) { return load_sixteen_bytes(from); }

/// Masked loads move 32 bits at a time, so the last word, which may be unpaired, is loaded alone.
KVATTN_INLINE Words load_words(const void* from, Index n) {
  std::int16_t last = 0;
  std::memcpy(&last, static_cast<const std::byte*>(from) + 2 * (n - 1), sizeof last);
  const __m128i is_last = _mm_cmpeq_epi16(_mm_set1_epi16(static_cast<std::int16_t>(n - 1)),
                                          _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7));
  const __m128i pairs =
      _mm_maskload_epi32(static_cast<const int*>(from), _mm256_castsi256_si128(lanes_below(n / 2)));
  return _mm_blendv_epi8(pairs, _mm_set1_epi16(last), is_last);
}

KVATTN_INLINE void store_words(void* to, Words x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), x);
}

KVATTN_INLINE Ints load_twice(const void* from) {
  return _mm256_broadcastsi128_si256(load_words(from));
}

KVATTN_INLINE Ints widen(Words x) { return _mm256_cvtepu16_epi32(x); }
KVATTN_INLINE Words narrow(Ints x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
}
KVATTN_INLINE Floats from_halves(Words halves) { return _mm256_cvtph_ps(halves); }
KVATTN_INLINE Words to_halves(Floats x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

KVATTN_INLINE __m128i load_eight_bytes(const void* from) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(from));
}
KVATTN_INLINE Ints load_bytes(const void* from) {
  return _mm256_cvtepu8_epi32(load_eight_bytes(from));
}
KVATTN_INLINE void store_bytes(void* to, Ints x) {
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packus_epi16(narrow(x), narrow(x)));
}

template <class Op>
KVATTN_INLINE Ints reduce_four(const Ints (&x)[4], Op op) {
  const Ints all = reduce_four_in_128(x, op);
  return op(all, _mm256_permute2x128_si256(all, all, 1));
}

template <class At>
KVATTN_INLINE void load_transposed(At at, Ints (&quads)[4]) {
  __m256i rows[4];
  KVATTN_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_set_m128i(load_words(at(i + 4)), load_words(at(i)));
  }
  transpose_in_128(rows, quads);
}

template <class At>
KVATTN_INLINE Ints load_interleaved(At at) {
  const __m128i low = _mm_unpacklo_epi8(load_eight_bytes(at(0)), load_eight_bytes(at(1)));
  const __m128i high = _mm_unpacklo_epi8(load_eight_bytes(at(2)), load_eight_bytes(at(3)));
  return _mm256_set_m128i(_mm_unpackhi_epi16(low, high), _mm_unpacklo_epi16(low, high));
}

KVATTN_INLINE Ints pack_bytes(const Ints (&x)[4]) {
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(x[0], x[1]), _mm256_packs_epi32(x[2], x[3]));
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

KVATTN_INLINE Ints pack_words(Ints a, Ints b) {
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
  const __m256i words = _mm256_shuffle_epi8(_mm256_packs_epi32(a, b), order);
  return _mm256_permute4x64_epi64(words, _MM_SHUFFLE(3, 1, 2, 0));
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
