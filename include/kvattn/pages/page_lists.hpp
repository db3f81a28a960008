// Changes a sequence's list of pages, and their counts with it. Every paged cache works through it.
//
// No call can fail: the caller has seen to it that the pages are free, and that the list has room.
#pragma once

#include <kvattn/pages/page_edit.hpp>
#include <kvattn/view/named_sequences.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct PageLists {
  PageCounts& counts;
  Index page_size;

  /// Copies all but the id and the exact tokens, and counts nothing.
  static void assign(NamedSequence& to, const NamedSequence& from) {
    to.extent = from.extent;
    to.history = from.history;
    to.rollback = from.rollback;
    to.pages.assign(from.pages.span());
  }

  /// The entries to remove when a window takes a sequence's extent from `before` to `after`.
  static Range expired_entries(const Extent& before, const Extent& after, Index page_size) {
    const Range freed = after.freed_pages(page_size);
    return {freed.first, freed.first + freed.size() - before.freed_pages(page_size).size()};
  }

  /// Makes `to`, which is empty, hold the pages of `from` too.
  void share(NamedSequence& to, const NamedSequence& from) const {
    assign(to, from);
    for (const Page page : to.pages.span()) counts.hold(page);
  }

  /// To a prefix of its extent.
  void cut(NamedSequence& sequence, const Extent& after) const {
    drop(sequence, {after.held_pages(page_size), sequence.pages.size()});
    sequence.extent = after;
  }

  void expire(NamedSequence& sequence, const Extent& after) const {
    drop(sequence, expired_entries(sequence.extent, after, page_size));
    sequence.extent = after;
  }

  /// Of the page that its next token would be written to; 0 if that is a new one.
  Index last_page_holders(const NamedSequence& sequence) const {
    return sequence.extent.length % page_size == 0 ? 0 : counts.holders(sequence.last_page());
  }

  /// `copy(to, from, tokens)` fills the new page.
  template <class Copy>
  void replace_last_page(NamedSequence& sequence, Copy copy) const {
    const Page original = std::exchange(sequence.last_page(), counts.take());
    copy(sequence.last_page(), original, sequence.extent.length % page_size);
    counts.let_go(original);
  }

  /// Takes every page that the longer extent lacks.
  void lengthen(NamedSequence& sequence, Index tokens) const {
    sequence.extent.length += tokens;
    const Index pages = sequence.extent.held_pages(page_size);
    while (sequence.pages.size() < pages) sequence.pages.add(counts.take());
  }

  /// Gives a sequence the pages of an edit, and calls `write(old pages, end)` for its tokens up to
  /// `end`. `old` has room for its present list.
  template <class Copy, class Write>
  void edit(NamedSequence& sequence, PageEdit pages, Buffer<Page>& old, Copy copy,
            Write write) const {
    old.assign(sequence.pages.span());
    pages.before.pages = old.data();
    const Index start = pages.edit.first;
    sequence.pages.reset(0);
    pages.for_pages([&](Index first, std::optional<Page> kept) {
      if (kept) counts.hold(*kept);
      const Page page = sequence.pages.add(kept ? *kept : counts.take());
      // The page in which the edit starts also has tokens that stay. Its replacement needs them.
      const auto original = kept || first >= start ? std::nullopt : pages.old_page(first);
      if (original) copy(page, *original, start - first);
    });
    sequence.extent = pages.after;
    write(old.data(), pages.written_end());  // reads the old pages, so they are still held
    for (Index i = old.size(); i-- > 0;) counts.let_go(old[i]);
  }

 private:
  void drop(NamedSequence& sequence, Range entries) const {
    for (Index i = entries.end; i-- > entries.first;) counts.let_go(sequence.pages[i]);
    sequence.pages.erase(entries);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
