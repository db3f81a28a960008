// The one way from a split's keys to its softmax: locate, load, score, weigh, accumulate.
//
// It takes the tiles in passes. A pass scores all of its tiles, weighs those scores at once, and
// then accumulates all of its values. Each stage goes over the tiles, and within a tile over the
// split's heads. The job's recipe says how long a pass is, and how tiles are loaded and multiplied.
// A job that samples accumulates only some blocks, and an indexer's ends with the scores.
#pragma once

#include <kvattn/attention/bad_values.hpp>
#include <kvattn/attention/coarse_tiles.hpp>
#include <kvattn/attention/lookahead.hpp>
#include <kvattn/attention/sampler.hpp>
#include <kvattn/attention/score_rules.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class Pipeline {
 public:
  /// It adds some `keys` of a split to the `state` of its rows. `rest` comes after them in the
  /// split.
  Pipeline(const Problem& problem, const Scratch& scratch, const Split& split, Range keys,
           const VisibleKeys& rest, const Softmax& state)
      : problem_(problem),
        scratch_(scratch),
        split_(split),
        rest_(rest),
        state_(state),
        cursor_(split, keys, scratch.sorted) {
    KVATTN_ASSERT(split.heads <= problem.schedule.most_heads() && state.rows == split.rows());
    KVATTN_ASSERT(job_.pass_tiles <= most_pass_tiles);
  }

  KVATTN_INLINE void run() {
    for_scored_passes([&]() KVATTN_LAMBDA {
      kernels().weigh(state_.part(visible_rows()), pass_scores());
      if (!job_.samples || !accumulate_sample()) multiply<Side::values>();
    });
  }

  /// In place of `run`: adds the keys to the state's sums, and reads no value.
  void weigh_only() {
    rules_.record_nothing();
    for_scored_passes([&] { kernels().weigh(state_, pass_scores()); });
  }

  /// In place of `run`, for a view without values. Calls `use(tile, rules)` as the scratch has the
  /// scores of each tile, for the rows that see any of it. No rule has been applied to them.
  template <class Use>
  KVATTN_INLINE void score(Use use) {
    KVATTN_ASSERT(job_.pass_tiles == 1 && !has_values_);
    for_scored_passes([&]() KVATTN_LAMBDA { use(*tiles_[0], rules_); });
  }

 private:
  template <class Finish>
  KVATTN_INLINE void for_scored_passes(Finish finish) {
    for (has_more_ = take(cursor_); has_more_; tiles_[0] = tiles_[count_]) {
      locate();
      if (count_ == 0) continue;
      has_next_ = has_more_ || (prefetches_ && locate_following());
      multiply<Side::keys>();
      finish();
    }
    ahead_.finish();
  }

  /// Has a cursor make the tile after the pass's last, in the next slot of the scratch's ring.
  bool take(TileCursor& cursor) {
    tiles_[count_] = scratch_.tiles + slot_;
    const bool gathers = problem_.schedule.totals().gathers_tiles;  // in any job, as in the next
    return cursor.take(*tiles_[count_], gathers ? scratch_.gathered + slot_ : nullptr);
  }

  /// Takes the pass's tiles, of which the first is there already, and the one after them. It leaves
  /// out those that no row sees.
  KVATTN_INLINE void locate() {
    count_ = 0;
    while (count_ < job_.pass_tiles && has_more_) {
      PassTile& tile = *tiles_[count_];
      if (rules_.admit(tile, tile.bias, scratch_.biases + count_ * job_.rows)) {
        tile.has_rules = rules_.has_work_for(tile, tile.bias);
        // On the diagonal of a prompt, many rows see nothing of a tile.
        rows_ = tile.has_rules && job_.recipe().is_matrix ? rules_.rows_that_see(tile, tile.bias)
                                                          : Range{0, job_.rows};
        if (job_.is_coarse && rules_.shows_all(tile, tile.bias)) coarsen(job_, tile);
        if (!rows_.empty()) {
          tokens_[count_++] = tile.tokens.size();
          slot_ = slot_ == job_.pass_tiles ? 0 : slot_ + 1;
        }
      }
      has_more_ = take(cursor_);
    }
  }

  Scores pass_scores() const {
    return {scratch_.scores + rows_.first * tile_tokens, scores_stride_, count_, tokens_};
  }

  /// Of all the split's rows. A split that leaves some out has one head.
  Range visible_rows() const {
    KVATTN_ASSERT(split_.heads == 1 || rows_.size() == job_.rows);
    return {rows_.first, (split_.heads - 1) * job_.rows + rows_.end};
  }

  /// Scores the pass's keys and applies the rules, or accumulates its values.
  template <Side S>
  KVATTN_KERNEL KVATTN_NOINLINE void multiply() {
    Panel first{};
    // Shared values were read as keys, and leave the queue of those to go on.
    const bool prefetches = prefetches_ && (S == Side::keys || !shares_values_);
    const TileReader* reader = nullptr;
    PanelKernel::Multiply at_once = nullptr;
    for (Index t = 0; t < count_; ++t) {
      PassTile& tile = *tiles_[t];
      const TilePlace& place = tile.places[S];
      if (reader != place.reader) {
        reader = place.reader;
        first = (S == Side::keys ? queries_of(problem_, scratch_, job_, 0, *reader) : outputs())
                    .part(rows_);
        at_once = reader->in_one_call(first.rows);
      }
      const bool is_guarded = S == Side::values && tile.has_rules && guard() != nullptr;
      const PanelKernel::Multiply kernel = is_guarded ? nullptr : at_once;
      Tile own{tokens_[t], place.blocks, &place.find_tokens(*scratch_.offsets), &ahead_.queue()};
      Panel panel = first;
      panel.data += reader->row_start();
      panel.scores += t * scores_stride_;
      for_heads(reader->store(), own, panel, [&](Index i, Index head) KVATTN_LAMBDA {
        if (prefetches) two_streams_ ? aim_at_two(t, S, i) : ahead_.aim(turn_of(t, S, i + 1));
        if (kernel != nullptr) [[likely]] {
          return kernel(reader->geometry(), own, panel);
        }
        load_and_multiply(tile, S, head, own, panel);
      });
      if (S == Side::keys && tile.has_rules && has_values_) {
        apply_rules(tile, first.scores + t * scores_stride_);
      }
    }
  }

  /// Accumulates a sample of the pass's values, unless all are needed. Returns whether it did.
  KVATTN_NOINLINE bool accumulate_sample() {
    const Scores weights = pass_scores();
    Sampler sampler(problem_, scratch_, split_, state_, weights, tiles_);
    const auto aim = [&](std::size_t i) {
      const std::span<const ValueTurn> turns = sampler.turns();
      if (!prefetches_) return;
      ahead_.aim(i < turns.size() ? Turn{turns[i].tile, Side::values, turns[i].head}
                                  : Turn{has_next_ ? tiles_[count_] : nullptr});
    };
    sampler.add_head(0);
    aim(0);
    ahead_.finish();
    for (Index i = 1; i < split_.heads; ++i) sampler.add_head(i);
    if (sampler.is_dense()) return false;
    for (std::size_t i = 0; const ValueTurn& turn : sampler.turns()) {
      aim(++i);
      accumulate(turn);
    }
    return true;
  }

  void accumulate(const ValueTurn& turn) {
    const TilePlace& place = turn.tile->places.values;
    Planes blocks[tile_blocks];
    for (Index b = 0; b < tile_blocks; ++b) blocks[b] = place.block_in(b, turn.head);
    Panel panel = outputs();
    panel.data += turn.head * job_.rows * panel.stride + place.reader->row_start();
    panel.scores += turn.head * job_.rows * tile_tokens + turn.slot * scores_stride_;
    load_and_multiply(
        *turn.tile, Side::values, turn.head,
        {turn.tile->tokens.size(), blocks, &place.find_tokens(*scratch_.offsets), &ahead_.queue()},
        panel);
  }

  /// Calls `visit(i, head)` for each turn i of a tile, and moves `tile` and `panel` to its head.
  template <class Visit>
  KVATTN_INLINE void for_heads(const StoreView& store, Tile& tile, Panel& panel,
                               Visit visit) const {
    visit(0, 0);
    const Index heads = split_.heads;
    if (heads == 1) return;
    Planes blocks[tile_blocks];
    std::memcpy(blocks, std::exchange(tile.blocks, blocks), sizeof blocks);
    const Index to_codes = store.addressing.codes.head;  // copies, which no store can alias
    const Index to_scales =
        store.geometry().packing.scale_planes > 0 ? store.addressing.scales.head : 0;
    const Index to_data = job_.rows * panel.stride;
    const Index to_scores = job_.rows * tile_tokens;
    const Index to_packed = job_.packed_bytes;
    for (Index i = 1, head = 0; i < heads; ++i) {
      const Index further = head_of(i) - head;
      head += further;
      unroll<tile_blocks>([&](int b) KVATTN_LAMBDA { blocks[b].codes += further * to_codes; });
      if (to_scales != 0) {
        unroll<tile_blocks>(
            [&](int b) KVATTN_LAMBDA { blocks[b] = moved(blocks[b], 0, further * to_scales); });
      }
      panel.data += further * to_data;
      panel.scores += further * to_scores;
      panel.packed += further * to_packed;
      visit(i, head);
    }
  }

  Panel outputs() const {
    return {job_.rows, state_.memory, state_.stride, scratch_.scores, scratch_.packed};
  }

  const Guard* guard() const { return problem_.recipes.store(Side::values).guard; }

  KVATTN_NOINLINE void load_and_multiply(const PassTile& tile, Side side, Index i, const Tile& own,
                                         const Panel& panel) {
    const TilePlace& place = tile.places[side];
    const TileReader& reader = *place.reader;
    const std::uint64_t bad = side == Side::values && tile.has_rules ? tile.bad_values[i] : 0;
    if (prefetches_ && (side == Side::keys || !shares_values_)) {
      ahead_.spread_over(reader.bytes_read(panel.rows) * (shares_values_ && has_values_ ? 2 : 1));
    }
    Planes blocks[tile_blocks];
    if (bad == 0 || reader.makes_copy()) {
      const ListedTokens listed{place.is_listed() ? place.run : nullptr, tile.positions,
                                split_.head + i};
      return reader.multiply(reader.load(own, listed, bad, scratch_.loading, blocks), panel);
    }
    const StoreView copy = guard()->copy_without(reader.store(), own, bad, scratch_.clean);
    const TileReader copy_reader = reader.of_copy(copy);
    for (Index b = 0; b < tile_blocks; ++b) blocks[b] = copy.block_at(0, b, 0);
    TokenOffsets offsets;
    copy_reader.find_tokens(blocks, offsets);
    const Tile clean{own.tokens, blocks, &offsets, &ahead_.queue()};
    copy_reader.multiply(copy_reader.load(clean, {}, 0, scratch_.loading, blocks), panel);
  }

  /// To a tile's `scores` in each head.
  KVATTN_NOINLINE void apply_rules(PassTile& tile, float* scores) const {
    for (Index head = 0; head < split_.heads; ++head, scores += job_.rows * tile_tokens) {
      const bool hides = rules_.apply(scores, head, tile, tile.bias, rows_);
      tile.bad_values[head] =
          hides && guard() != nullptr ? find_bad_values(tile, head, scores, rows_.size()) : 0;
    }
  }

  /// The head that a tile's turn number `i` is for. For two streams, successive ones lie far apart.
  Index head_of(Index i) const {
    return two_streams_ ? i / 2 + i % 2 * ceil_div(split_.heads, 2) : i;
  }

  /// Turn number `i` of one side of tile `t`. Past the last come those of the pass's next tile, or
  /// of its first values if those are known, or of the first keys after it.
  KVATTN_INLINE Turn turn_of(Index t, Side side, Index i) const {
    if (i < split_.heads) return {tiles_[t], side, head_of(i)};
    const Index head = head_of(i - split_.heads);
    if (t + 1 < count_) return {tiles_[t + 1], side, head};
    if (side == Side::keys && !shares_values_ && !job_.samples) {
      return {tiles_[0], Side::values, head};
    }
    return {has_next_ ? tiles_[count_] : nullptr, Side::keys, head};
  }

  KVATTN_KERNEL KVATTN_NOINLINE void aim_at_two(Index t, Side side, Index i) {
    ahead_.aim_at_both(turn_of(t, side, i + 1), turn_of(t, side, i + 2));
  }

  /// After the last tile: finds the one that this thread will most likely go to, if there is one.
  KVATTN_NOINLINE bool locate_following() {
    const Split split = rest_.empty() ? problem_.schedule.after(split_) : split_;
    const CheckedRequest& request = *split.job->request;
    const bool has_same_entries =
        split.job == split_.job && (split.head == split_.head || !request.selection.per_head);
    if (request.has_selection() && !has_same_entries) return false;  // they are not sorted yet
    TileCursor cursor(split, rest_.empty() ? split.keys().front() : rest_.front(), scratch_.sorted);
    if (!take(cursor)) return false;
    tiles_[count_]->places.keys.run = tiles_[count_]->places.values.run = nullptr;  // they end here
    return true;
  }

  const Problem& problem_;
  const Scratch& scratch_;
  const Split& split_;
  const Job& job_ = *split_.job;
  const VisibleKeys& rest_;
  Softmax state_;
  Index scores_stride_ = scores_stride(split_.rows());
  ScoreRules rules_{problem_.options, split_};
  TileCursor cursor_;

  // The present pass:
  PassTile* tiles_[most_pass_tiles + 1];  // and the one after them
  Index slot_ = 0;                        // of that one
  Index tokens_[most_pass_tiles];
  Index count_ = 0;
  Range rows_;             // those of each head that see any of it
  bool has_more_ = false;  // whether the cursor had a tile after it

  bool prefetches_ = !problem_.prefetch.empty();
  bool shares_values_ = problem_.recipes.store(Side::values).is_shared_with_keys();
  bool has_values_ = !problem_.recipes.store(Side::values).is_absent();
  bool has_next_ = false;  // whether any tile is located after the pass
  bool two_streams_ = problem_.prefetch.prefers_two_streams() && split_.heads > 1;
  Lookahead ahead_{problem_.prefetch, scratch_.lines};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
