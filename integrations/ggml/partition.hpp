// Splits the keys that a node's queries see into those that have an exact copy and the others, and
// decides which copies are worth keeping. A model's layers as a rule share the result.
#pragma once

#include "exact_layer.hpp"
#include "key_lists.hpp"

namespace kvattn::ggml {

class Partition {
 public:
  /// Reads a node's mask. It then serves all nodes of the same shape with that mask.
  void survey(const Node& node);
  /// For a node without exact tokens.
  void split(const Node& node);
  void split(const Node& node, const CacheRows& cache, const ExactLayer& layer);

  /// llama-server saves an idle chat, and later restores it to other rows. This has the layer find
  /// the copies of such chats. Call `split` afterwards.
  void recognize(const Node& node, const CacheRows& cache, ExactLayer& layer);

  /// Lists of the cache's tokens, and of the layer's copies.
  const KeyLists& coded() const { return coded_; }
  const KeyLists& exact() const { return exact_; }
  std::span<const SeenToken> seen() const { return seen_; }
  /// Whether some request sees few copies of a longer past, as it does after a state is restored.
  bool lacks_copies() const { return lacks_copies_; }

 private:
  enum class Fate : std::uint8_t { unseen, kept, outdated };

  /// What the lists depend on, beside the survey and the rows.
  struct Basis {
    Index first;
    Index stride;
    Index fresh;
    bool operator==(const Basis&) const = default;
  };

  void make(const Node& node, const CacheRows& cache, const ExactLayer& layer);
  /// Marks a sequence's columns that have a copy, and finds each token's.
  void find_columns(const Node& node, Index sequence, Index first_row);
  /// Finds the copies that a sequence's chats keep. Its first query wrote the token `first_own`.
  void keep_for_chats(const Node& node, Index sequence, Index first_own);
  void list_copies(const CacheRows& cache, Index fresh);
  bool sees(const Node& node, Index sequence, Index query, Index token) const;

  Survey survey_;
  std::optional<Basis> basis_;  // none until the lists are made
  std::vector<Index> rows_;     // of the layer's tokens
  KeyLists coded_;
  KeyLists exact_;
  std::vector<Index> listed_;  // the layer's token for each entry of the exact lists
  std::vector<SeenToken> seen_;
  bool lacks_copies_ = false;

  // While the lists are made:
  std::vector<Fate> fates_;          // of each token
  std::vector<Index> last_queries_;  // of the chats in the sequence at hand
  std::vector<Index> present_;       // the tokens that have a column there
  std::vector<Word> marks_;
  std::vector<std::int32_t> token_of_row_;  // or -1; all are -1 outside `make`
  std::vector<Index> columns_;              // of each token in the sequence at hand, or -1
};

}  // namespace kvattn::ggml
