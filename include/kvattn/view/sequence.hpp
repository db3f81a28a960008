// Which tokens a sequence holds, and the map from their positions to the slots of a store.
#pragma once

#include <kvattn/core/buffer.hpp>
#include <kvattn/view/history.hpp>

#include <array>
#include <cstdint>

namespace kvattn::detail::inline KVATTN_ABI {

using Page = std::int32_t;

/// The tokens of a sequence.
struct Extent {
  Index length = 0;
  Range freed = {};  // by a sliding window: whole blocks, or {0, 0}

  std::array<Range, 2> held() const { return {{{0, freed.first}, {freed.end, length}}}; }

  /// What takes memory, where only whole `multiple`s can be left out. A tile of which a part is
  /// freed is still encoded whole, with stand-ins for that part.
  Extent stored(Index multiple) const {
    return {length,
            History::or_none({round_up(freed.first, multiple), round_down(freed.end, multiple)})};
  }

  /// Its first `tokens`. The result is a valid extent only if they do not end among the freed ones.
  Extent prefix(Index tokens) const { return {tokens, tokens <= freed.first ? Range{} : freed}; }

  /// The pages that hold freed tokens only. A table leaves them out, and so stays short.
  Range freed_pages(Index page_size) const {
    return {ceil_div(freed.first, page_size), freed.end / page_size};
  }
  Index held_pages(Index page_size) const {
    return ceil_div(length, page_size) - freed_pages(page_size).size();
  }
};

/// What a cache promises to keep of each sequence.
struct Retention {
  Index window = 0;  // 0 means everything
  Index keep_first = 0;
  Index slack = 0;

  /// Whether a sequence has all that its last token sees through this window. Without a window, a
  /// cache takes a sequence with freed tokens too, and attention must then name the window.
  bool is_met_by(const Extent& extent) const {
    return extent.freed.empty() || (extent.freed.end <= extent.length - window &&
                                    (window == 0 || extent.freed.first >= keep_first));
  }
};

inline bool can_truncate(const Extent& extent, const Retention& retention, Index length) {
  return length >= 0 && length <= extent.length && retention.is_met_by(extent.prefix(length));
}

/// The extent cut to `length`. Throws ArgumentError unless `can_truncate`.
inline Extent truncated(const Extent& extent, const Retention& retention, Index length) {
  check_range("the length to truncate to", length, 0, extent.length);
  if (!can_truncate(extent, retention, length)) {
    fail({"cannot truncate to ", length, " tokens, as a sliding window has freed ",
          extent.freed.first, " to ", extent.freed.end - 1, "; the length must be at most ",
          extent.freed.first, " or at least ", extent.freed.end + retention.window});
  }
  return extent.prefix(length);
}

/// A token's place in a store.
struct Spot {
  Index slot;
  Index token;
};

/// Tokens of a slot that some sequence holds.
struct UsedTokens {
  Index slot;
  Range tokens;
};

/// One sequence of a cache or view, dense or paged.
struct SequenceMap {
  Index id = 0;  // and its slot, if it has no pages
  Extent extent = {};
  Index room = 0;  // the most tokens that it can hold in this view
  const Page* pages = nullptr;
  Index page_size = 0;  // a power of two, or 0 without pages
  Range freed_pages = {};
  std::byte* exact = nullptr;  // the memory for its exact tokens, if its formats have any
  History* history = &no_history;
  /// If set, position p is token `list[p]` of its slot, and `at` does not apply.
  const std::int32_t* list = nullptr;

  Index page_index(Index position) const { return position >> trailing_zeros(to_size(page_size)); }

  /// The position must be held.
  Spot at(Index position) const {
    KVATTN_ASSERT(list == nullptr && position >= 0 && (page_size > 0 || position < room));
    if (page_size == 0) return {id, position};
    const Index page = page_index(position);
    KVATTN_ASSERT(!freed_pages.contains(page));
    return {pages[page < freed_pages.first ? page : page - freed_pages.size()],
            position & (page_size - 1)};
  }
};

inline void check_page_size(const char* name, Index page_size) {
  if (page_size < 16 || page_size > 65536 || (page_size & (page_size - 1)) != 0) {
    fail({name, " is ", page_size, "; a page holds a power of two of tokens, from 16 to 65536"});
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
