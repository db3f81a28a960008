// Says which tile comes next and where it lies, and has the one after it prefetched.
//
// There is one loop order: for each tile, for the heads of the band. It does no arithmetic.
#pragma once

#include <kvattn/attention/score_rules.hpp>
#include <kvattn/attention/scratch.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A tile of keys and values, in each head of a band. On each side, it lies within one run.
struct LocatedTile {
  TileBias bias;
  Range tokens = {};       // starts with a block and a stripe; crosses no multiple of 64
  Index first_key = 0;     // the tokens before it are hidden
  bool has_rules = false;  // whether `ScoreRules` has work for it
  bool is_exact[2] = {};   // by Side: whether its run is
  Planes blocks[widest_band][2 * tile_blocks];  // for each head the keys', and then the values'

  explicit LocatedTile(BiasRow* rows) : bias{rows} {}
};

/// Some heads of a tile, which are attended to together. If the tile has rules, it is one head.
struct TileStep {
  const LocatedTile& tile;
  const ScoreRules& rules;
  Index head;  // the first, within the band
  Index heads;
  PrefetchQueue ahead;
};

class TileWalk {
 public:
  /// Over some `keys` of a split. `rest` is what comes after them in that split.
  TileWalk(const Problem& problem, const Split& split, Range keys, const VisibleKeys& rest)
      : problem_(problem), split_(split), rest_(rest), cursor_(problem, split, keys) {}

  /// Calls `arithmetic.attend(step)` for each step in turn.
  template <class Visitor>
  KVATTN_INLINE void run(const Scratch& scratch, Visitor& arithmetic) {
    const PrefetchPlan& prefetch = problem_.prefetch;
    const bool prefetches = !prefetch.empty();
    const Index heads = split_.heads;
    LocatedTile tiles[] = {LocatedTile(scratch.biases[0]), LocatedTile(scratch.biases[1])};
    LocatedTile* tile = &tiles[0];
    LocatedTile* next = &tiles[1];
    for (bool goes_on = advance(*tile); goes_on; std::swap(tile, next)) {
      goes_on = advance(*next);
      const bool has_next = prefetches && (goes_on || locate_following(*next));
      // In a call that is too small to prefetch, each stage of the arithmetic would wait for the
      // one before it. If a step has all heads, their waits overlap.
      TileStep step{*tile, rules_, 0, prefetches || tile->has_rules ? 1 : heads, {}};
      do {
        if (step.head + step.heads < heads) {
          step.ahead = prefetch.of_tile(tile->blocks[step.head + 1]);
        } else if (has_next) {
          prefetch.touch_tile(next->blocks[0]);
          step.ahead = prefetch.of_tile(next->blocks[0]);
        }
        arithmetic.attend(step);
        while (step.ahead.next != step.ahead.end) prefetch_bursts(step.ahead);
      } while ((step.head += step.heads) < heads);
    }
  }

 private:
  /// The keys that are left, and the runs that they lie in.
  class Cursor {
   public:
    Cursor(const Problem& problem, const Split& split, Range keys)
        : runs_{{problem.keys.body.store(), split.job->request->sequence},
                {problem.values.body.store(), split.job->request->sequence}},
          keys_(keys) {}

    bool empty() const { return keys_.empty(); }

    /// Moves past the next tile, and sets its tokens.
    KVATTN_INLINE void take(LocatedTile& tile) {
      const Index first = keys_.first;
      if (first >= runs_end_) enter_runs();
      keys_.first = lesser(runs_end_, round_down(first, tile_tokens) + tile_tokens);
      tile.tokens = {round_down(first, alignment_), keys_.first};
      tile.first_key = first;
    }

    /// Finds that tile in so many KV `heads`, from `head` on.
    KVATTN_KERNEL [[gnu::noinline]] void locate(LocatedTile& tile, Index head, Index heads) const {
      unroll<2>([&](int side) KVATTN_LAMBDA {
        const Run& run = *present_[side];
        const Index first = side * tile_blocks;
        tile.is_exact[side] = run.is_exact();
        run.locate(tile.tokens, head, tile.blocks[0] + first);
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
    void enter_runs() {
      runs_end_ = keys_.end;
      alignment_ = block_tokens;
      for (int side = 0; side < 2; ++side) {
        present_[side] = &runs_[side].at(keys_.first);
        runs_end_ = lesser(runs_end_, present_[side]->reads.end);
        alignment_ = greater(alignment_, present_[side]->stripe);
      }
    }

    Runs runs_[2];  // by Side, as is the next
    const Run* present_[2] = {};
    Range keys_;
    Index runs_end_ = 0;   // where one of the present runs ends, or the keys do
    Index alignment_ = 0;  // of the tiles in them
  };

  /// To the next tile that the bias does not hide from every row. Returns whether there is one.
  KVATTN_INLINE bool advance(LocatedTile& tile) {
    while (!cursor_.empty()) {
      cursor_.take(tile);
      const Range keys{tile.first_key, tile.tokens.end};
      if (!has_bias_ || tile.bias.load(split_, tile.tokens.first, keys)) {
        tile.has_rules = rules_.has_work_for(tile.tokens, tile.first_key, tile.bias);
        cursor_.locate(tile, split_.head, split_.heads);
        return true;
      }
      rules_.skip(keys);
    }
    return false;
  }

  /// After the last tile: finds the one that this thread will most likely go to, if there is one.
  [[gnu::noinline]] bool locate_following(LocatedTile& tile) const {
    const Split split = rest_.empty() ? problem_.schedule.after(split_) : split_;
    Cursor cursor(problem_, split, rest_.empty() ? split.keys().front() : rest_.front());
    if (cursor.empty()) return false;
    cursor.take(tile);
    cursor.locate(tile, split.head, 1);
    return true;
  }

  const Problem& problem_;
  const Split& split_;
  const VisibleKeys& rest_;
  ScoreRules rules_{problem_, split_};
  bool has_bias_ = split_.job->request->has_bias();
  Cursor cursor_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
