// Which keys the queries of a request see.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/attention/tree.hpp>
#include <kvattn/view/cache_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The number of tiles that some keys touch.
constexpr Index count_tiles(Range keys) {
  return keys.empty() ? 0 : ceil_div(keys.end, tile_tokens) - keys.first / tile_tokens;
}

/// The keys that lie in `count` of their tiles, from tile number `first`, which may be negative.
constexpr Range in_tiles(Range keys, Index first, Index count) {
  const Index start = round_down(keys.first, tile_tokens) + first * tile_tokens;
  return keys.within({start, start + count * tile_tokens});
}

/// Keys in two ranges: those that stay visible at the start, and those in the window.
struct VisibleKeys {
  Range kept;
  Range recent;

  bool empty() const { return kept.empty() && recent.empty(); }
  Index size() const { return kept.size() + recent.size(); }
  Index tiles() const { return count_tiles(kept) + count_tiles(recent); }
  Range front() const { return kept.empty() ? recent : kept; }
  /// From the first key to the last.
  Range hull() const { return {front().first, recent.empty() ? kept.end : recent.end}; }

  bool covers(Range keys) const {
    return (keys.first >= recent.first && keys.end <= recent.end) ||
           (keys.first >= kept.first && keys.end <= kept.end);
  }

  VisibleKeys slice(Index first_tile, Index tiles) const {
    return {in_tiles(kept, first_tile, tiles),
            in_tiles(recent, first_tile - count_tiles(kept), tiles)};
  }

  /// Moves past up to `tiles` of one range, and returns their keys.
  Range take(Index tiles) {
    Range& range = kept.empty() ? recent : kept;
    const Range taken = in_tiles(range, 0, tiles);
    range.first = taken.end;
    return taken;
  }
};

/// The rules for one request: causality, its window, its limits on the keys, and its tree.
struct Visibility {
  Index window = everything;
  Index lookahead = everything;  // 0 if causal
  Index keep_first = 0;
  Index position = 0;  // the first query's
  Range keys = {};
  const TreeNode* nodes = nullptr;  // one for each query, if they are a tree
  Index pool = 1;                   // the tokens that a key stands for; 1 with a window or a tree

  /// More than any distance between a query and a key.
  static constexpr Index everything = 4 * largest_size;

  /// What the options say. Throws if that is more than the cache promises to keep, even while it
  /// happens to have it.
  static Visibility of(const Options& options, const Retention& kept) {
    const auto given = [](const char* name, std::optional<Index> option, Index least, Index usual) {
      if (option) check_range(name, *option, least, INT64_MAX);
      return lesser(option.value_or(usual), everything);
    };
    if (options.window == 0) fail({"options.window is 0; it must be at least 1, or left out"});
    const Visibility visibility{
        given("options.window", options.window, 1, kept.window > 0 ? kept.window : everything),
        given("options.lookahead", options.lookahead, 0, everything),
        given("options.keep_first", options.keep_first, 0, kept.keep_first)};
    if (kept.window > 0 &&
        (visibility.window > kept.window || visibility.keep_first > kept.keep_first)) {
      fail({"the options ask for a window of ", visibility.window, " and the first ",
            visibility.keep_first, " tokens; the cache keeps only ", kept.window, " and ",
            kept.keep_first});
    }
    return visibility;
  }

  /// The keys that at least one of some queries sees, and those that all of them see. For a tree,
  /// the first may have more, and the second fewer.
  VisibleKeys to_any(Range queries) const {
    return between(is_tree() ? 0 : queries.first, queries.end - 1);
  }
  VisibleKeys to_all(Range queries) const {
    return between(queries.end - 1, is_tree() ? -1 : queries.first);
  }

  /// A range that holds all queries which see one of some keys.
  Range queries_that_see(Range some) const {
    const bool never_ends = some.first < keep_first || is_tree();
    return {some.first - position - lookahead,
            never_ends ? everything : some.end - 1 - position + window};
  }

  bool is_tree() const { return nodes != nullptr; }

  /// Where a query, or a key that one may see, stands for windows and ALiBi.
  Index query_place(Index query) const {
    return position + (is_tree() ? nodes[query].depth : query);
  }
  Index key_place(Index key) const { return key < position ? key : query_place(key - position); }

  /// For a tree: whether a query sees a key that `to_any` has.
  bool node_sees(Index query, Index key) const {
    if (key >= position && !nodes[key - position].leads_to(nodes[query])) return false;
    return key_place(key) < keep_first || query_place(query) - key_place(key) < window;
  }

 private:
  /// The keys from the start of query `opening`'s window to the end of query `closing`'s.
  VisibleKeys between(Index opening, Index closing) const {
    Index end = position + closing + lookahead + 1;
    if (pool > 1 && lookahead < everything) end /= pool;
    end = lesser(keys.end, end);
    const Index first = greater(keys.first, position + opening - window + 1);
    if (first <= keep_first) return {{}, {keys.first, end}};
    return {{keys.first, lesser(keep_first, end)}, {first, end}};
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
