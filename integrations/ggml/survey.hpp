// Reads a node's mask, to learn which queries belong together and which columns they see.
//
// llama.cpp may keep several sequences in one stream, where only the mask tells them apart. Queries
// that go together read each key once, but each of them computes all the keys that any of them
// sees. So the groups affect speed only.
#pragma once

#include <span>
#include <vector>

#include "node.hpp"

namespace kvattn::ggml {

/// The bits of minus infinity in f16, with which a mask hides a key.
inline constexpr std::uint16_t hidden_half = 0xfc00;

/// Holds a bit for each of 64 columns.
using Word = std::uint64_t;
inline constexpr Index word_bits = 64;

/// Adjacent queries of one sequence, which see much the same columns.
struct QueryGroup {
  Index sequence;
  Index first;
  Index queries;
};

/// What some queries see of 64 columns of the mask.
struct Columns {
  Word seen;   // by any of them
  Word plain;  // those for which the mask is zero in all of them

  void add(const Columns& other) {
    seen |= other.seen;
    plain &= other.plain;
  }
};

/// Whether its queries see so few keys that ggml is faster. Unlike a `Survey`, this reads the mask
/// before the graph runs, where a wrong guess costs only time. It is false for a mask that the
/// graph computes.
bool is_too_sparse(const Host& host, const Node& node);

class Survey {
 public:
  /// For a node of one piece.
  void read(const Node& node);

  /// All the queries, in order.
  std::span<const QueryGroup> groups() const { return groups_; }
  std::span<const Columns> columns_of(std::size_t group) const {
    return std::span(columns_).subspan(group * words_, words_);
  }

 private:
  void read_query(const Node& node, Index sequence, Index query);
  bool belongs_to_last_group(Index gqa_ratio) const;
  /// Makes one group of those from `first` on, if that is cheaper.
  void consider_joining(std::size_t first, Index gqa_ratio);

  std::size_t words_ = 0;
  std::vector<QueryGroup> groups_;
  std::vector<Columns> columns_;  // [group][word]
  std::vector<Columns> own_;      // of the query at hand
};

}  // namespace kvattn::ggml
