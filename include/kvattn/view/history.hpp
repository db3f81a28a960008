// What cuts and edits have done to a sequence, so that its error does not grow with their number.
//
// By-channel and compact keys share their scales within a tile. After a cut into a finished tile,
// the keys that stay are decoded, and are encoded again when the tile fills. Two things bound that:
//
// - A *pin* keeps, in f16, what those keys first decoded to. Later cuts start from the pin, and so
//   add nothing. A sequence has three: for the earliest such tile, and for the latest two.
// - A tile that lost its pin is *worn*. It is encoded on nested grids (kernel/codec/scale.hpp),
//   whose scales are powers of two. They are coarser, but errors do not add up on them: the keys
//   stay within about three roundings, at the widest range that the tile has had.
//
// Compact values have a scale for each token, which encoding finds again. They need neither.
// Forks, copies and prompt files carry the history and the pins.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/planes.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index most_pins = 3;

/// Prompt files store it as it is. An empty range is {0, 0}.
struct History {
  Index first_moved = largest_size;  // the first position that an edit has changed
  Index first_cut = largest_size;    // the least length that the sequence was cut to
  Index decoded_end = 0;             // the tail's tokens before this were decoded from codes
  Range worn = {};                   // it holds all worn tokens
  Range worn_by_edits = {};          // those that one edit encoded again in over two tiles
  Range pins[most_pins] = {};        // each from its tile's start, or after the exact head

  /// The `first_cut` of a file that records no history. A cut to 0 resets it, so it is otherwise
  /// never 0.
  static constexpr Index unknown = 0;

  /// Leaves what is true of the first `length` tokens.
  void cut(Index length) {
    const auto clip = [&](Range& range) { range = or_none(range.within({0, length})); };
    if (first_moved >= length) first_moved = largest_size;
    first_cut = length == 0 ? largest_size : lesser(first_cut, length);
    decoded_end = lesser(decoded_end, length);
    clip(worn);
    clip(worn_by_edits);
    for (Range& pin : pins) clip(pin);
  }

  /// The pin for the tile whose tokens start at `first`: its own, or else one that is emptied. That
  /// is one without tokens, or with some that a window has `freed`; or else the middle one.
  Index pin_for(Index first, Range freed) {
    const auto is_idle = [&](Range pin) { return pin.empty() || freed.contains(pin.first); };
    Index chosen = 0;
    Index best = -1;
    for (Index i = 0; i < most_pins; ++i) {
      if (!pins[i].empty() && pins[i].first == first) return i;
      Index earlier = 0;
      for (const Range other : pins) earlier += other.first < pins[i].first ? 1 : 0;
      const Index rank = is_idle(pins[i]) ? 2 : static_cast<Index>(earlier == 1);
      if (rank > best) chosen = i;
      best = greater(best, rank);
    }
    if (!is_idle(pins[chosen])) worn = hull(worn, pins[chosen]);
    pins[chosen] = {};
    return chosen;
  }

  /// How many of a sequence's tokens are surely those of `ids` that were given for it. If their
  /// number is not its `length`, they may be from before an edit or a cut. But one more is usual,
  /// as an engine has not yet run the token that it sampled last.
  Index described_by(Index ids, Index length) const {
    if (ids == length) return length;
    const bool is_plausible = ids == length + 1 || (first_cut == unknown && ids < length);
    return lesser(first_moved, is_plausible ? largest_size : first_cut);
  }

  static Range hull(Range a, Range b) {
    if (a.empty() || b.empty()) return or_none(a.empty() ? b : a);
    return {lesser(a.first, b.first), greater(a.end, b.end)};
  }

  static Range or_none(Range range) { return range.empty() ? Range{} : range; }
};

/// That of every sequence in the caller's memory. Only a cache cuts or edits, so it stays as it is.
inline constinit History no_history;

}  // namespace kvattn::detail::inline KVATTN_ABI
