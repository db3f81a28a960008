// What an edit does to a sequence's history, and whether it would round keys too often.
//
// A tile that the edit changes is encoded anew. If it has keys that are no longer in the tail, they
// are decoded first. Up to two such tiles are pinned. Any more become worn, which an edit may do to
// a token once.
#pragma once

#include <kvattn/pages/edit.hpp>
#include <kvattn/view/tails.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class EditedHistory {
 public:
  EditedHistory(const CacheView& view, const SequenceMap& before, const Edit& edit,
                const Extent& after)
      : edit_(edit), freed_(after.stored(tile_tokens).freed), head_(view.keys.info->exact.head) {
    const History& old = *before.history;
    after_ = {lesser(old.first_moved, edit.first), old.first_cut};
    if (!has_exact_tokens(view)) return;
    after_.decoded_end = edit.moved({0, first_original(view, old, before.extent.length)}).end;
    if (!view.keys.has_pins) return;
    after_.worn = nested_ = History::or_none(edit.moved(old.worn));
    after_.worn_by_edits = History::or_none(edit.moved(old.worn_by_edits));
    for (Index i = 0; i < most_pins; ++i) {
      const Range pin = edit.moved(old.pins[i]).within({head_, edit.length});
      if (!pin.empty() && !is_changed(pin.first)) after_.pins[i] = pin;
    }
    cover_changed_tiles();
  }

  bool is_allowed() const { return is_allowed_; }
  const History& after() const { return after_; }

  /// The history by which the edit itself encodes: a tile is not worn until it is done.
  History during() const {
    History history = after_;
    history.worn = nested_;
    return history;
  }

  /// Whether a pin must be filled. The others move with their tiles.
  bool is_new(Range pin) const { return !pin.empty() && is_changed(pin.first); }

 private:
  bool is_changed(Index position) const {
    const Index start = round_down(position, tile_tokens);
    return start >= round_down(edit_.first, tile_tokens) && !edit_.keeps_tile(start);
  }

  void cover_changed_tiles() {
    Range first;  // the decoded keys of the first changed tile that has any, and of the last
    Range last;
    Index tiles = 0;
    Index worn_tiles = 0;
    const Range decoded{head_, after_.decoded_end};
    for (Index at = round_down(edit_.first, tile_tokens); at < decoded.end; at += tile_tokens) {
      if (freed_.contains(at)) at = freed_.end;
      const Range keys = decoded.within({at, at + tile_tokens});
      if (keys.empty() || !is_changed(at)) continue;
      if (tiles++ == 0) first = keys;
      last = keys;
      worn_tiles += keys.within(after_.worn_by_edits).empty() ? 0 : 1;
    }
    if (tiles <= 2) return pin(first, last);
    // One worn tile is allowed: a chat that erases its older half again and again has one, where
    // its first tokens end.
    is_allowed_ = worn_tiles <= 1;
    // Few tokens in the range that cuts have worn are really worn. So only those that edits have
    // worn get the coarser, nested grids here.
    nested_ = after_.worn_by_edits;
    after_.worn_by_edits = History::hull(nested_, {first.first, last.end});
    after_.worn = History::hull(after_.worn, after_.worn_by_edits);
  }

  /// The two may be the same, or empty.
  void pin(Range first, Range last) {
    if (first.empty()) return;
    const Index number = after_.pin_for(first.first, freed_);
    // As the latest of all, the first tile cannot lose its pin to the second.
    after_.pins[number] = {largest_size - 1, largest_size};
    if (last.first != first.first) after_.pins[after_.pin_for(last.first, freed_)] = last;
    after_.pins[number] = first;
  }

  const Edit& edit_;
  Range freed_;
  Index head_;
  Range nested_ = {};  // the tokens that the edit encodes as worn ones
  History after_;
  bool is_allowed_ = true;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
