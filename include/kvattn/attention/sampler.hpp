// Sampled values: has the blocks of a pass chosen, and gathers those into tiles.
//
// A block's share is of the weight of its pass and of the job's *anchors*: its first block and
// its last tiles, which have most of the weight as a rule. That is known before other passes are
// scored, and is the same on any threads.
#pragma once

#include <kvattn/attention/scratch.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// For a job that samples, which sees far more keys than these.
inline VisibleKeys anchor_keys(const Job& job) {
  const Range first = job.visible.front();
  const Range last = job.visible.recent.empty() ? job.visible.kept : job.visible.recent;
  return {first.within({0, round_down(first.first, block_tokens) + block_tokens}),
          last.within({round_down(last.end - 1, tile_tokens) - tile_tokens, last.end})};
}

/// It lives for one pass, and fills the scratch's `turns`.
class Sampler {
 public:
  /// The pass has those `tiles`, whose weights the `state` has just taken in.
  Sampler(const Problem& problem, const Scratch& scratch, const Split& split, const Softmax& state,
          const Scores& weights, PassTile* const* tiles)
      : problem_(problem),
        scratch_(scratch),
        split_(split),
        state_(state),
        weights_(weights),
        tiles_(tiles) {
    const VisibleKeys anchors = anchor_keys(*split.job);
    for (Index t = 0; t < weights.tiles; ++t) {
      const Range tokens = tiles[t]->tokens;
      for (const Range some : {anchors.kept.within(tokens), anchors.recent.within(tokens)}) {
        if (some.empty()) continue;
        anchored_ |= bits_of({(some.first - tokens.first) / block_tokens,
                              ceil_div(some.end - tokens.first, block_tokens)})
                     << (t * tile_blocks);
      }
    }
  }

  /// Adds the turns of the split's head `i`, and moves their weights to them.
  KVATTN_NOINLINE void add_head(Index i) {
    const Index rows = split_.job->rows;
    Scores weights = weights_;
    weights.data += i * rows * tile_tokens;
    for (Index r = 0, row = i * rows; r < rows; ++r, ++row) {
      const float above = scratch_.anchor_weights[row] - state_.maximum(row);
      scratch_.factors[r] = scalar::exp2(above < 60 ? above : 60);  // so that sums stay finite
    }
    BlockSample sample{weights,
                       rows,
                       problem_.options.sample_below,
                       start_of(i),
                       anchored_,
                       scratch_.factors,
                       scratch_.block_sums};
    const std::uint64_t taken = kernels().choose_blocks(sample);
    if (sample.light != 0) return gather(i, sample, taken);
    for (Index t = 0; t < weights.tiles; ++t) scratch_.turns[count_++] = {tiles_[t], i, t};
  }

  std::span<const ValueTurn> turns() const { return {scratch_.turns, to_size(count_)}; }
  /// Whether each head has all tiles as they were.
  bool is_dense() const { return is_dense_; }

 private:
  /// From 0 up to 1. It differs between positions, heads and passes, so that errors do not add up.
  float start_of(Index i) const {
    const Job& job = *split_.job;
    std::uint64_t hash = 0;
    for (const Index part :
         {job.request->visibility.position + job.query,
          (split_.head + i) * job.gqa_ratio + job.head, tiles_[0]->tokens.first}) {
      hash = (hash + static_cast<std::uint64_t>(part) + 1) * 0x9e3779b97f4a7c15U;
      hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15U;
    }
    return static_cast<float>(hash >> 40) * 0x1p-24F;
  }

  /// A tile ends with a partial block, or where the run changes. So a block never moves to a later
  /// place, and its weights can move in place.
  void gather(Index i, const BlockSample& sample, std::uint64_t taken) {
    is_dense_ = false;
    PassTile* to = nullptr;
    for (Index slot = -1; taken != 0; taken &= taken - 1) {
      const Index block = trailing_zeros(taken);
      const PassTile& from = *tiles_[block / tile_blocks];
      const TilePlace& place = from.places.values;
      if (to == nullptr || to->tokens.end == tile_tokens || within_block(to->tokens.end) != 0 ||
          to->places.values.reader != place.reader || to->places.values.run != place.run) {
        to = start_tile(place, i, ++slot);
      }
      kernels().move_block(sample, block, slot * tile_blocks + to->tokens.end / block_tokens);
      add_block(*to, from, block % tile_blocks, i);
    }
  }

  PassTile* start_tile(const TilePlace& like, Index i, Index slot) {
    PassTile& tile = scratch_.sampled[count_];
    tile.tokens = {};
    tile.has_rules = false;
    tile.bad_values[i] = 0;
    TilePlace& place = tile.places.values = like;
    place.is_whole = false;
    place.offsets = split_.job->recipe().is_listed ? scratch_.sampled_offsets + count_ : nullptr;
    scratch_.turns[count_++] = {&tile, i, slot};
    return &tile;
  }

  /// The places after the tile's last token lead to that block too.
  void add_block(PassTile& to, const PassTile& from, Index block, Index i) const {
    const Index first = to.tokens.end;
    const Index source = block * block_tokens;
    const Index count = lesser(block_tokens, from.tokens.size() - source);
    to.tokens.end += count;
    if (from.has_rules && from.bad_values[i] != 0) {
      to.has_rules = true;
      to.bad_values[i] |= (from.bad_values[i] >> source & bits_of({0, count})) << first;
    }
    TilePlace& place = to.places.values;
    const TilePlace& own = from.places.values;
    if (!place.is_listed()) {
      for (Index b = first / block_tokens; b < tile_blocks; ++b) {
        place.blocks[b] = own.blocks[block];
      }
      return;
    }
    const Geometry& geometry = own.reader->store().geometry();
    const auto list = [&](Plane plane, auto offsets, Index stride) {
      Index* const all = scratch_.sampled_offsets[count_ - 1].*offsets;
      const Index start = own.blocks[own.is_listed() ? 0 : block].*plane - place.blocks[0].*plane;
      for (Index t = 0; t < count; ++t) {
        all[first + t] =
            start + (own.is_listed() ? (own.offsets->*offsets)[source + t] : t * stride);
      }
      for (Index t = first + count; t < tile_tokens; ++t) all[t] = all[first];
    };
    list(&Planes::codes, &TokenOffsets::codes, geometry.token_stride);
    list(&Planes::scales, &TokenOffsets::scales, geometry.scale_token_stride);
  }

  const Problem& problem_;
  const Scratch& scratch_;
  const Split& split_;
  const Softmax& state_;
  const Scores& weights_;
  PassTile* const* tiles_;
  std::uint64_t anchored_ = 0;  // the blocks that have anchors
  Index count_ = 0;             // of turns
  bool is_dense_ = true;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
