// The exact tokens of one layer: f16 copies of some tokens of a cache of under 8 bits. Most of such
// a cache's error comes from a chat's first and latest tokens, so attention reads their copies.
//
// A program may restore, shift or reuse its cache without any node that kvattn sees. So each copy
// also has the bytes that were written to the cache, and counts only for a row that still has them.
// A token without a valid copy is read from the cache, as ggml would read it.
#pragma once

#include <span>
#include <vector>

#include "cache_rows.hpp"
#include "copy_pool.hpp"

namespace kvattn::ggml {

/// A token that some query of a node sees.
struct SeenToken {
  Index token;
  bool is_kept;  // or else no chat of the node needs its copy any longer
};

/// Here a token is an index into the list of copies, in which each chat's copies keep their order.
class ExactLayer {
 public:
  // Between nodes, it keeps the first and the latest tokens of each of `most_chats` chats.
  static constexpr Index first_tokens = 16;
  static constexpr Index latest_tokens = 128;
  static constexpr Index chat_tokens = first_tokens + latest_tokens;
  static constexpr Index most_chats = 8;
  static constexpr Index most_tokens = most_chats * chat_tokens;

  /// The row of a token that has left the cache. Its copy waits for a state to be restored.
  static constexpr Index no_row = -1;

  ExactLayer(const CacheSides& sides, CopyPool& pool) : sides_(sides), pool_(pool) {}
  ExactLayer(const ExactLayer&) = delete;
  ExactLayer& operator=(const ExactLayer&) = delete;
  ~ExactLayer();

  static Index copy_bytes(const CacheSides& sides);
  const CacheSides& sides() const { return sides_; }

  /// Each token's row of the cache.
  std::span<const Index> rows() const { return rows_; }
  /// How many of the last tokens were written since `settle` was called.
  Index fresh() const { return fresh_; }
  std::int32_t copy_of(Index token) const { return tokens_[detail::to_size(token)].copy; }
  /// The copies as a cache of one slot, whose tokens `copy_of` names.
  CacheView view(const Node& node) const;

  /// Appends a token for each row of `as_written`; `rising` has the same rows, sorted. Without the
  /// memory for their copies, it changes nothing and returns false.
  bool add(std::span<const Index> rising, std::span<const Index> as_written);

  // Threads may call these three at once, for different tokens.

  /// Copies one side of a token, whose `numbers` the cache has just got.
  void copy(Index token, std::size_t side, const float* numbers);
  /// Whether a token's copy counts for its row. If not, it loses the row.
  bool check(Index token);
  /// Asks for the memory that `check` and then attention will read.
  void prefetch(Index token) const;

  /// Finds a restored chat's copies again: each of its `rows` that has no token, and has the bytes
  /// of some copy, gets a token. `others` are the chat's rows that have tokens already, sorted. The
  /// new tokens are placed among theirs in the order of the rows.
  void recognize(std::span<const Index> rows, std::span<const Index> others);

  /// After a node: drops the tokens that are not kept and, beyond `most_tokens`, those that have
  /// gone unseen for longest. In a sparse model a query sees only the tokens that it chose, so one
  /// chat may fill all the room.
  void settle(std::span<const SeenToken> seen);

 private:
  struct Token {
    std::int32_t copy;
    std::uint32_t hash;      // of the first bytes of its keys
    std::int64_t last_seen;  // by the clock; or `dropped`
  };
  static constexpr std::int64_t dropped = -1;

  /// Offsets in a copy. It holds both sides in f16, then both sides' bytes in the cache's types,
  /// and then a flag for each side that says whether it is written and finite.
  Index halves_at(std::size_t side) const;
  Index bytes_at(std::size_t side) const;
  Index flag_at(std::size_t side) const { return bytes_at(2) + static_cast<Index>(side); }

  /// Whether a token's copy is whole, and has the bytes of that row.
  bool matches(Index token, Index row) const;
  /// Each of the rows that matches a token, with that token. No token comes twice.
  std::vector<std::pair<Index, Index>> find_matches(std::span<const Index> rows) const;
  std::uint32_t hash_of(Index row) const;
  bool make_room(Index tokens);
  void remove_dropped();
  void drop_excess();

  CacheSides sides_;
  CopyPool& pool_;
  std::vector<Index> rows_;
  std::vector<Token> tokens_;
  Index fresh_ = 0;
  std::int64_t clock_ = 0;
};

}  // namespace kvattn::ggml
