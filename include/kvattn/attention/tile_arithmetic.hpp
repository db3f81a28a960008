// The arithmetic for one step of a walk: score, apply the rules, update the softmax, accumulate.
#pragma once

#include <kvattn/attention/tile_walk.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class TileArithmetic {
 public:
  /// It adds to the `state` of the split's rows.
  TileArithmetic(const Problem& problem, const Scratch& scratch, const Split& split,
                 const Softmax& state)
      : problem_(problem),
        scratch_(scratch),
        head_(split.head),
        rows_(split.job->rows),
        is_wide_(split.job->is_wide),
        gathers_(is_gathered(split.job->request->selection)) {
    for (Index i = 0; i < split.heads; ++i) {
      keys_.panels[i] = scratch.panel(i, rows_);
      values_.panels[i] = {state.output(i * rows_), state.stride, nullptr, nullptr};
    }
  }

  KVATTN_INLINE void attend(TileStep& step) {
    if (gathers_) return attend_gathered(step);
    if (is_wide_) return attend_wide(step);
    const LocatedTile& tile = step.tile;
    const Panel& outputs = values_.panels[step.head];
    const Softmax state{outputs.rows, step.heads * rows_, outputs.stride};
    float* const scores = scratch_.queries.scores;
    multiply(keys_, /*side=*/0, step);
    const bool hides =
        tile.has_rules && step.rules.apply(scores, step.head, tile, tile.bias, {0, rows_});
    if (hides && attend_clean_copy(step, state, scores)) return;
    kernels().update_softmax(state, scores, tile.tokens.size());
    multiply(values_, /*side=*/1, step);
  }

 private:
  /// What stays the same from tile to tile, on one side.
  struct Operands {
    const SideReaders& readers;
    const BoundKernels& usual = readers.body.usual();
    PanelKernel kernel;         // for the first panel of the body's tiles
    Panel panels[widest_band];  // all rows of each head

    Operands(const SideReaders& all, Index rows) : readers(all), kernel(usual.first_of(rows)) {}
  };

  /// Scores the step's keys, or accumulates its values. In decoding, each head takes one call.
  KVATTN_INLINE void multiply(Operands& operands, Index side, TileStep& step) const {
    const bool exact = step.tile.is_exact[side];
    const TileReader& reader = operands.readers.body;
    const Index tokens = step.tile.tokens.size();
    const bool is_in_place = !exact && reader.is_in_place(tokens);
    float* scores = scratch_.queries.scores;
    Index i = step.head;
    do {
      const Tile tile{tokens, step.tile.blocks[i] + side * tile_blocks, &step.ahead};
      Panel& panel = operands.panels[i];
      panel.scores = std::exchange(scores, scores + rows_ * tile_tokens);
      if (is_in_place && operands.kernel.rows == rows_) [[likely]] {
        operands.kernel.multiply(operands.usual.geometry, tile, panel);
      } else if (is_in_place) {
        operands.usual.multiply(tile, panel, rows_);
      } else if (exact) {
        multiply_exact(operands.readers, tile, panel, rows_);
      } else {
        multiply_in_parts(reader, tile, panel, rows_);
      }
    } while (++i < step.head + step.heads);
  }

  /// Multiplies by a tile of exact tokens. They are never rotated, so it uses the rows' twins.
  KVATTN_NOINLINE void multiply_exact(const SideReaders& readers, const Tile& tile, Panel all,
                                      Index rows) const {
    all.rows += readers.body.twin();
    multiply_in_parts(readers.exact, tile, all, rows);
  }

  /// Multiplies by a tile that kernels cannot read in place; see `TileReader::read`.
  KVATTN_NOINLINE void multiply_in_parts(const TileReader& reader, const Tile& tile,
                                         const Panel& all, Index rows) const {
    for (Index first = 0; first < tile.tokens;) {
      Planes blocks[tile_blocks];
      const auto [kernels, part] = reader.read(tile, first, scratch_.copies, blocks);
      kernels.multiply(part, {all.rows, all.stride, all.scores + first, all.prepared}, rows);
      first += part.tokens;
    }
  }

  /// As `attend`, for a wide job, which has one head. On the diagonal of a prompt, it leaves
  /// out the rows that see nothing of the tile.
  KVATTN_NOINLINE void attend_wide(TileStep& step) const {
    const LocatedTile& tile = step.tile;
    const Range rows = tile.has_rules ? step.rules.rows_that_see(tile, tile.bias) : Range{0, rows_};
    if (rows.empty()) return;
    const Panel& outputs = values_.panels[0];
    const Softmax state{outputs.rows + rows.first * outputs.stride, rows.size(), outputs.stride};
    float* const scores = scratch_.queries.scores + rows.first * tile_tokens;
    step.ahead.into_l1 = false;  // the next tile is far off
    const auto multiply_side = [&](const SideReaders& readers, Index side, const Panel& panel) {
      const Tile own{tile.tokens.size(), tile.blocks[0] + side * tile_blocks, &step.ahead};
      if (tile.is_exact[side]) return multiply_exact(readers, own, panel, rows.size());
      multiply_body(readers.body, own, panel, rows.size());
    };
    multiply_side(problem_.keys, 0,
                  from_row(scratch_.queries, rows.first,
                           problem_.keys.body.prepared_bytes(/*is_wide=*/true)));
    const bool hides = tile.has_rules && step.rules.apply(scores, 0, tile, tile.bias, rows);
    if (hides && attend_clean_copy(step, state, scores)) return;
    kernels().update_softmax(state, scores, tile.tokens.size());
    multiply_side(problem_.values, 1, {state.memory, state.stride, scores, nullptr});
  }

  /// As `attend`, for a gathered tile of single tokens, which has one head. They are decoded to
  /// floats, and so are not rotated.
  KVATTN_NOINLINE void attend_gathered(TileStep& step) const {
    const LocatedTile& tile = step.tile;
    const Index tokens = tile.tokens.size();
    const Panel& outputs = values_.panels[0];
    const Softmax state{outputs.rows, rows_, outputs.stride};
    float* const scores = scratch_.queries.scores;
    const TileReader& values = problem_.values.body;
    Index stride = gather(step.cursor.runs(0), tile);
    multiply_gathered(problem_.keys.body, stride, step, keys_.panels[0]);
    const bool hides = tile.has_rules && step.rules.apply(scores, 0, tile, tile.bias, {0, rows_});
    if (!values.store().is_shared_with_keys()) stride = gather(step.cursor.runs(1), tile);
    for (Index t = 0; hides && values.store().guard != nullptr && t < tokens; ++t) {
      float* const row = scratch_.copies + t * stride;
      if (kernels().is_within(float_row(row), values.dim(), F32Traits::largest)) continue;
      std::memset(row, 0, to_size(values.dim()) * sizeof(float));
      spoil(scores, rows_, bits_of({t, t + 1}));
    }
    kernels().update_softmax(state, scores, tokens);
    multiply_gathered(values, stride, step, {state.memory, state.stride, scores, nullptr});
  }

  /// Decodes one side of such a tile into the scratch. Returns the floats for each token.
  Index gather(const Runs& runs, const TileKeys& tile) const {
    constexpr Index ahead = 4;  // tokens, for prefetching
    for (Index t = -ahead; t < tile.tokens.size(); ++t) {
      if (t + ahead < tile.tokens.size()) {
        const Index later = tile.positions[t + ahead];
        runs.at(later).prefetch(later, {head_, head_ + 1});
      }
      if (t >= 0) runs.read(tile.positions[t], head_, float_row(scratch_.copies + t * runs.dim()));
    }
    return runs.dim();
  }

  void multiply_gathered(const TileReader& reader, Index stride, TileStep& step, Panel all) const {
    Planes blocks[tile_blocks];
    locate_decoded(scratch_.copies, stride, blocks);
    const Tile tile{step.tile.tokens.size(), blocks, &step.ahead};
    all.rows += reader.twin();
    if (!is_wide_ || !reader.packs()) return reader.decoded(stride).multiply(tile, all, rows_);
    PackedTile packed = scratch_.packed;
    const WideKernels& wide = reader.pack_decoded(reader.decoded(stride), tile, packed);
    wide.multiply(packed, all, rows_, step.ahead);
  }

  /// A row that does see one of the `bad` tokens must not come out as a plausible number.
  static void spoil(float* scores, Index rows, std::uint64_t bad) {
    for (Index i = 0; i < rows * tile_tokens; ++i) {
      const bool is_bad = (bad >> (i % tile_tokens) & 1) != 0;
      if (is_bad && scores[i] != hidden_score) scores[i] = spoiled_score;
    }
  }

  /// Multiplies by any tile of a body, in any job: packed, in place or in parts.
  void multiply_body(const TileReader& reader, const Tile& tile, const Panel& all,
                     Index rows) const {
    if (is_wide_ && reader.packs()) {
      PackedTile packed = scratch_.packed;
      const WideKernels& wide = reader.pack(tile, scratch_.copies, packed);
      wide.multiply(packed, all, rows, *tile.ahead);
    } else if (reader.is_in_place(tile.tokens)) {
      reader.usual().multiply(tile, all, rows);
    } else {
      multiply_in_parts(reader, tile, all, rows);
    }
  }

  /// Updates the softmax and accumulates from a copy of the values, which view/guard.hpp makes.
  /// Does nothing, and returns false, unless the values are the caller's and some are not finite.
  KVATTN_NOINLINE bool attend_clean_copy(TileStep& step, const Softmax& state,
                                         float* scores) const {
    const StoreView& store = values_.readers.body.store();
    if (store.guard == nullptr) return false;
    Tile tile{step.tile.tokens.size(), step.tile.blocks[step.head] + tile_blocks, &step.ahead};
    StoreView copy;
    const std::uint64_t bad = store.guard(store, tile, scratch_.clean, copy);
    if (bad == 0) return false;
    spoil(scores, state.rows, bad);
    kernels().update_softmax(state, scores, tile.tokens);
    Planes blocks[tile_blocks];
    for (Index b = 0; b < tile_blocks; ++b) blocks[b] = copy.block_at(0, b, 0);
    tile.blocks = blocks;
    const TileReader reader(copy, Side::values, problem_.options.arithmetic);
    multiply_body(reader, tile, {state.memory, state.stride, scores, nullptr}, state.rows);
    return true;
  }

  const Problem& problem_;
  const Scratch& scratch_;
  Index head_;  // the band's first
  Index rows_;  // for each KV head
  bool is_wide_;
  bool gathers_;
  Operands keys_{problem_.keys, rows_};
  Operands values_{problem_.values, rows_};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
