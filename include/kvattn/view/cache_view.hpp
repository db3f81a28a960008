// A whole cache as attention sees it, whoever owns the memory.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/format/format_text.hpp>
#include <kvattn/view/named_sequences.hpp>
#include <kvattn/view/store_view.hpp>

#include <span>

namespace kvattn::detail::inline KVATTN_ABI {

/// A sequence of tokens that lie anywhere in one slot. Only attention can read it, and only from
/// the caller's memory with the dim innermost. Nothing checks the tokens.
struct ListedSequence {
  Index slot;
  std::span<const std::int32_t> tokens;
};

/// The bookkeeping that an owning cache, or an engine's integration, adds to a view.
struct OwnerState {
  std::span<const Range> freed = {};  // of each dense sequence
  bool paged = false;
  NamedSequences sequences = {};
  Retention retention = {};
  /// The exact tokens of all dense sequences, and the only lengths that go with them.
  std::span<std::byte> exact = {};
  const Index* own_lengths = nullptr;
  History* histories = nullptr;                 // of each dense sequence
  std::span<const ListedSequence> listed = {};  // if there are any, they are the view's sequences
  Index exact_offset = 0;  // of this layer's exact tokens, if paged layers share their sequences
  Index pool = 1;          // for pooled index keys: the tokens that one key stands for
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// An engine's own lists of each sequence's pages. Give either `stride` or `begins`. An entry that
/// no request reaches may hold anything.
struct BlockTables {
  std::span<const std::int32_t> entries = {};
  /// The entries for each sequence, if all have as many.
  Index stride = 0;
  /// Or else where each sequence's entries begin, and then where the last one's end.
  std::span<const std::int32_t> begins = {};
};

/// Keys and values, from `store_view`, `paged_view` or a cache's `view()`. It owns nothing.
struct CacheView {
  detail::StoreView keys = {};
  detail::StoreView values = {};
  /// The tokens in each sequence. Left empty, every sequence is as long as the token axis. As
  /// sequences grow, update these and keep that axis fixed, so that a plan sizes its workspace
  /// once.
  std::span<const Index> lengths = {};
  /// With these a slot is a page, and without them a sequence.
  BlockTables tables = {};
  detail::OwnerState owner = {};

  const CacheView& view() const { return *this; }
};

/// A view that `write` may store into.
struct WritableCacheView {
  detail::WritableStoreView keys = {};
  detail::WritableStoreView values = {};
  std::span<const Index> lengths = {};
  BlockTables tables = {};

