// Cuts some keys of a split into tiles, and finds where each lies.
#pragma once

#include <kvattn/attention/problem.hpp>
#include <kvattn/attention/tile_bias.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A tile of keys and values, in each head of a band. Unless it is gathered, it lies within one run
/// on each side.
struct LocatedTile : TileKeys {
  TileBias bias;
  bool has_rules = false;                       // whether `ScoreRules` has work for it
  bool is_exact[2] = {};                        // by Side: whether it lies in an exact run
  Planes blocks[widest_band][2 * tile_blocks];  // for each head the keys', and then the values'

  explicit LocatedTile(BiasRow* rows) : bias{rows} {}
};

class TileCursor {
 public:
  /// With a selection, `keys` are ranks in the `sorted` entries.
  TileCursor(const Problem& problem, const Split& split, Range keys, const std::int32_t* sorted)
      : runs_{{problem.keys.body.store(),
               split.job->request->sequence,
               {},
               lesser(split.job->length_seen, split.job->request->most_keys_seen)},
              {problem.values.body.store(),
               split.job->request->sequence,
               {},
               split.job->length_seen}},
        job_(*split.job),
        sorted_(job_.request->has_selection() ? sorted : nullptr),
        keys_(keys) {}

  const Runs& runs(Index side) const { return runs_[side]; }

  /// Moves past the next tile, and sets its keys. Returns whether there was one.
  KVATTN_INLINE bool take(LocatedTile& tile) {
    if (keys_.empty()) return false;
    if (sorted_ != nullptr) return take_listed(tile);
    const Index first = keys_.first;
    if (first >= runs_end_) enter_runs(first, keys_.end);
    keys_.first = lesser(runs_end_, round_down(first, tile_tokens) + tile_tokens);
    tile.tokens = {round_down(first, alignment_), keys_.first};
    tile.first_key = first;
    tile.listed = 0;
    return true;
  }

  /// Finds that tile in so many KV `heads`, from `head` on.
  KVATTN_KERNEL KVATTN_NOINLINE void locate(LocatedTile& tile, Index head, Index heads) const {
    unroll<2>([&](int side) KVATTN_LAMBDA {
      const Run& run = *present_[side];
      const Index first = side * tile_blocks;
      tile.is_exact[side] = run.is_exact();
      if (tile.is_listed()) {
        locate_listed(run, tile, head, tile.blocks[0] + first);
      } else {
        run.locate(tile.tokens, head, tile.blocks[0] + first);
      }
      const Index codes = run.store->addressing.codes.head;
      const Index scales = run.store->addressing.scales.head;
      for (Index i = 1; i < heads; ++i) {
        unroll<tile_blocks>([&](int b) KVATTN_LAMBDA {
          tile.blocks[i][first + b] = moved(tile.blocks[i - 1][first + b], codes, scales);
        });
      }
    });
  }

 private:
  void enter_runs(Index position, Index end) {
    runs_end_ = end;
    alignment_ = block_tokens;
    for (int side = 0; side < 2; ++side) {
      present_[side] = &runs_[side].at(position);
      runs_end_ = lesser(runs_end_, present_[side]->reads.end);
      alignment_ = greater(alignment_, present_[side]->stripe);
    }
  }

  /// Fills a tile with the next pieces that have selected keys: single tokens if it is gathered,
  /// and otherwise whole blocks or a whole stripe.
  KVATTN_NOINLINE bool take_listed(LocatedTile& tile) {
    SelectedKeys selected = job_.selected_keys(sorted_, keys_);
    Range next = selected.front();
    if (next.empty()) return false;
    const bool gathers = is_gathered(job_.request->selection);
    enter_runs(next.first, largest_size);
    const Index size = gathers ? 1 : alignment_;
    const Index end = gathers ? largest_size : runs_end_;
    tile.first_key = 0;
    tile.listed = 0;
    for (Index t = 0; t < tile_tokens && !next.empty() && next.first < end; t += size) {
      const Index start = round_down(next.first, size);
      const Range piece{start, lesser(start + size, end)};
      for (Index i = 0; i < size; ++i) tile.positions[t + i] = start + i;
      for (; !next.within(piece).empty(); next = selected.front()) {
        next = next.within(piece);
        tile.tokens = {0, t + next.end - start};
        tile.listed |= bits_of({t + next.first - start, tile.tokens.end});
        selected.pop(next.size());
      }
    }
    keys_ = selected.ranks;
    return true;
  }

  /// As `Run::locate`.
  KVATTN_NOINLINE static void locate_listed(const Run& run, const TileKeys& tile, Index head,
                                            Planes* blocks) {
    const Index used = greater(tile.tokens.size(), run.stripe);
    for (Index t = 0; t < tile_tokens; t += block_tokens, ++blocks) {
      *blocks = t < used ? run.block(tile.positions[t], head).planes : blocks[-1];
    }
  }

  Runs runs_[2];                // by Side
  const Run* present_[2] = {};  // by Side: the run that has the current tile
  const Job& job_;
  const std::int32_t* sorted_;  // null without a selection
  Range keys_;                  // those not yet taken
  Index runs_end_ = 0;          // where one of the present runs ends, or the keys do
  Index alignment_ = 0;         // tiles in the present runs start at a multiple of this
};

}  // namespace kvattn::detail::inline KVATTN_ABI
