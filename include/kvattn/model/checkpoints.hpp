// Where a sequence's next tokens deserve a checkpoint.
//
// That is where prompts have been seen to diverge (a *parting*), before each mark, 32 to 95 tokens
// before the end of its own prompt, and at intervals. Such a place gets none if a saved entry can
// go on from less than 32 tokens before it.
#pragma once

#include <kvattn/model/resuming.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A checkpoint must spare a later prompt this many tokens.
inline constexpr Index least_checkpoint_gain = 32;

class WantedCheckpoints {
 public:
  struct Stop {
    Index length;
    bool is_parting = false;  // prompts part here, so it is likely to be used
  };

  /// For an entry whose `next` ids are not written yet. A stop is before one of those.
  WantedCheckpoints(const ModelLayout& layout, Index interval, const Entry& entry, TokenIds next) {
    if (entry.offered() < entry.length || !layout.needs_checkpoints()) return;
    const Marks marks = entry.all_marks();
    const Range within{entry.length,
                       lesser(entry.length + std::ssize(next), marks.first_private() + 1)};
    const auto add = [&](Stop stop) {
      if (!within.contains(stop.length) || marks.whole_prefix(stop.length) < stop.length) return;
      stops_.reserve(stops_.size() + 1);
      Index place = stops_.size();
      while (place > 0 && stops_[place - 1].length > stop.length) --place;
      stops_.insert(place, stop);
    };
    const IdPlace known = entry.place.follow(next, [&](const IdPlace& at) {
      add({at.length, /*is_parting=*/true});
    });
    for (const TokenMark& mark : marks) add({mark.first});
    // A later turn may have other tokens at the very end of this prompt, such as its template's.
    add({round_down(entry.prompt_length - 32, model_page_size)});
    for (Index at = next_interval(within.first, interval); at < within.end;
         at = next_interval(at + 1, interval)) {
      add({at});
    }
    drop_served(layout, known, marks);
  }

  std::span<const Stop> stops() const { return stops_.span(); }

  /// The saved entry that serves the last parting which needs no checkpoint, or null.
  Entry* served_parting() const { return served_parting_; }

 private:
  /// They thin out to four for each doubling of the length, or a long prompt's would crowd out all
  /// others.
  static Index next_interval(Index least, Index interval) {
    while (8 * interval <= least) interval *= 2;
    return round_up(least, interval);
  }

  void drop_served(const ModelLayout& layout, const IdPlace& known, Marks marks) {
    Index count = 0;
    Index last = 0;
    for (const Stop stop : stops_.span()) {
      const Index too_early = stop.length - least_checkpoint_gain;
      if (last > too_early) continue;
      const PrefixSearch nearby{known.cut(lesser(stop.length, known.length)), marks, too_early,
                                true};
      Entry* const saved = nearby.run(layout).entry;
      if (saved == nullptr) last = (stops_[count++] = stop).length;
      if (saved != nullptr && stop.is_parting) served_parting_ = saved;
    }
    stops_.erase({count, stops_.size()});
  }

  Buffer<Stop> stops_;
  Entry* served_parting_ = nullptr;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
