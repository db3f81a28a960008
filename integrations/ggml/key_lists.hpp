// A request for each group of a survey, over a list of just the tokens that it sees.
//
// A list starts with the tokens that need no mask, so that only its end has a bias.
#pragma once

#include <kvattn/core/request.hpp>

#include <span>
#include <vector>

#include "survey.hpp"

namespace kvattn::ggml {

/// Some columns of each sequence. By default, all.
struct ColumnChoice {
  std::span<const Word> marks = {};  // [sequence][word], or none
  bool takes_marked = false;         // or else the others
};

class KeyLists {
 public:
  /// The node's mask must stay as it is while the requests are used. Throws if a visible column has
  /// no token.
  void make(const Node& node, const Survey& survey, const ColumnChoice& choice = {});

  bool empty() const { return tokens_.empty(); }
  std::span<const Request> requests() const { return requests_; }
  /// One for each request. They refer to `tokens`.
  std::span<const detail::ListedSequence> sequences() const { return sequences_; }
  /// All the lists, one after another.
  std::span<std::int32_t> tokens() { return tokens_; }
  /// For tokens that are renumbered to those of another store.
  void move_to_first_slot() {
    for (detail::ListedSequence& sequence : sequences_) sequence.slot = 0;
  }

 private:
  /// Ranges of `tokens_` and `cells_`, which may move until all are made.
  struct Places {
    detail::Range tokens;
    Index first_cell;  // of its bias; or -1 if it has none, or reads the mask in place
  };

  /// Adds the tokens of the columns that have their bit set.
  void add_tokens(const Node& node, Index sequence, std::span<const Word> bits);
  /// The bias for those columns, which end the group's list.
  Bias add_bias(const Node& node, const QueryGroup& group, std::span<const Word> bits,
                Places& places);

  std::vector<Request> requests_;
  std::vector<detail::ListedSequence> sequences_;
  std::vector<Places> places_;
  std::vector<std::int32_t> tokens_;
  std::vector<std::uint16_t> cells_;
  // For the group at hand:
  std::vector<Word> plain_;
  std::vector<Word> masked_;
  std::vector<detail::Range> ranges_;  // of the masked columns
};

}  // namespace kvattn::ggml
