// Vectors of sixteen bytes, which every instruction set has. They take the compiler's operators.
#pragma once

#include <kvattn/simd/intrinsics.hpp>

#include <cstdint>
#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI::simd {

using Sixteen = std::int8_t __attribute__((vector_size(16)));

KVATTN_INLINE Sixteen load_sixteen(const void* from) {
  Sixteen x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
KVATTN_INLINE void store_sixteen(void* to, Sixteen x) { std::memcpy(to, &x, sizeof x); }

KVATTN_INLINE Sixteen low_nibbles(Sixteen x) { return x & 15; }
KVATTN_INLINE Sixteen high_nibbles(Sixteen x) {
  using Pairs = std::uint16_t __attribute__((vector_size(16)));  // x86 cannot shift bytes
  return low_nibbles(__builtin_bit_cast(Sixteen, __builtin_bit_cast(Pairs, x) >> 4));
}

/// Byte i of the result is byte `indices[i]` of the table. They are from 0 to 15.
KVATTN_INLINE Sixteen look_up(Sixteen table, Sixteen indices) {
#if defined(KVATTN_ISA_AVX512) || defined(KVATTN_ISA_AVX2)
  return __builtin_bit_cast(Sixteen, _mm_shuffle_epi8(__builtin_bit_cast(__m128i, table),
                                                      __builtin_bit_cast(__m128i, indices)));
#elif defined(KVATTN_ISA_NEON)
  return __builtin_bit_cast(Sixteen, vqtbl1q_s8(__builtin_bit_cast(int8x16_t, table),
                                                __builtin_bit_cast(uint8x16_t, indices)));
#else
  Sixteen found = {};
  for (int i = 0; i < 16; ++i) found[i] = table[indices[i]];
  return found;
#endif
}

/// Stores sixteen int16: `change(x)`, for a vector x of some of the bytes, with their signs.
template <class Change>
KVATTN_INLINE void store_widened(std::byte* to, Sixteen bytes, Change change) {
#if defined(KVATTN_ISA_AVX512) || defined(KVATTN_ISA_AVX2)
  using Wide = std::int16_t __attribute__((vector_size(32)));
  const Wide all =
      change(__builtin_bit_cast(Wide, _mm256_cvtepi8_epi16(__builtin_bit_cast(__m128i, bytes))));
  std::memcpy(to, &all, sizeof all);
#else
  using Narrow = std::int8_t __attribute__((vector_size(8)));
  using Wide = std::int16_t __attribute__((vector_size(16)));
  Narrow halves[2];
  std::memcpy(halves, &bytes, sizeof bytes);
  const Wide all[2] = {change(__builtin_convertvector(halves[0], Wide)),
                       change(__builtin_convertvector(halves[1], Wide))};
  std::memcpy(to, all, sizeof all);
#endif
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
