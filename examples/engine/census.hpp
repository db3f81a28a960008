// A long list of words, and questions that only all of it can answer: which is the commonest?
#pragma once

#include "needles.hpp"

namespace engine {

/// Returns `length` tokens, which is at least `shortest_haystack`. The words are of eight kinds. In
/// the list's first three quarters, one of each kind is six times as likely as each other one. In
/// the rest all are alike, so the latest words do not tell the answers.
inline Haystack list_words(Index length, const Encode& encode) {
  struct Kind {
    std::string name;
    std::array<std::string, 6> words;  // the commonest is the first
  };
  const std::vector<Kind> kinds = {
      {"color", {"purple", "red", "green", "blue", "yellow", "black"}},
      {"animal", {"horse", "dog", "cat", "tiger", "rabbit", "sheep"}},
      {"fruit", {"lemon", "apple", "banana", "grape", "cherry", "peach"}},
      {"metal", {"copper", "gold", "iron", "silver", "zinc", "tin"}},
      {"country", {"Spain", "China", "France", "India", "Japan", "Brazil"}},
      {"month", {"October", "January", "April", "June", "July", "December"}},
      {"job", {"farmer", "doctor", "teacher", "pilot", "nurse", "lawyer"}},
      {"drink", {"milk", "water", "tea", "coffee", "wine", "beer"}}};
  const auto add = [&](Haystack& to, const std::string& text) {
    const std::vector<Token> tokens = encode(text);
    to.tokens.insert(to.tokens.end(), tokens.begin(), tokens.end());
    return std::ssize(tokens);
  };

  Haystack questions;
  for (const Kind& kind : kinds) {
    add(questions, fmt::format(".\nThe most frequent {} in the list:", kind.name));
    const Index first = std::ssize(questions.tokens);
    questions.answers.push_back({first, add(questions, " " + kind.words[0])});
  }
  const Index listed = length - std::ssize(questions.tokens);

  Haystack all;
  add(all, "Here is a list of words:");
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): each run has the same list
  while (std::ssize(all.tokens) < listed) {
    const Kind& kind = kinds[random() % kinds.size()];
    const std::size_t word = random() % (std::ssize(all.tokens) < listed * 3 / 4 ? 11 : 6);
    add(all, " " + kind.words[word < 6 ? word : 0]);
  }
  all.tokens.resize(static_cast<std::size_t>(listed));
  all.tokens.insert(all.tokens.end(), questions.tokens.begin(), questions.tokens.end());
  for (const auto& [first, count] : questions.answers) {
    all.answers.push_back({listed + first, count});
  }
  return all;
}

}  // namespace engine
