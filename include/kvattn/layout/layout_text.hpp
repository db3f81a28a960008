// Layouts as text, "tiled" or "0,2,3,1".
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/text.hpp>
#include <kvattn/layout/layout.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline std::string to_text(const Layout& layout) {
  if (layout.tiled) return "tiled";
  std::string text;
  for (const std::size_t axis : layout.order) {
    if (!text.empty()) text += ',';
    text += static_cast<char>('0' + axis);
  }
  return text;
}

/// Also takes "0231" and "Order<0, 2, 3, 1>". Throws ArgumentError.
inline Layout parse_layout(std::string_view text) {
  const std::string plain = lower_without(text, " \t,<>()[]");
  if (plain == "tiled") return Tiled::layout;
  const std::string_view axes = std::string_view(plain).substr(plain.starts_with("order") ? 5 : 0);
  Layout layout{false, {}};
  for (std::size_t axis = 0; axis < 4; ++axis) {
    const std::size_t at = axes.find(static_cast<char>('0' + axis));
    if (axes.size() != 4 || at == std::string_view::npos) {
      fail({"there is no layout ", in_quotes(text),
            "; a layout is 'tiled', or the axes 0 to 3 in some order, like 0,2,3,1"});
    }
    layout.order[at] = axis;
  }
  return layout;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
