// Cuts some keys of a split into tiles, and finds where each lies and which reader takes it.
#pragma once

#include <kvattn/attention/split.hpp>
#include <kvattn/attention/tile_keys.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// One side of a tile, in a split's first head. It lies within one run.
struct TilePlace {
  Planes blocks[tile_blocks];
  const Run* run;
  const TileReader* reader;
  bool is_exact;
  bool is_whole;                // its four blocks follow one another in the store
  const TokenOffsets* offsets;  // null unless it is listed

  bool is_listed() const { return offsets != nullptr; }

  /// One of its blocks, so many heads on.
  Planes block_in(Index block, Index heads) const {
    const Addressing& store = reader->store().addressing;
    const Index to_scales = store.geometry.packing.scale_planes > 0 ? store.scales.head : 0;
    return moved(blocks[block], heads * store.codes.head, heads * to_scales);
  }

  /// Its own offsets, or else those that it fills `spare` with.
  KVATTN_INLINE const TokenOffsets& find_tokens(TokenOffsets& spare) const {
    if (is_listed()) return *offsets;
    reader->find_tokens(blocks, spare);
    return spare;
  }
};

struct LocatedTile : TileKeys {
  BySide<TilePlace> places;
};

/// What only a tile of selected keys, or of a listed sequence, needs.
struct GatheredTile {
  Index positions[tile_tokens];
  BySide<TokenOffsets> offsets;
};

class TileCursor {
 public:
  /// With a selection, `keys` are ranks in the `sorted` entries.
  TileCursor(const Split& split, Range keys, const std::int32_t* sorted)
      : job_(*split.job),
        runs_{
            {recipe().readers.keys.body->store(),
             job_.request->sequence,
             {},
             lesser(job_.length_seen, job_.request->most_keys_seen)},
            {recipe().readers.values.body->store(), job_.request->sequence, {}, job_.length_seen}},
        head_(split.head),
        sorted_(job_.request->has_selection() ? sorted : nullptr),
        keys_(keys) {}

  /// Moves past the next tile, and makes `tile` that one. Returns whether there was one. If the
  /// request gathers its tiles, it needs that `memory`, and the tile then refers to it.
  bool take(LocatedTile& tile, GatheredTile* memory) {
    if (keys_.empty()) return false;
    if (sorted_ != nullptr) return take_selected(tile, *memory);
    const bool has_list = job_.request->sequence.list != nullptr;
    return has_list ? take_from_list(tile, *memory) : take_successive(tile);
  }

 private:
  KVATTN_KERNEL KVATTN_NOINLINE bool take_successive(LocatedTile& tile) {
    const Index first = keys_.first;
    if (first >= runs_end_) enter_runs(first, keys_.end);
    keys_.first = lesser(runs_end_, round_down(first, tile_tokens) + tile_tokens);
    // A partial block that must be decoded is a tile of its own.
    const Index whole = round_down(keys_.first, block_tokens);
    if (decodes_partial_blocks_ && whole > first) keys_.first = whole;
    tile.tokens = {round_down(first, alignment_), keys_.first};
    tile.first_key = first;
    tile.selected = 0;
    unroll<2>([&](int side) KVATTN_LAMBDA {
      TilePlace& place = start_place(tile, Side{side});
      place.is_whole = place.run->locate(tile.tokens, head_, place.blocks);
    });
    return true;
  }

  /// Where 64 tokens of the list follow one another, their tile is not listed.
  KVATTN_KERNEL KVATTN_NOINLINE bool take_from_list(LocatedTile& tile, GatheredTile& memory) {
    const Index first = keys_.first;
    if (first >= runs_end_) enter_runs(first, keys_.end);
    keys_.first = lesser(runs_end_, round_down(first, tile_tokens) + tile_tokens);
    tile.tokens = {first, keys_.first};
    tile.first_key = first;
    tile.selected = 0;
    const SequenceMap& sequence = job_.request->sequence;
    const std::span tokens(sequence.list + first, to_size(tile.tokens.size()));
    const bool is_whole = is_whole_tile(tokens);
    for (const Side side : both_sides) {
      TilePlace& place = start_place(tile, side);
      const StoreView& store = *place.run->store;
      const Geometry& geometry = store.geometry();
      KVATTN_ASSERT(!place.reader->decodes());
      const Planes start = store.block_at(sequence.id, 0, head_);
      for (Index b = 0; b < tile_blocks; ++b) {
        const Index token = tokens[0] + (is_whole ? b * block_tokens : 0);
        place.blocks[b] =
            moved(start, token * geometry.token_stride, token * geometry.scale_token_stride);
      }
      place.is_whole = is_whole;
      if (is_whole) continue;
      place.offsets = &memory.offsets[side];
      list_offsets(tokens, geometry.token_stride, memory.offsets[side].codes);
      list_offsets(tokens, geometry.scale_token_stride, memory.offsets[side].scales);
    }
    return true;
  }

  KVATTN_INLINE static bool is_whole_tile(std::span<const std::int32_t> tokens) {
    if (std::ssize(tokens) < tile_tokens) return false;
    std::int32_t differences = 0;
    for (std::int32_t t = 0; t < tile_tokens; ++t) {
      differences |= (tokens[to_size(t)] - t) ^ tokens[0];
    }
    return differences == 0;
  }

  /// Offsets from the first of some `tokens`. Those past the last lead to the first.
  KVATTN_INLINE static void list_offsets(std::span<const std::int32_t> tokens, Index stride,
                                         Index* to) {
    const Index first = tokens[0];
    for (std::size_t t = 0; t < tokens.size(); ++t) to[t] = (tokens[t] - first) * stride;
    for (Index t = std::ssize(tokens); t < tile_tokens; ++t) to[t] = 0;
  }

