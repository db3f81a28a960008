// The one way from a split's keys to its softmax: locate, load, score, weigh, accumulate.
//
// It takes the tiles in passes. A pass scores all of its tiles, weighs those scores at once, and
// then accumulates all of its values. Each stage goes over the tiles, and within a tile over the
// split's heads. The job's recipe says how long a pass is, and how tiles are loaded and multiplied.
#pragma once

#include <kvattn/attention/lookahead.hpp>
#include <kvattn/attention/score_rules.hpp>
#include <kvattn/attention/scratch.hpp>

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
    KVATTN_ASSERT(split.heads <= most_split_heads && job_.pass_tiles <= most_pass_tiles);
  }

  KVATTN_INLINE void run() {
    for (has_more_ = take(cursor_, 0); has_more_; first_ = slot_of(count_)) {
      locate();
      if (count_ == 0) continue;
      has_next_ = has_more_ || (prefetches_ && locate_following());
      multiply<Side::keys>();
      kernels().weigh(state_.part(visible_rows()), {scratch_.scores + rows_.first * tile_tokens,
                                                    scores_stride_, count_, tokens_});
      multiply<Side::values>();
    }
    ahead_.finish();
  }

 private:
  Index slot_of(Index t) const {
    return first_ + t - (first_ + t > job_.pass_tiles ? job_.pass_tiles + 1 : 0);
  }
  /// Tile `t` of the pass; or the one after it, if t is their count.
  PassTile& tile_at(Index t) const { return scratch_.tiles[slot_of(t)]; }

  bool take(TileCursor& cursor, Index t) const {
    return cursor.take(tile_at(t),
                       job_.request->has_selection() ? scratch_.selections + slot_of(t) : nullptr);
  }

  /// Takes the pass's tiles, of which the first is there already, and the one after them. Those
  /// that nobody sees count too, though they are left out: where a pass ends must not depend on
  /// which heads a split has.
  KVATTN_INLINE void locate() {
    count_ = 0;
    for (Index taken = 0; taken < job_.pass_tiles && has_more_; ++taken) {
      PassTile& tile = tile_at(count_);
      if (rules_.admit(tile, tile.bias, scratch_.biases + count_ * split_.rows())) {
        tile.has_rules = rules_.has_work_for(tile, tile.bias);
        // On the diagonal of a prompt, many rows see nothing of a tile.
        rows_ = tile.has_rules && job_.recipe().is_matrix ? rules_.rows_that_see(tile, tile.bias)
                                                          : Range{0, job_.rows};
        if (!rows_.empty()) tokens_[count_++] = tile.tokens.size();
      }
      has_more_ = take(cursor_, count_);
    }
  }

  /// Of all the split's rows. A split that leaves some out has one head.
  Range visible_rows() const {
    KVATTN_ASSERT(split_.heads == 1 || rows_.size() == job_.rows);
    return {rows_.first, (split_.heads - 1) * job_.rows + rows_.end};
  }

  /// Scores the pass's keys and applies the rules, or accumulates its values.
  template <Side S>
  KVATTN_INLINE void multiply() {
    const Panel all = S == Side::keys ? queries_of(problem_, scratch_, job_, 0)
                                      : Panel{job_.rows, state_.memory, state_.stride,
                                              scratch_.scores, scratch_.packed};
    for (Index t = 0; t < count_; ++t) {
      Panel panel = all.part(rows_);
      panel.data += tile_at(t).places[S].reader->row_start();
      panel.scores += t * scores_stride_;
      float* const scores = panel.scores;
      multiply_tile<S>(t, panel);
      for (Index i = 0; S == Side::keys && tile_at(t).has_rules && i < split_.heads; ++i) {
        apply_rules(tile_at(t), i, scores + i * job_.rows * tile_tokens);
      }
    }
  }

  /// The same for one tile, in each head. `panel` starts as the first head's rows.
  template <Side S>
  KVATTN_INLINE void multiply_tile(Index t, Panel& panel) {
    PassTile& tile = tile_at(t);
    const TilePlace& place = tile.places[S];
    const TileReader& reader = *place.reader;
    Planes blocks[tile_blocks];
    std::memcpy(blocks, place.blocks, sizeof blocks);
    if (!place.is_listed()) reader.find_tokens(place.blocks, *scratch_.offsets);
    const Tile own{tokens_[t], blocks, place.is_listed() ? place.offsets : scratch_.offsets,
                   &ahead_.queue()};
    const bool is_guarded = S == Side::values && tile.has_rules && guard() != nullptr;
    const PanelKernel::Multiply at_once = is_guarded ? nullptr : reader.in_one_call(panel.rows);
    // Shared values were read as keys, and leave the queue of those to go on.
    const bool prefetches = prefetches_ && (S == Side::keys || !shares_values_);
    const Index heads = split_.heads;  // copies, which the stores below cannot alias
    const Index to_codes = reader.store().addressing.codes.head;
    const Index to_scales = reader.store().addressing.scales.head;
    const Index to_data = job_.rows * panel.stride;
    const Index to_scores = job_.rows * tile_tokens;
    const Index to_packed = S == Side::keys ? job_.packed_bytes : 0;
    for (Index i = 0, head = 0;;) {
      if (prefetches && !two_streams_ && i + 1 < heads) {
        ahead_.aim({&tile, S, i + 1});
      } else if (prefetches) {
        look_ahead_from(t, S, i);
      }
      if (at_once != nullptr) [[likely]] {
        at_once(reader.geometry(), own, panel);
      } else {
        if (prefetches)
          ahead_.spread_over(reader.bytes_read(panel.rows) * (shares_values_ ? 2 : 1));
        load_and_multiply(tile, S, head, own, panel);
      }
      if (++i == heads) return;
      const Index further = head_of(i) - head;
      head += further;
      for (Planes& block : blocks) block = moved(block, further * to_codes, further * to_scales);
      panel.data += further * to_data;
      panel.scores += further * to_scores;
      panel.packed += further * to_packed;
    }
  }

  const Guard* guard() const { return problem_.recipes.store(Side::values).guard; }

  KVATTN_NOINLINE void load_and_multiply(const PassTile& tile, Side side, Index i, const Tile& own,
                                         const Panel& panel) {
    const TilePlace& place = tile.places[side];
    const TileReader& reader = *place.reader;
    const std::uint64_t bad = side == Side::values && tile.has_rules ? tile.bad_values[i] : 0;
    Planes blocks[tile_blocks];
    if (bad == 0 || reader.decodes()) {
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

  /// Also finds the values that view/guard.hpp must keep out of the result.
  KVATTN_NOINLINE void apply_rules(PassTile& tile, Index i, float* scores) {
    const bool hides = rules_.apply(scores, i, tile, tile.bias, rows_);
    std::uint64_t& bad = tile.bad_values[i] = 0;
    if (!hides || guard() == nullptr) return;
    const TilePlace& values = tile.places.values;
    const StoreView& store = values.reader->store();
    const Planes first =
        moved(values.blocks[0], i * store.addressing.codes.head, i * store.addressing.scales.head);
    TokenOffsets offsets;
    if (!values.is_listed()) values.reader->find_tokens(values.blocks, offsets);
    bad = guard()->find(store, {tile.tokens.size(), &first,
                                values.is_listed() ? values.offsets : &offsets, nullptr});
    // A row that does see one of those must not come out as a plausible number.
    for (Index at = 0; bad != 0 && at < rows_.size() * tile_tokens; ++at) {
      if ((bad >> (at % tile_tokens) & 1) != 0 && scores[at] != hidden_score)
        scores[at] = spoiled_score;
    }
  }

  /// The head that a tile's turn number `i` is for. For two streams, successive ones lie far apart.
  Index head_of(Index i) const {
    return two_streams_ ? i / 2 + i % 2 * ceil_div(split_.heads, 2) : i;
  }

  /// Turn number `i` of one side of tile `t`. Past the last come those of the pass's next tile, or
  /// of its first values, or of the first keys after it.
  KVATTN_INLINE Turn turn_of(Index t, Side side, Index i) const {
    if (i < split_.heads) return {&tile_at(t), side, head_of(i)};
    const Index head = head_of(i - split_.heads);
    if (t + 1 < count_) return {&tile_at(t + 1), side, head};
    if (side == Side::keys && !shares_values_) return {&tile_at(0), Side::values, head};
    return {has_next_ ? &tile_at(count_) : nullptr, Side::keys, head};
  }

  KVATTN_KERNEL KVATTN_NOINLINE void look_ahead_from(Index t, Side side, Index i) {
    const Turn next = turn_of(t, side, i + 1);
    two_streams_ ? ahead_.aim_at_both(next, turn_of(t, side, i + 2)) : ahead_.aim(next);
  }

  /// After the last tile: finds the one that this thread will most likely go to, if there is one.
  KVATTN_NOINLINE bool locate_following() const {
    const Split split = rest_.empty() ? problem_.schedule.after(split_) : split_;
    const CheckedRequest& request = *split.job->request;
    const bool has_same_entries =
        split.job == split_.job && (split.head == split_.head || !request.selection.per_head);
    if (request.has_selection() && !has_same_entries) return false;  // they are not sorted yet
    TileCursor cursor(split, rest_.empty() ? split.keys().front() : rest_.front(), scratch_.sorted);
    return take(cursor, count_);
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
  Index first_ = 0;  // where its tiles start in those of the scratch, which are a ring
  Index tokens_[most_pass_tiles];
  Index count_ = 0;
  Range rows_;             // those of each head that see any of it
  bool has_more_ = false;  // whether the cursor had a tile after it

  bool prefetches_ = !problem_.prefetch.empty();
  bool shares_values_ = problem_.recipes.store(Side::values).is_shared_with_keys();
  bool has_next_ = false;  // whether any tile is located after the pass
  bool two_streams_ = problem_.prefetch.prefers_two_streams() && split_.heads > 1;
  Lookahead ahead_{problem_.prefetch, scratch_.lines};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
