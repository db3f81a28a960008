// The prefetch instruction, which the compiler spells in one way for every CPU.
#pragma once

#include <kvattn/core/index.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

/// Asks for a line that will be read soon, into the cache of that `Level`. The address need not be
/// valid, so it is a number.
template <int Level = 1>
KVATTN_INLINE void prefetch(Index address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
  asm volatile("");  // else g++ drops the call of a function that only prefetches
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
