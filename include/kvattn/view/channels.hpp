// A sequence's by-channel keys: finished tiles of codes, and a tail of f16 tokens.
//
// The tail is a ring of two tiles, as [token][head][dim]. It always holds the unfinished tile,
// which attention reads there, and the one before, so that a rollback into that one loses nothing.
#pragma once

#include <kvattn/view/cache_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index tail_tokens = 2 * tile_tokens;

inline Index tail_bytes(Index heads, Index dim) {
  return checked_product(checked_product(heads, dim), tail_tokens * Index{sizeof(Half)});
}

/// The tokens that have codes, in a sequence of this length.
constexpr Index finished_tokens(Index length) { return round_down(length, tile_tokens); }

/// Where the tail starts, at that length.
constexpr Index tail_start(Index length) {
  return greater(0, finished_tokens(length) - tile_tokens);
}

/// The tokens in the tail that a window has not freed.
constexpr Range in_tail(const Extent& extent) {
  return {greater(tail_start(extent.length), extent.freed.end), extent.length};
}

/// A tail as a store with two slots, for the even tiles and the odd ones.
[[gnu::noinline]] inline StoreView tail_store(const StoreView& keys, std::byte* tail) {
  const Index dim = keys.geometry().dim;
  const Index head = dim * Index{sizeof(Half)};
  const Axes strides = {tile_tokens * keys.heads * head, keys.heads * head, head, sizeof(Half)};
  return {Precision::f16,
          keys.channels->tail,
          {tail, tail, tail},
          address_cells(Precision::f16, dim, dim, strides),
          2,
          tile_tokens,
          keys.heads};
}

constexpr Spot tail_spot(Index position) {
  return {position / tile_tokens % 2, position % tile_tokens};
}

/// It refers to both of its arguments.
class ChannelKeys {
 public:
  ChannelKeys(const StoreView& keys, const SequenceMap& sequence)
      : keys_(keys), sequence_(sequence) {}

  Row tail_row(Index position, Index head) const {
    constexpr Index size = sizeof(Half);
    const Index row = (position & (tail_tokens - 1)) * keys_.heads + head;
    return {sequence_.tail + row * keys_.geometry().dim * size, Precision::f16, size};
  }

  Planes tail_planes(Index position, Index head) const {
    std::byte* const start = tail_row(position, head).data;
    return {start, start, start};
  }

  /// All the blocks of the tile that holds a position. A page holds whole tiles.
  void locate(Index position, Index head, Planes (&blocks)[tile_blocks]) const {
    const Spot spot = sequence_.at(round_down(position, tile_tokens));
    for (Index b = 0; b < tile_blocks; ++b) {
      blocks[b] = keys_.block_at(spot.slot, spot.token / block_tokens + b, head);
    }
  }

  /// What attention sees of a token.
  [[gnu::noinline]] void read(Index position, Index head, const Row& to) const {
    if (position < finished_tokens(sequence_.extent.length)) return decode(position, head, to);
    keys_.channels->tail->decode(tail_geometry(), tail_planes(position, head), to);
  }

  /// Encodes the tile from `first` on, whose tokens are `row(position)`.
  template <class RowAt>
  void finish_tile(Index first, Index head, RowAt row) const {
    Row rows[tile_tokens];
    for (Index t = 0; t < tile_tokens; ++t) rows[t] = row(first + t);
    Planes blocks[tile_blocks];
    locate(first, head, blocks);
    keys_.channels->encode(keys_.geometry(), rows, blocks);
  }

  void keep(Index position, Index head, const Row& from) const {
    keys_.channels->tail->encode(tail_geometry(), from, tail_planes(position, head));
  }

  /// For a sequence that was cut from a `longer` one: decodes the tokens that had left the tail.
  [[gnu::noinline]] void refill_tail(const Extent& longer) const {
    const simd::DefaultFloatMode mode;
    const Range lost = in_tail(sequence_.extent).within({0, in_tail(longer).first});
    for (Index position = lost.first; position < lost.end; ++position) {
      for (Index head = 0; head < keys_.heads; ++head) {
        decode(position, head, tail_row(position, head));
        make_finite(tail_row(position, head));
      }
    }
  }

 private:
  Geometry tail_geometry() const {
    return {.dim = keys_.geometry().dim, .column_stride = sizeof(Half)};
  }

  void decode(Index position, Index head, const Row& to) const {
    Planes blocks[tile_blocks];
    locate(position, head, blocks);
    keys_.channels->decode(keys_.geometry(), blocks, position & (tile_tokens - 1), to);
  }

  /// The top code may stand for a little more than the largest half.
  void make_finite(const Row& row) const {
    constexpr std::uint16_t infinite = 0x7c00;
    for (Index d = 0; d < keys_.geometry().dim; ++d) {
      std::uint16_t bits = 0;
      std::memcpy(&bits, row.data + d * row.stride, sizeof bits);
      if ((bits & infinite) == infinite) --bits;
      std::memcpy(row.data + d * row.stride, &bits, sizeof bits);
    }
  }

  const StoreView& keys_;
  const SequenceMap& sequence_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
