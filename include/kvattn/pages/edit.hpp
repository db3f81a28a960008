// What an `erase` or a `keep` does to a sequence: the position that each token then comes from.
//
//   position     0           first             settled              length
//   comes from   |  itself   |  a list, rising  |  position + shift  |
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/view/sequence.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct Edit {
  Index first = 0;
  Index settled = 0;
  Index length = 0;  // after the edit
  Index shift = 0;
  const Index* listed = nullptr;

  /// These two take the sequence's present length. They throw ArgumentError for a wrong position.
  static Edit erasing(Index length, Index first, Index end) {
    check_range("the first token to erase", first, 0, length);
    check_range("the end of the tokens to erase", end, first, length);
    if (first == end) return {length, length, length};
    return {first, first, length - (end - first), end - first};
  }

  static Edit keeping(Index length, Index first, List<Index> kept) {
    check_range("the first token that keep may drop", first, 0, length);
    Index least = first;
    for (const Index position : kept) {
      if (position < least || position >= length) {
        fail({"cannot keep token ", position, "; the positions must rise, from ", first,
              " or later, and stay below the length, ", length});
      }
      least = position + 1;
    }
    const Index count = std::ssize(kept);
    const auto shift = [&](Index i) { return kept[to_size(i)] - first - i; };
    Index unmoved = 0;
    while (unmoved < count && shift(unmoved) == 0) ++unmoved;
    if (unmoved == count) return {first + count, first + count, first + count};
    Index settled = count - 1;
    while (settled > 0 && shift(settled - 1) == shift(settled)) --settled;
    return {first + unmoved, first + settled, first + count, shift(settled), kept.data() + unmoved};
  }

  /// An edit that moves no token is a truncation.
  bool moves_tokens() const { return first < length; }

  Index source(Index position) const {
    if (position < first) return position;
    return position < settled ? listed[position - first] : position + shift;
  }

  /// How many of some `positions`, from `first` on, come from successive ones.
  Index count_successive(Range positions) const {
    if (positions.first >= settled) return positions.size();
    const Index start = source(positions.first);
    Index count = 1;
    while (count < positions.size() && source(positions.first + count) == start + count) ++count;
    return count;
  }

  /// The extent after the edit. Freed tokens move too, and their range grows to whole `multiple`s.
  Extent applied_to(const Extent& extent, Index multiple) const {
    if (first >= extent.freed.end) return {length, extent.freed};
    const Range freed = moved(extent.freed);
    if (freed.empty()) return {length};
    return {length, {round_down(freed.first, multiple), round_up(freed.end, multiple)}};
  }

  /// Whether such a result has all that a cache must keep. Without a window, that is every token
  /// which was not freed before.
  bool is_allowed(const Extent& extent, Index multiple, const Retention& retention) const {
    const Extent result = applied_to(extent, multiple);
    const bool loses_none = result.freed.size() == applied_to(extent, 1).freed.size();
    return retention.is_met_by(result) && (retention.window > 0 || loses_none);
  }

  /// Where those of some tokens go that stay.
  Range moved(Range old) const { return {first_from(old.first), first_from(old.end)}; }

  /// Whether the tile that starts at `position` is whole, and was one before.
  bool keeps_tile(Index position) const {
    const Index last = position + tile_tokens - 1;
    return last < length && source(position) % tile_tokens == 0 &&
           source(last) == source(position) + tile_tokens - 1;
  }

 private:
  /// The first position whose source is at least `old`, or the length.
  Index first_from(Index old) const {
    Range among{0, length};
    while (!among.empty()) {
      const Index middle = (among.first + among.end) / 2;
      among = source(middle) < old ? Range{middle + 1, among.end} : Range{among.first, middle};
    }
    return among.first;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
