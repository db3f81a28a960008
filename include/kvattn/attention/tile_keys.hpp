// Which keys of a sequence a tile has: successive ones, or those that a selection names.
#pragma once

#include <kvattn/core/planes.hpp>

#include <bit>

namespace kvattn::detail::inline KVATTN_ABI {

/// A bit for each of some tokens of a tile.
inline std::uint64_t bits_of(Range tokens) {
  return tokens.empty() ? 0 : ~std::uint64_t{0} >> (tile_tokens - tokens.size()) << tokens.first;
}

struct TileKeys {
  /// Their positions, which start with a block and a stripe, and cross no multiple of 64. With a
  /// selection, only the size counts.
  Range tokens = {};
  Index first_key = 0;  // the tokens before it are hidden; 0 with a selection

  std::uint64_t selected = 0;        // the tokens that are; 0 without a selection
  const Index* positions = nullptr;  // each token's position, with a selection

  bool is_selected() const { return selected != 0; }
  Index position(Index t) const { return is_selected() ? positions[t] : tokens.first + t; }

  /// The tokens that are keys of its split. The others only share a block with those.
  std::uint64_t keys() const {
    return is_selected() ? selected : bits_of({first_key - tokens.first, tokens.size()});
  }

  /// Calls `visit(t, range)` for each range of successive keys, which starts at token t.
  template <class Visit>
  void for_ranges(Visit visit) const {
    for (std::uint64_t rest = keys(); rest != 0;) {
      const Index t = std::countr_zero(rest);
      const Index most = std::countr_one(rest >> t);
      Index count = is_selected() ? 1 : most;
      while (count < most && positions[t + count] == positions[t] + count) ++count;
      rest &= ~bits_of({t, t + count});
      visit(t, Range{position(t), position(t) + count});
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
