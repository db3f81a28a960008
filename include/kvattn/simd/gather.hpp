// Gathers 16-bit numbers, in the same way on every CPU.
#pragma once

#include <kvattn/core/index.hpp>

#include <cstdint>
#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI::simd {

/// Copies eight 16-bit numbers that lie `stride` bytes apart into 16 contiguous bytes. Each is
/// loaded straight into its lane, which is faster than a gather instruction.
KVATTN_INLINE void gather_eight(std::byte* to, const std::byte* from, Index stride) {
  using Eight = std::uint16_t __attribute__((vector_size(16)));
  Eight all = {};
  KVATTN_UNROLL
  for (int i = 0; i < 8; ++i) {
    std::uint16_t one = 0;
    std::memcpy(&one, from + i * stride, sizeof one);
    all[i] = one;
  }
  std::memcpy(to, &all, sizeof all);
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
