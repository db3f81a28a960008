// Turns bytes into text. UTF-8 is the one encoding.
#pragma once

#include <unicode/unistr.h>

#include <algorithm>
#include <string>

#include "files.hpp"

namespace engine {

using Text = icu::UnicodeString;

inline std::string to_utf8(const Text& text) {
  std::string bytes;
  return text.toUTF8String(bytes);
}

/// ICU would replace what is not UTF-8. Here that is an error.
inline Text from_utf8(const std::string& bytes) {
  Text text = Text::fromUTF8(bytes);
  if (const std::string again = to_utf8(text); again != bytes) {
    const auto odd = std::ranges::mismatch(bytes, again).in1;
    fail("the text is not UTF-8, at byte {} (line {}); save it as UTF-8, not UTF-16 or a code page",
         odd - bytes.begin(), 1 + std::count(bytes.begin(), odd, '\n'));
  }
  return text;
}

/// A file's text in UTF-8, without its byte order mark.
inline std::string read_text(const Path& path) {
  const std::string bytes = read_file(path);
  const Text text = reading(path, [&] { return from_utf8(bytes); });
  return to_utf8(text.tempSubString(text[0] == u'\uFEFF' ? 1 : 0));
}

}  // namespace engine
