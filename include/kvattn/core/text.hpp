// Helpers for parsing typed text, which may have any case and stray spaces.
#pragma once

#include <kvattn/core/index.hpp>

#include <string>
#include <string_view>

namespace kvattn::detail::inline KVATTN_ABI {

/// In lower case, and without the characters in `dropped`. It ignores the locale.
inline std::string lower_without(std::string_view text, std::string_view dropped) {
  std::string result;
  for (const char c : text) {
    if (dropped.find(c) != std::string_view::npos) continue;
    result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return result;
}

inline std::string_view trimmed(std::string_view text, std::string_view dropped) {
  const std::size_t first = text.find_first_not_of(dropped);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(dropped) + 1 - first);
}

/// Returns the text before the first of the `separators`, and removes both from `text`.
inline std::string_view take_until(std::string_view& text, std::string_view separators) {
  const std::string_view taken = text.substr(0, text.find_first_of(separators));
  text.remove_prefix(taken.size() < text.size() ? taken.size() + 1 : text.size());
  return taken;
}

/// Parses 1 to 15 decimal digits. Returns -1 for anything else.
inline Index parse_count(std::string_view digits) {
  if (digits.empty() || digits.size() > 15) return -1;
  Index count = 0;
  for (const char c : digits) {
    if (c < '0' || c > '9') return -1;
    count = 10 * count + (c - '0');
  }
  return count;
}

/// Prepares untrusted text for a message: quoted, shortened, and without control characters.
inline std::string in_quotes(std::string_view text) {
  constexpr std::size_t longest = 120;
  std::string result = "'";
  for (const char c : text.substr(0, longest)) {
    result += static_cast<unsigned char>(c) < ' ' || c == '\x7f' ? '?' : c;
  }
  return result.append(text.size() > longest ? "...'" : "'");
}

}  // namespace kvattn::detail::inline KVATTN_ABI
