// Cuts and edits an entry's keys and values in all layers, or in none. It leaves states alone.
#pragma once

#include <kvattn/model/entries.hpp>
#include <kvattn/model/entry_reader.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline bool windows_allow_cut(const ModelLayout& layout, const Entry& entry, Index length) {
  for (Index k = 0; k < layout.count_kinds(); ++k) {
    if (!can_truncate(entry.kind(k).extent, layout.kind(k).retention, length)) return false;
  }
  return true;
}

/// It needs no room. Throws ArgumentError if a window has freed what that length needs.
inline void truncate_entry(Entries& entries, Entry& entry, Index length) {
  const ModelMemory& memory = entries.memory();
  for (Index k = 0; k < memory.count_kinds(); ++k) {
    truncated(entry.kind(k).extent, memory.kind(k).retention, length);
  }
  if (length == entry.length) return;
  if (!cuts_losslessly(memory, entry, length)) entries.offer_at_most(entry, length - 1);
  entries.cut(entry, length);
  memory.mend_own_tails(entry);
}

/// An edit that moves tokens. It refers to its arguments.
class EntryEdit {
 public:
  /// An edit that `is_in_step` moves only that step's tokens, and so may write where the step has.
  EntryEdit(const Entries& entries, const Entry& entry, Index id, const Edit& edit,
            bool is_in_step = false)
      : edit_(edit),
        id_(id),
        is_in_step_(is_in_step),
        is_path_(keeps_path(entries.memory(), entry)) {
    const ModelMemory& memory = entries.memory();
    EntryReader reader(memory, entry, id);
    kinds_.reset(memory.count_kinds());
    for (Index k = 0; k < memory.count_kinds(); ++k) {
      kinds_.add({reader.view(memory.kind(k).layers[0]), id, edit});
    }
  }

  /// This and the next take the same entry again.
  bool is_possible(const Entries& entries, const Entry& entry) const {
    for (const LayerEdit& kind : kinds_.span()) {
      if (!kind.is_allowed()) return false;
    }
    return entries.fits(demand(entries.memory(), entry, Holding::strong));
  }

  /// Throws ArgumentError or CapacityError, having changed no token.
  void apply(Entries& entries, Entry& entry) const {
    for (const LayerEdit& kind : kinds_.span()) kind.check();
    ModelMemory& memory = entries.memory();
    entries.check_fits(demand(memory, entry, Holding::strong), {"edit sequence ", id_});
    const Loan<EditScratch> scratch;
    const Loan<Buffer<Page>> old_pages;
    for (Index k = 0; k < memory.count_kinds(); ++k) {
      for (const Index layer : memory.kind(k).layers.span()) {
        scratch->reserve(memory.view(layer, {}));
      }
      old_pages->reset(entry.kind(k).pages.size());
      entry.kind(k).pages.reserve(kinds_[k].after().held_pages(model_page_size));
    }
    entries.make_room([&] { return demand(memory, entry, Holding::all); });
    change_ids(entries, entry);
    memory.mend_own_tails(entry);
    for (Index k = 0; k < memory.count_kinds(); ++k) write(memory, entry, k, *scratch, *old_pages);
    entry.length = edit_.length;
    entry.draft = {};
    entries.recount(entry);
  }

 private:
  /// The tokens that move must all be in the tails still, as must those before them.
  bool keeps_path(const ModelLayout& layout, const Entry& entry) const {
    return entry.draft.is_path(edit_) && entry.offered() >= edit_.first &&
           cuts_losslessly(layout, entry, edit_.first) &&
           cuts_losslessly(layout, entry, greater(edit_.first, block_tokens) + 1);
  }

  bool copies_tail(const ModelMemory& memory, const Entry& entry, Index kind,
                   Holding sharers) const {
    const KindTokens& tokens = entry.kind(kind);
    return (!is_in_step_ || tokens.needs_mending()) && memory.shares_tail(kind, tokens, sharers);
  }

  Demand demand(const ModelMemory& memory, const Entry& entry, Holding sharers) const {
    Demand all = memory.demand(is_path_ ? PrefixIndex::path_bytes(edit_.length - edit_.first) : 0);
    for (Index k = 0; k < memory.count_kinds(); ++k) {
      all.pages(k) = page_edit(memory, entry, k, sharers).pages_needed();
      all.tails(k) = copies_tail(memory, entry, k, sharers) ? 1 : 0;
      all.other_bytes += Entry::page_bytes * all.pages(k);
    }
    return all;
  }

  PageEdit page_edit(const ModelMemory& memory, const Entry& entry, Index kind,
                     Holding sharers) const {
    const PageCounts& counts = memory.pages(kind).counts();
    return {edit_, kinds_[kind].after(), entry.kind(kind).map(counts.pages(), model_page_size),
            counts, is_in_step_ ? Holding::none : sharers};
  }

  void change_ids(Entries& entries, Entry& entry) const {
    Buffer<std::int32_t> ids;
    ids.reset(is_path_ ? edit_.length - edit_.first : 0);
    for (Index position = edit_.first; is_path_ && position < edit_.length; ++position) {
      ids.add(entry.draft.nodes[edit_.source(position) - entry.draft.start].id);
    }
    entries.offer_at_most(entry, entry.all_marks().whole_prefix(edit_.first));
    if (is_path_) return entries.offer_more(entry, ids.span());
    entry.marks.erase({entry.all_marks().count_before(edit_.first), entry.marks.size()});
  }

  void write(ModelMemory& memory, Entry& entry, Index kind, const EditScratch& scratch,
             Buffer<Page>& old_pages) const {
    KindTokens& tokens = entry.kind(kind);
    if (copies_tail(memory, entry, kind, Holding::all)) memory.replace_tail(kind, tokens, tokens);
    const Index first_moved = tokens.history.first_moved;
    tokens.id = id_;
    const LoneSequence table(tokens);
    const auto write_layers = [&](const Page* old, Index end) {
      for (const Index layer : memory.kind(kind).layers.span()) {
        kinds_[kind].write(memory.view(layer, table.buckets()), scratch, old, end);
      }
    };
    memory.lists(kind).edit(tokens, page_edit(memory, entry, kind, Holding::all), old_pages,
                            memory.page_copier(kind), write_layers);
    tokens.tail_length = edit_.length;
    if (is_path_) tokens.history.first_moved = first_moved;
  }

  const Edit& edit_;
  Index id_;
  bool is_in_step_;
  bool is_path_;  // of a draft tree, so that the tokens which stay can be offered
  Buffer<LayerEdit> kinds_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
