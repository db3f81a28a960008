// The layouts: which way a store's four axes lie in memory.
#pragma once

#include <kvattn/core/index.hpp>

#include <array>
#include <concepts>

namespace kvattn {

/// One number for each of four axes.
using Axes = std::array<Index, 4>;

}  // namespace kvattn

namespace kvattn::detail {

enum Axis : std::size_t { slot_axis, token_axis, head_axis, dim_axis };

/// A layout as a run-time value.
struct Layout {
  bool tiled = true;
  std::array<std::size_t, 4> order = {};  // outermost first; zeros if tiled

  bool operator==(const Layout&) const = default;
};

}  // namespace kvattn::detail

namespace kvattn {

/// The kernels' own layout: blocks of 16 tokens, with the same bytes on every CPU.
struct Tiled {
  static constexpr detail::Layout layout{};
  constexpr operator detail::Layout() const { return layout; }
};

/// A plain array whose axes are listed outermost first: 0 slot, 1 token, 2 head, 3 dim.
template <std::size_t A, std::size_t B, std::size_t C, std::size_t D>
struct Order {
  static_assert(A < 4 && B < 4 && C < 4 && D < 4 && (1 << A | 1 << B | 1 << C | 1 << D) == 15,
                "an Order names each of the axes 0, 1, 2 and 3 once");
  static constexpr detail::Layout layout{false, {A, B, C, D}};
  constexpr operator detail::Layout() const { return layout; }
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
concept LayoutType = std::same_as<decltype(T::layout), const Layout>;

constexpr bool is_dim_innermost(const Layout& layout) {
  return !layout.tiled && layout.order[3] == dim_axis;
}

/// Whether each slot is contiguous.
constexpr bool is_slot_outermost(const Layout& layout) {
  return layout.tiled || layout.order[0] == slot_axis;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
