// Gathers 16-bit numbers, in the same way on every CPU.
#pragma once

#include <kvattn/core/index.hpp>

#include <cstdint>
#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI::simd {

/// Copies eight 16-bit numbers from `at(0)` to `at(7)` into 16 contiguous bytes. Each is
/// loaded straight into its lane, which is faster than a gather instruction.
template <class At>
KVATTN_INLINE void gather_eight(std::byte* to, At at) {
  using Eight = std::uint16_t __attribute__((vector_size(16)));
  Eight all = {};
  KVATTN_UNROLL
  for (int i = 0; i < 8; ++i) {
    std::uint16_t one = 0;
    std::memcpy(&one, at(i), sizeof one);
    all[i] = one;
  }
  std::memcpy(to, &all, sizeof all);
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
