// The prefetch instruction, which the compiler spells in one way for every CPU.
#pragma once

#include <kvattn/core/index.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

/// Prefetches a line for reading, into the CPU cache of that `Level`. The address is an integer
/// because it need not be valid.
template <int Level = 1>
KVATTN_INLINE void prefetch(Index address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
  asm volatile("");  // else g++ drops the call of a function that only prefetches
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
