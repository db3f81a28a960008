#include "draft.hpp"

#include <algorithm>

namespace engine {
namespace {

constexpr std::size_t longest_ngram = 4;
constexpr std::size_t shortest_ngram = 2;  // what follows one token is seldom worth verifying
constexpr Index longest_branch = 8;

void add_branch(Draft& draft, std::span<const Token> branch, Index guesses) {
  Index node = 0;
  for (const Token token : branch) {
    const Index parent = std::exchange(node, draft.child(node, token));
    if (node >= 0) continue;
    node = std::ssize(draft.tokens);
    if (node > guesses) return;
    draft.tokens.push_back(token);
    draft.parents.push_back(parent);
  }
}

}  // namespace

Index Draft::child(Index parent, Token token) const {
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (parents[i] == parent && tokens[i] == token) return static_cast<Index>(i);
  }
  return -1;
}

Draft draft_from_ngrams(std::span<const Token> text, DraftLimits limits) {
  Draft draft{{text.back()}, {-1}};
  const auto depth = static_cast<std::size_t>(std::min(limits.depth, longest_branch));
  for (std::size_t n = longest_ngram; n >= shortest_ngram; --n) {
    for (std::size_t end = text.size() - 1; end >= n && std::ssize(draft.tokens) <= limits.guesses;
         --end) {
      if (!std::ranges::equal(text.subspan(end - n, n), text.last(n))) continue;
      add_branch(draft, text.subspan(end, std::min(depth, text.size() - end)), limits.guesses);
    }
  }
  return draft;
}

}  // namespace engine
