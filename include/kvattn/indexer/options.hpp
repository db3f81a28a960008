// The settings of an indexer's call.
#pragma once

#include <kvattn/attention/options.hpp>

namespace kvattn {

/// A key's score is the sum, over a list's heads, of weight * relu(scale * query . key). The
/// request's bias is added to that.
struct IndexerOptions {
  float scale = 1;
  /// No query sees a key after its own position.
  bool causal = true;
  /// The tokens that each key stands for: by default as in a `ModelCache`'s layer, or 1. A causal
  /// query at position p sees the keys below (p + 1) / pool.
  std::optional<Index> pool = {};
  /// The query heads are cut into so many equal groups, each of which has scores of its own.
  Index lists = 1;
  /// If false, negative products count too.
  bool relu = true;
  /// As in attention, but `fast` may also round queries and `F16` keys to int16.
  Arithmetic arithmetic = Arithmetic::fast;
  Prefetch prefetch = Prefetch::automatic;
};

/// Which keys to choose, and where to write them.
struct TopKeys {
  /// Gets [queries of all requests][list][count]: the chosen entries in rising order, and then -1.
  std::span<std::int32_t> entries = {};
  Index count = 0;
  /// So many keys make an entry, whose score is the largest of its visible keys'. Above 1, trees
  /// are refused.
  Index block = 1;
  /// So many of the first and of the last entries that a query sees are among the `count`, whatever
  /// their scores. They count from the ends of the query's range of keys; in a tree, along the
  /// node's path. One that the bias hides stays hidden.
  Index keep_first = 0;
  Index keep_last = 0;
  /// With a pool and causal requests: one of the `count` is for the query's own pool, which has no
  /// key yet. That entry is -1 if the query ends a pool.
  bool unfinished = false;
};

}  // namespace kvattn
