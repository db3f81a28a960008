// Plants pass keys early in a text, and asks for them at its end.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "config.hpp"

namespace engine {

struct Haystack {
  struct Answer {
    Index first;  // in `tokens`
    Index count;
  };

  std::vector<Token> tokens;
  std::vector<Answer> answers;
};

using Encode = std::function<std::vector<Token>(const std::string&)>;

/// In a shorter text, a needle could still be among the tokens that a format keeps in f16.
inline constexpr Index shortest_haystack = 512;

/// Returns as many tokens as `text` has. Lines such as "Key tiger: 58271." follow its first 64
/// tokens, as many as fit in the first quarter. They come again at the end, in reverse order, so
/// that only its name leads to a key. A text that is too short gets none.
inline Haystack plant_needles(std::span<const Token> text, const Encode& encode) {
  constexpr Index start = 64;
  constexpr std::array names = {
      "tiger",  "rabbit", "horse",  "eagle",  "whale",   "spider",  "camel",  "monkey",
      "baker",  "doctor", "farmer", "pilot",  "soldier", "teacher", "king",   "nurse",
      "castle", "bridge", "garden", "harbor", "kitchen", "library", "museum", "tower",
      "piano",  "hammer", "candle", "basket", "wagon",   "ladder",  "bottle", "clock"};
  const Index length = std::ssize(text);
  if (length < shortest_haystack) return {{text.begin(), text.end()}, {}};

  struct Needle {
    std::vector<Token> question;
    std::vector<Token> answer;
  };
  const std::vector<Token> stop = encode(".\n");
  std::vector<Needle> needles;
  Index planted = 0;
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): each run has the same keys
  for (const char* name : names) {
    const Needle needle{encode(fmt::format("Key {}: ", name)),
                        encode(std::to_string(10000 + random() % 90000))};
    const Index size = std::ssize(needle.question) + std::ssize(needle.answer) + std::ssize(stop);
    if (start + planted + size > length / 4) break;
    planted += size;
    needles.push_back(needle);
  }

  Haystack haystack;
  const auto add = [&](std::span<const Token> tokens) {
    haystack.tokens.insert(haystack.tokens.end(), tokens.begin(), tokens.end());
  };
  const auto add_line = [&](const Needle& needle) {
    add(needle.question);
    const Haystack::Answer answer{std::ssize(haystack.tokens), std::ssize(needle.answer)};
    add(needle.answer);
    add(stop);
    return answer;
  };
  add(text.first(start));
  for (const Needle& needle : needles) add_line(needle);
  add(text.subspan(start, static_cast<std::size_t>(length - start - 2 * planted)));
  std::ranges::reverse(needles);
  for (const Needle& needle : needles) haystack.answers.push_back(add_line(needle));
  return haystack;
}

}  // namespace engine
