// Guesses a text's next tokens from what followed its last few before, for speculative decoding.
#pragma once

#include <span>
#include <vector>

#include "config.hpp"

namespace engine {

/// A tree of tokens. Node 0 is the text's last token, and the others are guesses.
struct Draft {
  std::vector<Token> tokens;
  std::vector<Index> parents;

  /// The node for `token` after `parent`, or -1.
  Index child(Index parent, Token token) const;
};

struct DraftLimits {
  Index guesses;
  Index depth;
};

/// Longer matches come first, and among them later ones.
Draft draft_from_ngrams(std::span<const Token> text, DraftLimits limits);

}  // namespace engine
