// What an edit does to a sequence's history, and whether it would round keys too often.
//
// A tile that the edit changes is encoded anew. If it has keys that are no longer in the tail, they
// are decoded first. Two such tiles can be pinned. Any more become worn, which an edit may do once.
#pragma once

#include <kvattn/cache/edit.hpp>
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
    after_.worn = worn_before_ = History::or_none(edit.moved(old.worn));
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
    history.worn = worn_before_;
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
      worn_tiles += keys.within(worn_before_).empty() ? 0 : 1;
    }
    if (tiles > most_pins) {
      // One worn tile is that of the first tokens, when a chat's older half is erased each time.
      is_allowed_ = worn_tiles <= 1;
      after_.wear({first.first, last.end});
    } else if (tiles == most_pins) {
      for (Index i = 0; i < most_pins; ++i) after_.unpin(i, freed_);
      after_.pins[0] = first;
      after_.pins[1] = last;
    } else if (tiles == 1) {
      after_.pins[after_.pin_for(first.first, freed_)] = first;
    }
  }

  const Edit& edit_;
  Range freed_;
  Index head_;
  Range worn_before_ = {};  // where they lie after the edit
  History after_;
  bool is_allowed_ = true;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
