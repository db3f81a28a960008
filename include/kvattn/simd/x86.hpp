// What AVX2 and AVX-512 share. generic.hpp says what each operation means.
#pragma once

#include <kvattn/simd/batch.hpp>

// Names an intrinsic that has the same name at both widths.
#ifdef KVATTN_ISA_AVX512
#define KVATTN_MM(name) _mm512_##name
#else
#define KVATTN_MM(name) _mm256_##name
#endif

// Adds the dot products of a and b to `sum` with a VNNI instruction. Undefined without VNNI.
#if defined(KVATTN_ISA_AVX512) && defined(__AVX512VNNI__)
#define KVATTN_VNNI(op, sum, a, b) asm(op " {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(KVATTN_ISA_AVX2) && defined(__AVXVNNI__)
#define KVATTN_VNNI(op, sum, a, b) \
  asm("%{vex%} " op " {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(a), "x"(b))
#endif

namespace kvattn::detail::inline KVATTN_ABI::simd {

using Native = Ints::register_type;  // __m256i or __m512i, which converts to and from Ints

KVATTN_INLINE Floats nearest(Floats x) { return xsimd::nearbyint(x); }
KVATTN_INLINE Ints to_ints(Floats x) { return KVATTN_MM(cvtps_epi32)(x); }
KVATTN_INLINE Ints even_bytes(Ints x) { return x & splat(0x00ff00ff); }
KVATTN_INLINE Ints odd_bytes(Ints x) { return KVATTN_MM(srli_epi16)(x, 8); }
KVATTN_INLINE Ints sum_words(Ints x) { return KVATTN_MM(madd_epi16)(x, KVATTN_MM(set1_epi16)(1)); }

KVATTN_INLINE __m128i load_sixteen_bytes(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

/// `reduce_four` within each 128 bits.
template <class Op>
KVATTN_INLINE Ints reduce_four_in_128(const Ints (&x)[4], Op op) {
  const Ints low = op(KVATTN_MM(unpacklo_epi32)(x[0], x[1]), KVATTN_MM(unpackhi_epi32)(x[0], x[1]));
  const Ints high =
      op(KVATTN_MM(unpacklo_epi32)(x[2], x[3]), KVATTN_MM(unpackhi_epi32)(x[2], x[3]));
  return op(KVATTN_MM(unpacklo_epi64)(low, high), KVATTN_MM(unpackhi_epi64)(low, high));
}

/// Transposes the 4 x 4 matrix of 32-bit lanes within each 128 bits.
KVATTN_INLINE void transpose_in_128(const Native (&rows)[4], Ints (&columns)[4]) {
  const Native low01 = KVATTN_MM(unpacklo_epi32)(rows[0], rows[1]);
  const Native high01 = KVATTN_MM(unpackhi_epi32)(rows[0], rows[1]);
  const Native low23 = KVATTN_MM(unpacklo_epi32)(rows[2], rows[3]);
  const Native high23 = KVATTN_MM(unpackhi_epi32)(rows[2], rows[3]);
  columns[0] = KVATTN_MM(unpacklo_epi64)(low01, low23);
  columns[1] = KVATTN_MM(unpackhi_epi64)(low01, low23);
  columns[2] = KVATTN_MM(unpacklo_epi64)(high01, high23);
  columns[3] = KVATTN_MM(unpackhi_epi64)(high01, high23);
}

/// Keeps a vector that was loaded in a register, where g++ would load it again for each use.
KVATTN_INLINE Ints held(Native x) {
  asm("" : "+v"(x));
  return x;
}

// The running sums of dot products are added in assembly. Given intrinsics, g++ regroups a chain of
// additions into a tree and keeps each sum in two types, and so runs out of registers.

KVATTN_INLINE Ints add_words(Native sum, Native x) {
  asm("vpaddw {%1, %0, %0|%0, %0, %1}" : "+v"(sum) : "v"(x));
  return sum;
}

#ifdef KVATTN_VNNI
inline constexpr ByteCodes byte_codes = ByteCodes::any_unsigned;
KVATTN_INLINE Ints dot_words(Native sum, Native a, Native b) {
  KVATTN_VNNI("vpdpwssd", sum, a, b);
  return sum;
}
KVATTN_INLINE Ints dot_bytes(Native sum, Native codes, Native factors) {
  KVATTN_VNNI("vpdpbusd", sum, codes, factors);
  return sum;
}
#else
inline constexpr ByteCodes byte_codes = ByteCodes::nibbles_split;
KVATTN_INLINE Ints dot_words(Native sum, Native a, Native b) {
  asm("vpaddd {%1, %0, %0|%0, %0, %1}" : "+v"(sum) : "v"(KVATTN_MM(madd_epi16)(a, b)));
  return sum;
}
KVATTN_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints factors) {
  return add_words(sum, KVATTN_MM(maddubs_epi16)(codes, factors));
}
#endif

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
