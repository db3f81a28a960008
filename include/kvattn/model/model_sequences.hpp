// A model's live sequences, by their ids: how they start, end, and go back.
#pragma once

#include <kvattn/model/checkpoints.hpp>
#include <kvattn/model/entry_edit.hpp>

namespace kvattn {

struct ModelSize {
  Index bytes = 0;  // the budget for all that the cache holds
  /// The tokens between checkpoints. From eight times that, there are four for each doubling.
  Index checkpoint_every = 1024;
  /// Whether densely used memory moves to huge pages, which are faster to read.
  bool huge_pages = true;
};

struct CreateOptions {
  Index scope = 0;  // only sequences of one scope share prefixes
  /// The tokens whose keys depend on more than their ids, in rising order.
  std::span<const TokenMark> marks = {};
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

/// The bytes of a sequence of so many `tokens`. With a `step`, it is enough for taking steps of
/// that size; without, no such sequence takes less.
inline Index bytes_of_sequence(const ModelLayout& layout, Index tokens, Index step) {
  const Index copies = step > 0 ? 2 : 1;
  Index bytes = checked_product(copies, PiecePool::stride_for(layout.state_bytes()));
  Index all_pages = 0;
  for (const LayerKind& kind : layout.kinds()) {
    const Index each = kind.page_tokens();
    const Index held = kind.at_rest({tokens}).held_pages(each);
    const Index pages =
        step == 0 ? held : lesser(ceil_div(tokens, each), held + ceil_div(step, each) + 2) + 1;
    bytes += checked_product(pages, PiecePool::stride_for(kind.page_bytes)) +
             copies * PiecePool::stride_for(kind.tail_bytes);
    check_range("the bytes of a sequence", bytes, 0);
    all_pages += pages;
  }
  if (step == 0) return bytes + PrefixIndex::path_bytes(tokens);
  // A step has a second entry. There is room for some marks and drafts.
  return bytes + PiecePool::stride_for(checked_product(step, layout.kept_bytes())) +
         2 * Entry::bytes_for(layout.count_kinds(), all_pages, 64) +
         4 * PrefixIndex::path_bytes(ceil_div(tokens, 2) + step);
}

class ModelSequences {
 public:
  ModelSequences(List<LayerSpec> layers, const ModelSize& size)
      : entries_(layers, checked_budget(size), size.huge_pages), interval_(size.checkpoint_every) {}

  Entries& entries() { return entries_; }
  const Entries& entries() const { return entries_; }
  const ModelMemory& memory() const { return entries_.memory(); }
  Index count() const { return std::ssize(live_.view()); }
  bool contains(Index id) const { return live_.view().contains(id); }
  Entry& find(Index id) const { return *live_.view().find(id).entry; }

  /// For a call that changes the sequence.
  Entry& find_idle(Index id) const {
    Entry& entry = find(id);
    if (entry.request >= 0) {
      fail({"sequence ", id, " is in an open step; commit or undo that first"});
    }
    return entry;
  }

  /// Makes an entry the live sequence, in place of the one that has the id.
  void replace(Index id, OwnedEntry entry) { live_.view().find(id).entry = std::move(entry); }

  /// Makes a new entry a live sequence. Throws CapacityError if its lists do not fit.
  void add(Index id, OwnedEntry entry) {
    const Demand nothing = memory().demand();
    if (!entries_.fits(nothing)) {
      fail<CapacityError>({"cannot start sequence ", id, "; live sequences hold all of the ",
                           entries_.budget(), " bytes; release some, or raise size.bytes"});
    }
    live_.add({id, std::move(entry)});
    entries_.make_room(nothing);
  }

  WantedCheckpoints wanted_checkpoints(const Entry& entry, TokenIds next) const {
    return {memory(), interval_, entry, next};
  }

  Resumption find_prefix(TokenIds prompt, const CreateOptions& options) const {
    if (!Marks(options.marks).are_sound()) {
      fail({"options.marks must each have a token, rise from 0, and not overlap"});
    }
    const IdPlace root = entries_.index().find_scope(options.scope);
    if (root.path == nullptr || prompt.empty()) return {};
    return PrefixSearch{root.follow(prompt.first(prompt.size() - 1)), options.marks}.run(memory());
  }

  Index create(Index id, TokenIds prompt, const CreateOptions& options) {
    if (contains(id)) refuse_live_id(id);
    const Index least = prompt.empty() ? 0 : bytes_of_sequence(memory(), std::ssize(prompt), 0);
    if (least > entries_.budget()) {
      fail<CapacityError>({"a prompt of ", prompt.size(), " tokens needs ", least,
                           " bytes or more, and size.bytes is ", entries_.budget()});
    }
    const Resumption found = find_prefix(prompt, options);
    OwnedEntry entry =
        found.entry != nullptr ? resume(found, options.marks) : entries_.make_empty(options.scope);
    entry->marks.assign(options.marks);
    entry->prompt_length = prompt.empty() ? largest_size : std::ssize(prompt);
    entries_.recount(*entry);
    add(id, std::move(entry));
    return found.length;
  }

  void fork(Index from, Index to) {
    if (contains(to)) refuse_live_id(to);
    const Entry& parent = find(from);
    OwnedEntry entry = entries_.copy(parent);
    entry->draft.start = parent.draft.start;
    entry->draft.nodes.assign(parent.draft.nodes.span());
    entries_.recount(*entry);
    add(to, std::move(entry));
  }

