// An edit that moves tokens, in one layer or in several of one kind: its checks, and its writing.
#pragma once

#include <kvattn/cache/edited_tokens.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// What an edit needs beside the cache, if the formats have exact tokens.
struct EditScratch {
  Buffer<std::byte> exact;  // a copy of those, as a tail's ring cannot be moved in place
  Buffer<Half> stripe;      // of one head

  void reserve(const CacheView& view) {
    if (!has_exact_tokens(view)) return;
    exact.reset(exact_bytes(view));
    stripe.reset(tile_tokens * greater(view.keys.dim(), view.values.dim()));
  }
};

/// It refers to the edit.
class LayerEdit {
 public:
  LayerEdit(const CacheView& view, Index sequence, const Edit& edit)
      : edit_(edit),
        formats_{view.keys.info, view.values.info},
        retention_(view.owner.retention),
        before_(find_sequence(view, sequence)),
        old_history_(*before_.history),
        after_(edit.applied_to(before_.extent, multiple())),
        history_(view, before_, edit, after_) {}

  const Extent& after() const { return after_; }
  bool is_allowed() const { return keeps_window() && history_.is_allowed(); }

  /// Throws ArgumentError unless it is allowed.
  void check() const {
    if (!keeps_window()) refuse_for_window();
    if (!history_.is_allowed()) refuse_for_rounding();
  }

  /// Moves the tokens up to `end`, once the sequence has its new extent and pages.
  void write(const CacheView& view, const EditScratch& scratch, const Page* old_pages,
             Index end) const {
    SequenceMap now = find_sequence(view, before_.id);
    History old_history = old_history_;
    SequenceMap before = before_;
    before.pages = old_pages;
    before.history = &old_history;
    if (now.exact != nullptr) {
      before.exact = scratch.exact.data();
      copy_exact_tokens(view, before.exact, now.exact, before.extent.length, old_history);
    }
    *now.history = history_.during();
    for (const StoreView* const store : {&view.keys, &view.values}) {
      EditedTokens(*store, edit_, before, now, scratch.stripe.data()).write(end, history_);
    }
    *now.history = history_.after();
  }

 private:
  Index multiple() const { return freeing_multiple(*formats_[0], *formats_[1]); }
  bool keeps_window() const { return edit_.is_allowed(before_.extent, multiple(), retention_); }

  [[noreturn]] void refuse_for_window() const {
    const bool lacks_first = after_.freed.first < retention_.keep_first;
    fail({"cannot edit sequence ", before_.id, "; a sliding window has freed tokens, and ",
          after_.freed.first, " to ", after_.freed.end - 1, " of the ", after_.length,
          " that result would count as freed; ",
          lacks_first ? "keep_first needs some of those, so" : "give the cache more slack, or",
          " edit later tokens"});
  }

  [[noreturn]] void refuse_for_rounding() const {
    const Index length = before_.extent.length;
    const Index whole_tiles = round_up(length - edit_.length, tile_tokens);
    fail({"cannot edit sequence ", before_.id, "; its ",
          name_exact_store(*formats_[0], *formats_[1]),
          " would be rounded once again. Erase a multiple of 64 tokens, as erase(", before_.id,
          ", ", edit_.first, ", ", lesser(edit_.first + whole_tiles, length),
          ") does, or edit only the last 64"});
  }

  const Edit& edit_;
  const FormatInfo* formats_[2];
  Retention retention_;
  SequenceMap before_;
  History old_history_;
  Extent after_;
  EditedHistory history_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
