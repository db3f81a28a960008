// The loops that kernels and their callers share. They need no vectors.
#pragma once

#include <kvattn/core/index.hpp>

#include <cstring>
#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// Sets of sides, arrangements or precisions, as bits.
template <class Enum>
constexpr unsigned only(Enum member) {
  return 1U << static_cast<int>(member);
}
inline constexpr unsigned every = ~0U;

template <int N>
using Constant = std::integral_constant<int, N>;

/// Calls `body(i)` for each i below N, unrolled.
template <int N, class Body>
KVATTN_STEP void unroll(Body body) {
  KVATTN_UNROLL
  for (int i = 0; i < N; ++i) body(i);
}

/// The same for `body(r, n)`, over R x N.
template <int R, int N, class Body>
KVATTN_STEP void unroll(Body body) {
  KVATTN_UNROLL
  for (int r = 0; r < R; ++r) {
    KVATTN_UNROLL
    for (int n = 0; n < N; ++n) body(r, n);
  }
}

/// Calls `use(Constant<n>)`, for an n of at most `Most`; or nothing, if n is 0.
template <int Most, class Use>
KVATTN_STEP void with_constant(Index n, Use use) {
  if (n == Most) return use(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(n, use);
}

/// Copies `n` cells of `Size` bytes between two strides.
template <Index Size>
KVATTN_INLINE void copy_cells(std::byte* to, Index to_stride, const std::byte* from,
                              Index from_stride, Index n) {
  for (Index i = 0; i < n; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, Size);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
