// The sequences of a paged cache, and their pages. Its owner copies the pages' bytes.
//
// Each operation checks and allocates first, and changes things only once it cannot fail.
#pragma once

#include <kvattn/core/loan.hpp>
#include <kvattn/pages/page_lists.hpp>
#include <kvattn/pages/page_needs.hpp>
#include <kvattn/pages/sequence_set.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class PageTable {
 public:
  PageTable(Index pages, Index page_size, const Retention& retention)
      : counts_(pages), pages_(pages), page_size_(page_size), expiry_{retention, page_size} {}

  const PageCounts& counts() const { return counts_; }
  const Retention& retention() const { return expiry_.retention; }
  const Expiry& expiry() const { return expiry_; }
  NamedSequences sequences() const { return sequences_.view(); }
  const Extent& extent(Index id) const { return find(id).extent; }
  bool contains(Index id) const { return sequences().contains(id); }

  NamedSequence& create(Index id, Index entries = 0) {
    if (contains(id)) refuse_live_id(id);
    NamedSequence sequence{id, {}, {}};
    // A table starts with room for 128k tokens in pages of 64, so that appends seldom allocate.
    // With many sequences it starts small, or the tables would take more memory than the tokens.
    const Index first_entries = sequences().size() < 256 ? 2048 : 16;
    sequence.pages.reserve(greater(entries, lesser(pages_, first_entries)));
    sequences_.add(std::move(sequence));
    return find(id);
  }

  /// Returns the memory that the sequence had for its exact tokens.
  std::byte* release(Index id) {
    truncate(id, 0);
    std::byte* const exact = find(id).exact;
    sequences_.remove(id);
    return exact;
  }

  NamedSequence& fork(Index from, Index to) {
    NamedSequence& added = create(to, find(from).pages.size());
    lists().share(added, find(from));
    return added;
  }

  /// `copy_exact(to, from)` gives a sequence the exact tokens of another.
  template <class CopyExact>
  void reorder(List<Index> ids, List<Index> parents, CopyExact copy_exact) {
    if (ids.size() != parents.size()) {
      fail({"reorder has ", parents.size(), " parents for ", ids.size(),
            " sequences; it takes one for each"});
    }
    check_distinct("reorder", ids, [](Index id) { return id; });
    for (std::size_t i = 0; i < ids.size(); ++i) {
      find(ids[i]).pages.reserve(find(parents[i]).pages.size());
    }
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] == parents[i]) continue;
      NamedSequence& parent = find(parents[i]);
      find(ids[i]).parent = &parent;
      ++parent.children;
    }
    // It works in place, so a sequence changes only after all its children have copied it.
    for (const Index id : ids) copy_parents(&find(id), copy_exact);
    for (const Index id : ids) rotate_cycle(find(id));
  }

  History& truncate(Index id, Index length) {
    NamedSequence& sequence = find(id);
    lists().cut(sequence, truncated(sequence.extent, retention(), length));
    sequence.rollback = {lesser(sequence.rollback.shortest, length)};
    return sequence.history;
  }

  void trim(Index id) {
    NamedSequence& sequence = find(id);
    lists().expire(sequence, expiry_.at_rest(sequence.extent, page_size_, Keeping::spare));
    // Promise one token, as an engine may compute the last one again for its logits.
    const Index shortest = sequence.extent.length - greater(retention().slack, 1);
    sequence.rollback = {greater(sequence.rollback.shortest, shortest)};
  }

  /// Says that the next append is a round of a step which ends at that length.
  void announce(Index id, Index end) const { find(id).rollback.announced.end = end; }

  /// What is surely freed of a request's sequence once its tokens are appended.
  Range freed_by(const Request& request) const {
    return expiry_.before_append(find(request.sequence), request.queries, Keeping::promised).freed;
  }

  PageNeeds needs() const { return {counts_, expiry_, sequences()}; }

  /// Lengthens the sequences of a batch that fits. A shared last page is copied on
  /// write: `copy(to, from, tokens)` fills its replacement.
  template <class Copy>
  void append(Batch batch, Copy copy) {
    const bool is_short = retention().window > 0 && !needs().fits(batch, Keeping::spare);
    const Keeping keeping = is_short ? Keeping::promised : Keeping::spare;
    for (const Request& request : batch) {
      Buffer<Page>& pages = find(request.sequence).pages;
      pages.reserve(lesser(pages_, pages.size() + ceil_div(request.queries, page_size_)));
    }
    if (is_short) drop_spare({});
    for (const Request& request : batch) {
      NamedSequence& sequence = find(request.sequence);
      if (request.queries == 0 || retention().window == 0) continue;
      lists().expire(sequence, expiry_.before_append(sequence, request.queries, keeping));
      sequence.rollback = expiry_.after_append(sequence, request.queries);
    }
    for (const Request& request : batch) {
      NamedSequence& sequence = find(request.sequence);
      if (request.queries == 0) continue;
      if (lists().last_page_holders(sequence) > 1) lists().replace_last_page(sequence, copy);
      lists().lengthen(sequence, request.queries);
    }
  }

  PageEdit page_edit(Index id, const Edit& edit, const Extent& after) const {
    return {edit, after, find(id).map(pages_, page_size_), counts_};
  }

  /// As `CacheCalls` describes it. `copy` is as for `append`.
  template <class Copy, class Write>
  void edit(Index id, const Edit& edit, const Extent& after, Copy copy, Write write) {
    const PageEdit pages = page_edit(id, edit, after);
    const Index needed = pages.pages_needed();
    if (!needs().can_take(needed, {id})) {
      fail<CapacityError>({"cannot edit sequence ", id, "; it needs ", needed,
                           " more pages of its own, and ", counts_.free(), " are free"});
    }
    NamedSequence& sequence = find(id);
    const Loan<Buffer<Page>> old_pages;
    old_pages->reset(sequence.pages.size());
    sequence.pages.reserve(after.held_pages(page_size_));
    if (needed > counts_.free()) drop_spare({id});
    sequence.rollback = {sequence.rollback.shortest - (sequence.extent.length - after.length)};
    lists().edit(sequence, pages, *old_pages, copy, write);
  }

  /// Makes an empty table a copy of one with as many pages, or fewer.
  void assign(const PageTable& other) {
    counts_.assign(other.counts_);
    for (const NamedSequence& from : other.sequences()) {
      PageLists::assign(create(from.id, from.pages.size()), from);
    }
  }

  /// For each page that is held, as many tokens as any of its holders has there.
  Buffer<UsedTokens> used_tokens() const {
    Buffer<Index> tokens;
    tokens.zero(counts_.end());
    for (const NamedSequence& sequence : sequences()) {
      for (const Page& page : sequence.pages.span()) {
        const Index rest = &page == &sequence.last_page() ? sequence.extent.length % page_size_ : 0;
        tokens[page] = greater(tokens[page], rest == 0 ? page_size_ : rest);
      }
    }
    Buffer<UsedTokens> used;
    used.reset(pages_ - counts_.free());
    for (Index page = 0; page < tokens.size(); ++page) {
      if (tokens[page] > 0) used.add({page, {0, tokens[page]}});
    }
    return used;
  }

  Index pages_held(Index id) const {
    Index pages = 0;
    for (const Page page : find(id).pages.span()) pages += counts_.holders(page) == 1 ? 1 : 0;
    return pages;
  }

  void prepare_to_replace(Index id, const Extent& extent) {
    find(id).pages.reserve(extent.held_pages(page_size_));
  }

  /// Gives a sequence pages of its own for `extent`. After the call above, it cannot fail. The
  /// `spared` sequences keep their spare tokens.
  void replace(Index id, const Extent& extent, const History& history, List<Index> spared) {
    truncate(id, 0);
    if (extent.held_pages(page_size_) > counts_.free()) drop_spare(spared);
    find(id).extent = extent;
    find(id).history = history;
    find(id).rollback = {extent.length - retention().slack};
    lists().lengthen(find(id), 0);
  }

 private:
  NamedSequence& find(Index id) const { return sequences().find(id); }

  PageLists lists() { return {counts_, page_size_}; }

  void drop_spare(List<Index> but) {
    needs().for_spare(but, [&](const NamedSequence& sequence, const Extent& after) {
      lists().expire(find(sequence.id), after);
    });
  }

  /// Copies a sequence from its parent once it has no children left, and continues with the parent.
  template <class CopyExact>
  void copy_parents(NamedSequence* sequence, CopyExact copy_exact) {
    while (sequence->parent != nullptr && sequence->children == 0) {
      lists().cut(*sequence, {});
      lists().share(*sequence, *sequence->parent);
      copy_exact(*sequence, *sequence->parent);
      sequence = std::exchange(sequence->parent, nullptr);
      --sequence->children;
    }
  }

  /// After `copy_parents` only cycles remain. Their members swap contents, with no copying.
  static void rotate_cycle(NamedSequence& first) {
    for (NamedSequence* sequence = &first; sequence->parent != nullptr;) {
      NamedSequence& parent = *std::exchange(sequence->parent, nullptr);
      parent.children = 0;
      if (&parent == &first) return;
      std::swap(sequence->extent, parent.extent);
      std::swap(sequence->pages, parent.pages);
      std::swap(sequence->exact, parent.exact);
      std::swap(sequence->history, parent.history);
      std::swap(sequence->rollback, parent.rollback);
      sequence = &parent;
    }
  }

  PageCounts counts_;
  Index pages_;
  Index page_size_;
  Expiry expiry_;
  SequenceSet<NamedSequence> sequences_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
