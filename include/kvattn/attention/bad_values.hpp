// Finds the caller's values that are not finite, in a tile where the rules hide some keys.
#pragma once

#include <kvattn/attention/tile_cursor.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Those that view/guard.hpp must keep out of the result, in a split's `head`. A row that does see
/// one must not come out as a plausible number, so its score is spoiled.
inline std::uint64_t find_bad_values(const LocatedTile& tile, Index head, float* scores,
                                     Index rows) {
  const TilePlace& values = tile.places.values;
  const StoreView& store = values.reader->store();
  const Planes first = values.block_in(0, head);
  TokenOffsets offsets;
  const std::uint64_t bad =
      store.guard->find(store, {tile.tokens.size(), &first, &values.find_tokens(offsets), nullptr});
  for (Index at = 0; bad != 0 && at < rows * tile_tokens; ++at) {
    const bool is_bad = (bad >> (at % tile_tokens) & 1) != 0;
    if (is_bad && scores[at] != hidden_score) scores[at] = spoiled_score;
  }
  return bad;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
