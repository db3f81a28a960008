// Which keys the queries of a request see.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/view/cache_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The tiles that some keys touch.
constexpr Index count_tiles(Range keys) {
  return keys.empty() ? 0 : ceil_div(keys.end, tile_tokens) - keys.first / tile_tokens;
}

/// The keys in `count` of those tiles, from number `first`, which may be negative.
constexpr Range in_tiles(Range keys, Index first, Index count) {
  const Index start = round_down(keys.first, tile_tokens) + first * tile_tokens;
  return keys.within({start, start + count * tile_tokens});
}

/// Keys in two runs: those that stay visible at the start, and those in the window.
struct Seen {
  Range kept;
  Range recent;

  bool empty() const { return kept.empty() && recent.empty(); }
  Index size() const { return kept.size() + recent.size(); }
  Index tiles() const { return count_tiles(kept) + count_tiles(recent); }
  Range front() const { return kept.empty() ? recent : kept; }

  Seen slice(Index first_tile, Index tiles) const {
    return {in_tiles(kept, first_tile, tiles),
            in_tiles(recent, first_tile - count_tiles(kept), tiles)};
  }

  /// Moves past up to `tiles` of one run, and returns their keys.
  Range take(Index tiles) {
    Range& run = kept.empty() ? recent : kept;
    const Range taken = in_tiles(run, 0, tiles);
    run.first = taken.end;
    return taken;
  }
};

/// The window of a call.
struct Window {
  Index size = largest_size;
  Index keep_first = 0;

  Window() = default;

  /// Throws if that is more than the cache promises to keep, even while it happens to have it.
  Window(const Options& options, const Retention& kept) {
    const bool bounded = kept.window > 0;
    size = options.window.value_or(bounded ? kept.window : largest_size);
    keep_first = options.keep_first.value_or(kept.keep_first);
    check_range("options.window", size, 1, INT64_MAX);
    check_range("options.keep_first", keep_first, 0, INT64_MAX);
    if (bounded && (size > kept.window || keep_first > kept.keep_first)) {
      fail({"the options ask for a window of ", size, " and the first ", keep_first,
            " tokens; the cache keeps only ", kept.window, " and ", kept.keep_first});
    }
    size = lesser(size, largest_size);
  }

  /// What a query at `position` sees of some keys.
  Seen apply(Range keys, Index position) const {
    const Index first = greater(keys.first, position - size + 1);
    if (first <= keep_first) return {{}, keys};
    return {keys.within({0, keep_first}), {first, keys.end}};
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