  const Recipe& recipe() const { return job_.recipe(); }

  void enter_runs(Index position, Index end) {
    runs_end_ = end;
    alignment_ = block_tokens;
    unroll<2>([&](int side) KVATTN_LAMBDA {
      const Run* const run = present_[Side{side}] = &runs_[Side{side}].at(position);
      runs_end_ = lesser(runs_end_, run->reads.end);
      alignment_ = greater(alignment_, run->stripe);
    });
  }

  /// Sets all but where the tile lies.
  TilePlace& start_place(LocatedTile& tile, Side side) const {
    const SideReaders& readers = recipe().readers[side];
    TilePlace& place = tile.places[side];
    KVATTN_ASSERT(!tile.tokens.empty() && tile.tokens.size() <= tile_tokens);
    place.run = present_[side];
    KVATTN_ASSERT(tile.position(tile.tokens.size() - 1) < place.run->reads.end);
    place.is_exact = place.run->is_exact();
    place.reader = place.is_exact ? readers.exact : readers.body;
    if (decodes_partial_blocks_ && readers.partial_block != nullptr &&
        within_block(tile.tokens.size()) != 0) {
      place.reader = readers.partial_block;
    }
    place.offsets = nullptr;
    return place;
  }

  /// Fills a tile with the next pieces that have selected keys: single tokens if it is listed, and
  /// otherwise whole blocks or a whole stripe.
  KVATTN_NOINLINE bool take_selected(LocatedTile& tile, GatheredTile& memory) {
    SelectedKeys selected = job_.selected_keys(sorted_, keys_);
    Range next = selected.front();
    if (next.empty()) return false;
    enter_runs(next.first, largest_size);
    const Index size = recipe().is_listed ? 1 : alignment_;
    tile.first_key = 0;
    tile.positions = memory.positions;
    tile.selected = 0;
    for (Index t = 0; t < tile_tokens && !next.empty() && next.first < runs_end_; t += size) {
      const Index start = round_down(next.first, size);
      const Range piece{start, lesser(start + size, runs_end_)};
      if (t > 0 && piece.size() < size && decodes_partial_blocks_) break;
      for (Index i = 0; i < size; ++i) memory.positions[t + i] = start + i;
      for (; !next.within(piece).empty(); next = selected.front()) {
        next = next.within(piece);
        tile.tokens = {0, t + next.end - start};
        tile.selected |= bits_of({t + next.first - start, tile.tokens.end});
        selected.pop(next.size());
      }
    }
    keys_ = selected.ranks;
    for (const Side side : both_sides) {
      TilePlace& place = start_place(tile, side);
      place.is_whole = false;
      if (place.run->store->is_shared_with_keys()) {
        std::memcpy(place.blocks, tile.places.keys.blocks, sizeof place.blocks);
        place.offsets = tile.places.keys.offsets;
      } else if (recipe().is_listed) {
        locate_tokens(tile, place, memory.offsets[side]);
      } else {
        locate_blocks(tile, place);
      }
    }
    return true;
  }

  /// As `Run::locate`.
  void locate_blocks(const TileKeys& tile, TilePlace& place) const {
    const Index used = greater(tile.tokens.size(), place.run->stripe);
    Planes* blocks = place.blocks;
    for (Index t = 0; t < tile_tokens; t += block_tokens, ++blocks) {
      *blocks = t < used ? place.run->block(tile.positions[t], head_).planes : blocks[-1];
    }
  }

  /// Offsets count from the first token's block. Where a tile shares its scales, they count from
  /// those of the first token's tile. Those past the last token repeat it.
  void locate_tokens(const TileKeys& tile, TilePlace& place, TokenOffsets& offsets) const {
    const Run& run = *place.run;
    place.offsets = &offsets;
    const Geometry& geometry = run.store->geometry();
    const auto scales_of = [&](Index position, const Planes& token) {
      return run.stripe == 1 ? token : run.block(round_down(position, run.stripe), head_).planes;
    };
    const Planes first = run.block(tile.positions[0], head_).planes;
    const Planes scales = scales_of(tile.positions[0], first);
    const Index to_next = run.stripe == 1 ? 0 : run.store->addressing.scales.block;
    for (Index b = 0; b < tile_blocks; ++b) {
      place.blocks[b] = moved({first.codes, scales.scales, scales.offsets}, 0, b * to_next);
    }
    for (Index t = 0; t < tile.tokens.size(); ++t) {
      const Index position = tile.positions[t];
      const Planes block = run.block(position, head_).planes;
      const Planes token = token_in(geometry, &block, within_block(position));
      offsets.codes[t] = token.codes - first.codes;
      offsets.scales[t] = scales_of(position, token).scales - scales.scales;
    }
    for (Index t = tile.tokens.size(); t < tile_tokens; ++t) {
      offsets.codes[t] = offsets.codes[t - 1];
      offsets.scales[t] = offsets.scales[t - 1];
    }
  }

  const Job& job_;
  BySide<Runs> runs_;
  BySide<const Run*> present_ = {};  // the runs that have the current tile
  Index head_;
  const std::int32_t* sorted_;  // null without a selection
  Range keys_;                  // those not yet taken
  bool decodes_partial_blocks_ = recipe().readers.keys.partial_block != nullptr ||
                                 recipe().readers.values.partial_block != nullptr;
  Index runs_end_ = 0;   // where one of the present runs ends, or the keys do
  Index alignment_ = 0;  // tiles in the present runs start at a multiple of this
};

}  // namespace kvattn::detail::inline KVATTN_ABI
