// A whole cache as attention sees it, whoever owns the memory.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/view/store_view.hpp>

#include <span>

namespace kvattn::inline KVATTN_ABI {

/// Keys and values, from `store_view` or from a cache's `view()`. It owns nothing.
struct CacheView {
  detail::StoreView keys = {};
  detail::StoreView values = {};
  /// The tokens in each sequence. Left empty, every sequence is as long as the token axis.
  std::span<const Index> lengths = {};

  const CacheView& view() const { return *this; }
};

/// A view that `write` may store into.
struct WritableCacheView {
  detail::WritableStoreView keys = {};
  detail::WritableStoreView values = {};
  std::span<const Index> lengths = {};

  CacheView view() const { return {keys, values, lengths}; }
  operator CacheView() const { return view(); }
};

}  // namespace kvattn::inline KVATTN_ABI

namespace kvattn::detail::inline KVATTN_ABI {

/// A cache or a view.
template <class T>
concept Viewable = requires(const T& cache) {
  { cache.view() } -> std::convertible_to<CacheView>;
};

inline void check_view(const CacheView& view) {
  const StoreView& keys = view.keys;
  const StoreView& values = view.values;
  if (keys.kernels == nullptr || values.kernels == nullptr) {
    fail({"the view has no ", keys.kernels == nullptr ? "keys" : "values",
          "; take it from store_view, or from a cache that was not moved from"});
  }
  if (keys.kernels->lanes != lanes || values.kernels->lanes != lanes) {
    fail({"the cache or view was made in a file built for other kernels than this file's, ", isa(),
          "; build both with the same flags"});
  }
  if (keys.slots != values.slots || keys.tokens != values.tokens || keys.heads != values.heads) {
    fail({"the view's keys are ", keys.slots, " x ", keys.tokens, " x ", keys.heads,
          " (slots x tokens x heads) and its values ", values.slots, " x ", values.tokens, " x ",
          values.heads, "; they must agree"});
  }
  if (!view.lengths.empty() && std::ssize(view.lengths) != keys.slots) {
    fail({"the view has ", view.lengths.size(), " lengths; it must have one for each of its ",
          keys.slots, " slots, or none"});
  }
}

inline void check_sequence(Index sequence, Index sequences) {
  if (sequence < 0 || sequence >= sequences) {
    fail({"sequence is ", sequence, "; it must be 0 or more, and below ", sequences,
          ", the number of sequences"});
  }
}

inline Index length_of(const CacheView& view, Index sequence) {
  check_sequence(sequence, view.keys.slots);
  if (view.lengths.empty()) return view.keys.tokens;
  const Index length = view.lengths[to_size(sequence)];
  check_range("the sequence's length in the view", length, 0, view.keys.tokens);
  return length;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
