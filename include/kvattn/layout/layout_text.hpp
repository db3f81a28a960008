// Layouts as text, "tiled" or "0,2,3,1", and the list of them all.
#pragma once

#include <kvattn/layout/layout.hpp>

#include <algorithm>
#include <string>
#include <vector>

namespace kvattn::detail::inline KVATTN_ABI {

/// `Tiled`, then the 24 orders.
inline std::vector<Layout> all_layouts() {
  std::vector<Layout> layouts = {Tiled::layout};
  Layout plain = Order<0, 1, 2, 3>::layout;
  do {
    layouts.push_back(plain);
  } while (std::next_permutation(plain.order.begin(), plain.order.end()));
  return layouts;
}

inline std::string to_text(const Layout& layout) {
  if (layout.tiled) return "tiled";
  std::string text;
  for (const std::size_t axis : layout.order) {
    if (!text.empty()) text += ',';
    text += static_cast<char>('0' + axis);
  }
  return text;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
