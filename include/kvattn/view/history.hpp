// What cuts and edits have done to a sequence, so that its error does not grow with their number.
//
// By-channel and compact keys share their scales within a tile. After a cut into a finished tile,
// the keys that stay are decoded, and are encoded again when the tile fills. Two things bound that:
//
// - A *pin* keeps, in f16, what those keys first decoded to. Later cuts start from the pin, and so
//   add nothing. A sequence has two: for the earliest such tile, and for the latest.
// - A tile that lost its pin is *worn*. It is encoded on nested grids (kernel/scale.hpp), which are
//   coarser, but on which errors do not add up.
//
// Compact values have a scale for each token, which encoding finds again. They need neither.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/planes.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index most_pins = 2;

/// Prompt files store it as it is. An empty range is {0, 0}.
struct History {
  Index first_moved = largest_size;  // the first position that an edit has moved a token to
  Index first_cut = largest_size;    // the least length that the sequence was cut to
  Index decoded_end = 0;             // the tail's tokens before this were decoded from codes
  Range worn = {};                   // it holds all worn tokens
  Range pins[most_pins] = {};        // each from the start of a tile, or from the end of the head

  /// What is left of it among the first `length` tokens.
  History prefix(Index length) const {
    if (length == 0) return {};
    const auto clip = [&](Range range) { return or_none(range.within({0, length})); };
    return {first_moved < length ? first_moved : largest_size,
            lesser(first_cut, length),
            lesser(decoded_end, length),
            clip(worn),
            {clip(pins[0]), clip(pins[1])}};
  }

  void wear(Range tokens) {
    if (tokens.empty()) return;
    if (worn.empty()) worn = tokens;
    worn = {lesser(worn.first, tokens.first), greater(worn.end, tokens.end)};
  }

  /// Gives up a pin, unless a window has `freed` its tokens or it has none.
  void unpin(Index number, Range freed) {
    if (!freed.contains(pins[number].first)) wear(pins[number]);
    pins[number] = {};
  }

  /// The pin for the tile whose tokens start at `first`: its own, or else one that is emptied.
  Index pin_for(Index first, Range freed) {
    const auto rank = [&](Range pin) {
      if (pin.empty() || freed.contains(pin.first)) return largest_size;
      return pin.first == first ? largest_size + 1 : pin.first;
    };
    const Index number = rank(pins[0]) >= rank(pins[1]) ? 0 : 1;
    if (pins[number].first != first) unpin(number, freed);
    return number;
  }

  /// How many of a sequence's tokens are surely those of `ids` that were given for it. If their
  /// number is not its `length`, they may be from before an edit or a cut.
  Index described_by(Index ids, Index length) const {
    if (ids == length) return length;
    return lesser(first_moved, are_too_many(ids, length) ? first_cut : largest_size);
  }

  /// One more is usual, as an engine has not yet run the token that it sampled last.
  static bool are_too_many(Index ids, Index length) { return ids > length + 1; }

  static Range or_none(Range range) { return range.empty() ? Range{} : range; }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