  CacheView view() const { return {keys, values, lengths, tables}; }
  operator CacheView() const { return view(); }
};

}  // namespace kvattn::inline KVATTN_ABI

namespace kvattn::detail::inline KVATTN_ABI {

/// A cache or a view.
template <class T>
concept Viewable = requires(const T& cache) {
  { cache.view() } -> std::convertible_to<CacheView>;
};

inline bool has_exact_tokens(const CacheView& view) {
  return view.keys.has_exact_tokens() || view.values.has_exact_tokens();
}

inline bool has_tails(const CacheView& view) {
  return view.keys.info->exact.tail + view.values.info->exact.tail > 0;
}

inline bool has_tables(const CacheView& view) {
  return view.keys.needs_tables || !view.tables.entries.empty() || view.tables.stride != 0 ||
         !view.tables.begins.empty();
}

KVATTN_COLD inline void check_tables(const CacheView& view) {
  const BlockTables& tables = view.tables;
  const Index sequences = std::ssize(view.lengths);
  check_page_size("the view's token axis", view.keys.tokens);
  check_range("tables.stride", tables.stride, 0);
  if ((tables.stride == 0) == tables.begins.empty()) {
    fail({"the view's tables must have entries, and either a stride or begins"});
  }
  if (tables.stride == 0 && std::ssize(tables.begins) != sequences + 1) {
    fail({"the view has ", tables.begins.size(), " begins for ", sequences,
          " lengths; it must have one more"});
  }
  if (sequences > 0 && tables.stride > std::ssize(tables.entries) / sequences) {
    fail({"the view's block tables have ", tables.entries.size(), " entries; they must have ",
          tables.stride, ", the stride, for each of its ", sequences, " lengths"});
  }
}

KVATTN_COLD inline void check_exact_tokens(const CacheView& view) {
  if (!view.values.info->serves_values()) refuse_as_values();
  if (view.owner.paged) return;
  if (view.owner.exact.empty() || view.lengths.data() != view.owner.own_lengths ||
      has_tables(view)) {
    fail({name_exact_store(*view.keys.info, *view.values.info),
          " need their cache's view as it is; limit a request with end_key"});
  }
}

inline void check_view(const CacheView& view) {
  const StoreView& keys = view.keys;
  const StoreView& values = view.values;
  if (keys.kernels == nullptr || values.kernels == nullptr) {
    fail({"the view has no ", keys.kernels == nullptr ? "keys" : "values",
          "; take it from store_view, or from a cache that was not moved from",
          keys.kernels == nullptr ? "" : "; for index keys, set them to no_values(keys)"});
  }
  const Index own_lanes = kernels().lanes;
  if (keys.kernels->lanes != own_lanes || values.kernels->lanes != own_lanes) {
    fail({"the cache or view was made in a file built for other kernels than this file's, ", isa(),
          "; build both with the same flags"});
  }
  if (keys.slots != values.slots || keys.tokens != values.tokens || keys.heads != values.heads) {
    fail({"the view's keys are ", keys.slots, " x ", keys.tokens, " x ", keys.heads,
          " (slots x tokens x heads) and its values ", values.slots, " x ", values.tokens, " x ",
          values.heads, "; they must agree"});
  }
  const bool own = values.planes.codes == keys.planes.codes && values.dim() <= keys.dim();
  if (keys.is_shared_with_keys() || (values.is_shared_with_keys() && !own)) {
    fail({"only a view's values may come from shared_with_keys or no_values, and only of its own ",
          "keys"});
  }
  if (view.owner.paged && (!view.lengths.empty() || has_tables(view))) {
    fail({"a paged cache's view takes no lengths or tables; limit a request with end_key"});
  }
  if (has_exact_tokens(view)) check_exact_tokens(view);
  if (has_tables(view)) return check_tables(view);
  if (!view.lengths.empty() && std::ssize(view.lengths) != keys.slots) {
    fail({"the view has ", view.lengths.size(), " lengths; it must have block tables, or one for ",
          "each of its ", keys.slots, " slots, or none"});
  }
}

/// Throws if some `values` are given for a view that has none.
inline void check_has_values(const CacheView& view, const ConstRows& values) {
  if (!view.values.is_absent() || is_left_out(values)) return;
  fail({"values are given, but this cache has none; pass the keys alone"});
}

inline void check_sequence(Index sequence, Index sequences) {
  if (sequence < 0 || sequence >= sequences) {
    fail({"sequence is ", sequence, "; it must be 0 or more, and below ", sequences,
          ", the number of sequences"});
  }
}

inline Range entries_of(const BlockTables& tables, Index sequence) {
  if (tables.stride > 0) return {sequence * tables.stride, (sequence + 1) * tables.stride};
  const Range range{tables.begins[to_size(sequence)], tables.begins[to_size(sequence + 1)]};
  if (range.first < 0 || range.end < range.first || range.end > std::ssize(tables.entries)) {
    fail({"tables.begins gives sequence ", sequence, " the entries from ", range.first, " to ",
          range.end, "; they must rise, and lie within the ", tables.entries.size(), " entries"});
  }
  return range;
}

/// For a view that passed `check_view`.
KVATTN_NOINLINE inline SequenceMap find_sequence(const CacheView& view, Index sequence) {
  const Index tokens = view.keys.tokens;
  if (view.owner.paged) {
    SequenceMap map = view.owner.sequences.find(sequence).map(view.keys.slots, tokens);
    if (map.exact != nullptr) map.exact += view.owner.exact_offset;
    if (view.owner.pool > 1) map.extent.length /= view.owner.pool;
    return map;
  }
  if (!view.owner.listed.empty()) {
    const ListedSequence& own = view.owner.listed[to_size(sequence)];
    const Index length = std::ssize(own.tokens);
    return {own.slot, {length},    greater(length, tokens), nullptr, 0, {},
            nullptr,  &no_history, own.tokens.data()};
  }
  SequenceMap map{sequence, {tokens}, tokens};
  check_sequence(sequence, has_tables(view) ? std::ssize(view.lengths) : view.keys.slots);
  if (has_tables(view)) {
    const Range entries = entries_of(view.tables, sequence);
    const Page* const pages = view.tables.entries.data() + entries.first;
    map = {sequence, {}, entries.size() * tokens, pages, tokens};
  }
  if (!view.lengths.empty()) map.extent.length = view.lengths[to_size(sequence)];
  if (!view.owner.freed.empty()) map.extent.freed = view.owner.freed[to_size(sequence)];
  if (view.owner.histories != nullptr) map.history = view.owner.histories + sequence;
  const std::span<std::byte> exact = view.owner.exact;
  if (!exact.empty()) map.exact = exact.data() + sequence * (std::ssize(exact) / view.keys.slots);
  check_range("the sequence's length in the view", map.extent.length, 0, map.room);
  return map;
}

/// Throws if some of these positions, which lie within the sequence's room, have no memory.
KVATTN_NOINLINE inline void check_held(const CacheView& view, const SequenceMap& sequence,
                                       Range tokens) {
  const Range freed = sequence.extent.freed;
  if (!tokens.within(freed).empty()) {
    fail({"tokens ", tokens.first, " to ", tokens.end - 1, " of sequence ", sequence.id,
          " are asked for, but a sliding window has freed ", freed.first, " to ", freed.end - 1});
  }
  if (tokens.empty() || !has_tables(view)) return;
  for (Index i = sequence.page_index(tokens.first); i <= sequence.page_index(tokens.end - 1); ++i) {
    if (sequence.pages[i] < 0 || sequence.pages[i] >= view.keys.slots) {
      fail({"entry ", i, " of sequence ", sequence.id, "'s block table is ", sequence.pages[i],
            "; it must be 0 or more, and below ", view.keys.slots, ", the number of pages"});
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
