// Which page each part of a sequence lies in after an edit.
//
// A page that no token moves into stays, and one whose tokens all move by whole pages moves in the
// table. Any other is written in place, unless a fork shares it: a free page then takes its place.
#pragma once

#include <kvattn/pages/edit.hpp>
#include <kvattn/pages/page_counts.hpp>

#include <optional>

namespace kvattn::detail::inline KVATTN_ABI {

struct PageEdit {
  const Edit& edit;
  const Extent& after;
  SequenceMap before;
  const PageCounts& counts;
  Holding sharers = Holding::all;

  /// The tokens from here on need not be written.
  Index written_end() const {
    const Index size = before.page_size;
    return edit.shift % size == 0 ? lesser(after.length, round_up(edit.settled, size))
                                  : after.length;
  }

  /// Calls `visit(first, old)` for each page in order, with its first position, and the old page
  /// that it is, if any.
  template <class Visit>
  void for_pages(Visit visit) const {
    const Index size = before.page_size;
    const Range freed = after.freed_pages(size);
    const Index end = written_end();
    for (Index entry = 0; entry < after.held_pages(size); ++entry) {
      const Index first = (entry < freed.first ? entry : entry + freed.size()) * size;
      const std::optional<Page> old = old_page(first < end ? first : first + edit.shift);
      const bool is_written = first + size > edit.first && first < end;
      visit(first, old && is_written && counts.holders(*old, sharers) > 1 ? std::nullopt : old);
    }
  }

  Index pages_needed() const {
    Index needed = 0;
    for_pages([&](Index, std::optional<Page> old) { needed += old ? 0 : 1; });
    return needed;
  }

  /// The page that held a position before the edit, unless a window had freed it.
  std::optional<Page> old_page(Index position) const {
    if (before.freed_pages.contains(before.page_index(position))) return {};
    return static_cast<Page>(before.at(position).slot);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
