// The integer type of all sizes, positions and strides, and its rounding.
#pragma once

#include <kvattn/core/compiler.hpp>

#include <cstddef>
#include <cstdint>

namespace kvattn {

/// Every size, position and stride: signed, 64 bits.
using Index = std::int64_t;

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index cache_line = 64;

/// For n >= 0. Dividing unsigned lets a constant step become a plain shift.
KVATTN_INLINE constexpr Index floor_div(Index n, Index step) {
  return static_cast<Index>(static_cast<std::uint64_t>(n) / static_cast<std::uint64_t>(step));
}
KVATTN_INLINE constexpr Index ceil_div(Index n, Index step) {
  return floor_div(n + step - 1, step);
}
KVATTN_INLINE constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }
KVATTN_INLINE constexpr Index round_down(Index n, Index power_of_two) { return n & -power_of_two; }
KVATTN_INLINE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
KVATTN_INLINE constexpr Index greater(Index a, Index b) { return a < b ? b : a; }
KVATTN_INLINE constexpr std::size_t to_size(Index n) { return static_cast<std::size_t>(n); }

KVATTN_INLINE Index address_of(const void* pointer) {
  return static_cast<Index>(reinterpret_cast<std::uintptr_t>(pointer));
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::detail {

/// The half-open range [first, end). It is empty if end <= first.
struct Range {
  Index first = 0;
  Index end = 0;

  KVATTN_INLINE constexpr bool empty() const { return end <= first; }
  KVATTN_INLINE constexpr Index size() const { return greater(0, end - first); }
  KVATTN_INLINE constexpr bool contains(Index i) const { return i >= first && i < end; }
  KVATTN_INLINE constexpr Range within(Range other) const {
    return {greater(first, other.first), lesser(end, other.end)};
  }
};

}  // namespace kvattn::detail