  void release(Index id) {
    find_idle(id);
    OwnedEntry entry = std::move(live_.view().find(id).entry);
    live_.remove(id);
    entries_.outgrow_source(*entry, resume_point(memory(), *entry, largest_size));
    entries_.save(std::move(entry));
  }

  bool checkpoint(Index id) {
    const Entry& entry = find(id);
    const Demand lists = memory().demand(entry.bytes);
    if (entry.length == 0) return true;
    if (resume_point(memory(), entry, entry.length) < entry.length || !entries_.fits(lists)) {
      return false;
    }
    entries_.make_room(lists);
    entries_.save(entries_.copy(entry))->is_turn = false;
    return true;
  }

  void mark(Index id, const TokenMark& mark) {
    Entry& entry = find_idle(id);
    check_range("mark.first", mark.first, entry.length);
    check_range("mark.end", mark.end, mark.first + 1);
    if (entry.all_marks().overlap({mark.first, mark.end})) {
      fail({"some of tokens ", mark.first, " to ", mark.end - 1, " of sequence ", id,
            " are marked already"});
    }
    const Demand one = memory().demand(Entry::mark_bytes);
    entries_.check_fits(one, {"mark tokens of sequence ", id});
    entry.marks.reserve(entry.marks.size() + 1);
    entries_.make_room(one);
    entry.marks.insert(entry.all_marks().count_before(mark.first), mark);
    entries_.recount(entry);
  }

  bool can_truncate(Index id, Index length) const {
    const Entry& entry = find(id);
    if (entry.request >= 0 || length < 0 || length > entry.length) return false;
    return can_cut_itself(entry, length) || find_same(entry, length).entry != nullptr;
  }

  /// If the sequence would lose accuracy, or cannot go back at all, a checkpoint takes its place.
  void truncate(Index id, Index length) {
    Entry& entry = find_idle(id);
    check_range("the length to truncate to", length, 0, entry.length);
    if (length == entry.length) return;
    const bool is_possible = can_cut_itself(entry, length);
    const bool is_lossless = is_possible && cuts_losslessly(memory(), entry, length);
    const Resumption same = is_lossless ? Resumption{} : find_same(entry, length);
    if (same.entry != nullptr) return go_back(id, same);
    if (!is_possible && memory().has_states()) {
      const PrefixSearch earlier{entry.place.cut(lesser(length, entry.offered())),
                                 entry.all_marks()};
      fail({"cannot truncate sequence ", id, " to ", length,
            " tokens, as no recurrent state is saved there; the nearest before is at ",
            earlier.run(memory()).length});
    }
    truncate_entry(entries_, entry, length);
  }

  bool can_apply(Index id, const Edit& edit) const {
    if (!edit.moves_tokens()) return can_truncate(id, edit.length);
    const Entry& entry = find(id);
    return entry.request < 0 && !memory().has_states() && memory().pool() == 1 &&
           EntryEdit(entries_, entry, id, edit).is_possible(entries_, entry);
  }

  void apply(Index id, const Edit& edit) {
    if (!edit.moves_tokens()) return truncate(id, edit.length);
    Entry& entry = find_idle(id);
    if (memory().has_states()) {
      fail({"cannot edit sequence ", id,
            ", as its recurrent states would not follow; keep drafts with Step::keep"});
    }
    memory().check_movable(id);
    EntryEdit(entries_, entry, id, edit).apply(entries_, entry);
  }

 private:
  struct Live {
    Index id = 0;
    OwnedEntry entry = {};
  };

  static Index checked_budget(const ModelSize& size) {
    check_range("size.bytes", size.bytes, 1, largest_size / 2);
    check_range("size.checkpoint_every", size.checkpoint_every, 1);
    return size.bytes;
  }

  bool can_cut_itself(const Entry& entry, Index length) const {
    if (length == 0 || length == entry.length) return true;
    return !memory().has_states() && windows_allow_cut(memory(), entry, length);
  }

  /// An entry that can go on from just so many of this one's tokens.
  Resumption find_same(const Entry& entry, Index length) const {
    if (length == 0 || length > entry.offered()) return {};
    return PrefixSearch{entry.place.cut(length), entry.all_marks(), length - 1}.run(memory());
  }

  OwnedEntry resume(const Resumption& from, Marks marks) {
    OwnedEntry entry = entries_.copy(*from.entry);
    entries_.cut(*entry, from.length);
    entry->marks.assign(marks);
    if (!from.entry->is_needed) {
      Entries::set_source(*entry, from.entry->is_used_by(from.length) ? from.entry : nullptr);
    }
    entries_.touch(entry->source);
    return entry;
  }

  void go_back(Index id, const Resumption& to) {
    const Entry& old = find(id);
    const Marks marks = old.all_marks();
    const Demand nothing = memory().demand();
    OwnedEntry entry = resume(to, marks);
    entry->marks.erase({marks.count_before(to.length), marks.count_before(old.length)});
    entry->prompt_length = old.prompt_length;
    entries_.recount(*entry);
    replace(id, std::move(entry));
    entries_.make_room(nothing);
  }

  Entries entries_;
  Index interval_;
  SequenceSet<Live> live_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
