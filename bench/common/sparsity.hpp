// How the work on a cache differs from attention to each of a sequence's tokens.
#pragma once

#include <kvattn/core/request.hpp>

namespace kvattn::bench {

/// An indexer chooses entries of its keys. Attention reads the chosen entries of its own.
struct Sparsity {
  Index pool = 1;   // the tokens that a stored key stands for
  Index top = 0;    // the entries that are chosen for a query; 0 if it reads all keys
  Index block = 1;  // the stored keys of an entry
  Index lists = 1;  // groups of query heads, each with a choice of its own
  /// Entries that are always among the top.
  Index keep_first = 0;
  Index keep_last = 0;
  bool unfinished = false;  // the entry that the query's own token is in comes on top of those

  bool is_indexer = false;  // the rest is only for those
  bool relu = true;
  bool weighted = true;  // each head has a weight
  /// If not 0, an earlier indexer leaves so many blocks of keys to choose from.
  Index offered = 0;
  Index offered_block = 1;

  bool operator==(const Sparsity&) const = default;

  bool is_dense() const { return top == 0 && pool == 1; }
  /// Whether attention is over a `Selection`.
  bool is_selected() const { return top > 0 && !is_indexer; }
  /// The length of a query's list.
  Index count() const { return top + (unfinished ? 1 : 0); }
};

}  // namespace kvattn::bench
