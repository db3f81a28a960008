// Counts the pages that a call would take from a pool, and those that it could free first.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/pages/expiry.hpp>
#include <kvattn/pages/page_lists.hpp>

#include <algorithm>
#include <cstdlib>

namespace kvattn::detail::inline KVATTN_ABI {

/// Counts the pages that would become free if some holders let go. It allocates for pages that have
/// several holders.
class Freeable {
 public:
  explicit Freeable(const PageCounts& counts) : counts_(counts) {}

  void let_go(Page page) {
    if (counts_.holders(page) == 1) {
      ++sole_pages_;
      return;
    }
    shared_pages_.reserve(shared_pages_.size() + 1);
    shared_pages_.add(page);
  }

  Index count() const {
    if (shared_pages_.size() == 0) return sole_pages_;
    std::qsort(shared_pages_.data(), to_size(shared_pages_.size()), sizeof(Page),
               [](const void* a, const void* b) {
                 return *static_cast<const Page*>(a) - *static_cast<const Page*>(b);
               });
    Index pages = sole_pages_;
    for (Index i = 0; i < shared_pages_.size(); ++i) {
      const Index last = i + counts_.holders(shared_pages_[i]) - 1;
      if (last < shared_pages_.size() && shared_pages_[last] == shared_pages_[i]) ++pages;
    }
    return pages;
  }

 private:
  const PageCounts& counts_;
  Index sole_pages_ = 0;
  Buffer<Page> shared_pages_;
};

/// It refers to the parts of a page table, and changes nothing.
struct PageNeeds {
  const PageCounts& counts;
  const Expiry& expiry;
  NamedSequences sequences;

  /// How many free pages an append would use up, or 0 if it would free more than it takes.
  Index of_append(Batch batch) const {
    const Index needed = of_append(batch, Keeping::spare);
    return needed <= counts.free() ? needed : of_append(batch, Keeping::promised);
  }

  bool fits(Batch batch, Keeping keeping) const {
    return pages_written(batch) <= counts.free() || of_append(batch, keeping) <= counts.free();
  }

  /// The pages that would be free if all sequences `but` some gave up their spare tokens.
  Index available(List<Index> but) const {
    Freeable freed(counts);
    count_spare(freed, but);
    return counts.free() + freed.count();
  }

  bool can_take(Index pages, List<Index> but) const {
    return pages <= counts.free() || pages <= available(but);
  }

  /// Calls `visit(sequence, its extent without spare tokens)` for all sequences `but` some.
  template <class Visit>
  void for_spare(List<Index> but, Visit visit) const {
    if (expiry.retention.window == 0) return;
    for (const NamedSequence& sequence : sequences) {
      if (std::find(but.begin(), but.end(), sequence.id) != but.end()) continue;
      visit(sequence, expiry.without_spare(sequence));
    }
  }

 private:
  Range entries_between(const Extent& before, const Extent& after) const {
    return PageLists::expired_entries(before, after, expiry.page_size);
  }

  /// A write into a partly filled page counts as taking a new page, and releasing the old one.
  Index pages_written(Batch batch) const {
    Index pages = 0;
    for (const Request& request : batch) {
      const Index used = sequences.find(request.sequence).extent.length % expiry.page_size;
      if (request.queries > 0) pages += ceil_div(used + request.queries, expiry.page_size);
    }
    return pages;
  }

  Index of_append(Batch batch, Keeping keeping) const {
    Freeable freed(counts);
    const bool is_short = keeping == Keeping::promised;
    if (is_short) count_spare(freed, {});
    for (const Request& request : batch) {
      if (request.queries == 0) continue;
      const NamedSequence& sequence = sequences.find(request.sequence);
      const Extent& now = sequence.extent;
      const Range old =
          entries_between(now, expiry.before_append(sequence, request.queries, keeping));
      const Range counted = entries_between(now, is_short ? expiry.without_spare(sequence) : now);
      for (Index i = old.first; i < old.end; ++i) {
        if (!counted.contains(i)) freed.let_go(sequence.pages[i]);
      }
      if (now.length % expiry.page_size != 0) freed.let_go(sequence.last_page());
    }
    return greater(0, pages_written(batch) - freed.count());
  }

  void count_spare(Freeable& freed, List<Index> but) const {
    for_spare(but, [&](const NamedSequence& sequence, const Extent& after) {
      const Range spare = entries_between(sequence.extent, after);
      for (Index i = spare.first; i < spare.end; ++i) freed.let_go(sequence.pages[i]);
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
