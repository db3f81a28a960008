// All that options and requests do to a tile's scores: the softcap, ALiBi, the bias and the masks.
//
// A call that uses none of them comes here only for a tile that some of its rows see only partly.
#pragma once

#include <kvattn/attention/tile_bias.hpp>
#include <kvattn/attention/weights.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class ScoreRules {
 public:
  ScoreRules(const Options& options, const Split& split) : options_(options), split_(split) {}

  /// For keys that will be scored again: their scores do not go to the request's weights.
  void record_nothing() { has_weights_ = false; }

  /// Loads a tile's bias, into those `rows`. Returns whether it leaves any row any key.
  KVATTN_INLINE bool admit(const TileKeys& tile, TileBias& bias, BiasRow* rows) const {
    bias.rows = rows;
    bias.is_zero = true;
    if (!request_.has_bias() || bias.load(split_, tile)) return true;
    if (has_weights_) hide_weights(tile);
    return false;
  }

  /// Whether `apply` has work for a tile.
  bool has_work_for(const TileKeys& tile, const TileBias& bias) const {
    return is_for_all_ || !shows_all(tile, bias);
  }

  /// Whether every row sees all of a tile's tokens, without a bias.
  bool shows_all(const TileKeys& tile, const TileBias& bias) const {
    return bias.is_zero && !is_partly_hidden(tile);
  }

  /// Applies the softcap, ALiBi, the bias and the masks to a tile's scores, for some `rows` of the
  /// split's head `i`. Returns whether any score may now be hidden.
  KVATTN_NOINLINE bool apply(float* scores, Index i, const TileKeys& tile, const TileBias& bias,
                             Range rows) const {
    const Index tokens = tile.tokens.size();
    const bool partly = is_partly_hidden(tile);
    const float cap = options_.softcap * log2_e;
    bool hides = partly;
    for_rows(split_.of_head(i), [&](SplitRow row) KVATTN_LAMBDA {
      if (row.number < rows.first || row.number >= rows.end) return;
      if (cap > 0) kernels().cap_scores(scores, tokens, cap);
      if (!options_.alibi_slopes.empty()) add_slope(scores, tile, row);
      if (!bias.is_zero && bias.rows[row.number].values != nullptr) {
        kernels().bias_scores(scores, tokens, bias.rows[row.number].values);
        hides = hides || bias.rows[row.number].hides;
      }
      if (partly) hide_invisible(scores, tile, row.query);
      if (has_weights_) RowWeights(request_.weights, row).record(tile, scores);
      scores += tile_tokens;
    });
    return hides;
  }

  /// For a split of one head: a range that holds all rows which see some of a tile's keys. It is
  /// cut between the panels of the keys' kernel.
  Range rows_that_see(const TileKeys& tile, const TileBias& bias) const {
    const Job& job = *split_.job;
    if (tile.is_selected()) return {0, job.rows};
    if (has_weights_) hide_weights(tile);  // for the rows that are left out
    const Range keys{tile.first_key, tile.tokens.end};
    const Range queries = visibility().queries_that_see(keys).within({job.query, request_.queries});
    if (queries.empty()) return {};
    Range rows{(queries.first - job.query) * job.gqa_ratio - job.head,
               (queries.end - job.query) * job.gqa_ratio - job.head};
    if (!bias.is_zero) rows = rows.within(bias.shown_rows);
    rows = rows.within({0, job.rows});
    if (rows.empty()) return {};
    const Index panel = job.recipe().readers.keys.body->kernel().shape.panel_rows;
    return Range{rows.first / panel * panel, round_up(rows.end, panel)}.within({0, job.rows});
  }

  /// A bit for each token of the tile that a query sees, but for its bias.
  std::uint64_t seen_by(Index query, const TileKeys& tile) const {
    std::uint64_t seen = tile.keys();
    if (visibility().is_tree()) {
      for (std::uint64_t rest = seen; rest != 0; rest &= rest - 1) {
        const Index t = std::countr_zero(rest);
        if (!visibility().node_sees(query, tile.position(t))) seen &= ~bits_of({t, t + 1});
      }
    } else if (!tile.is_selected()) {
      const VisibleKeys visible = visibility().to_any({query, query + 1});
      const auto bits = [&](Range keys) {
        keys = keys.within(tile.tokens);
        return bits_of({keys.first - tile.tokens.first, keys.end - tile.tokens.first});
      };
      seen &= bits(visible.kept) | bits(visible.recent);
    }
    return seen;
  }

 private:
  bool is_partly_hidden(const TileKeys& tile) const {
    if (tile.is_selected()) return tile.selected != bits_of(tile.tokens) || visibility().is_tree();
    return tile.first_key > tile.tokens.first || !split_.job->common.covers(tile.tokens);
  }

  const Visibility& visibility() const { return request_.visibility; }

  void add_slope(float* scores, const TileKeys& tile, const SplitRow& row) const {
    const float slope = options_.alibi_slopes[to_size(row.head)] * log2_e;
    const Index own = visibility().query_place(row.query);
    const bool has_nodes = visibility().is_tree() && tile.tokens.end > visibility().position;
    if (!tile.is_selected() && !has_nodes) {
      return kernels().slope_scores(scores, tile.tokens.size(), slope, tile.tokens.first - own);
    }
    for (std::uint64_t rest = tile.keys(); rest != 0; rest &= rest - 1) {
      const Index t = std::countr_zero(rest);
      const Index distance = visibility().key_place(tile.position(t)) - own;
      scores[t] -= slope * static_cast<float>(greater(distance, -distance));
    }
  }

  void hide_invisible(float* scores, const TileKeys& tile, Index query) const {
    std::uint64_t hidden = bits_of({0, tile.tokens.size()}) & ~seen_by(query, tile);
    while (hidden != 0) {
      const Index first = std::countr_zero(hidden);
      const Range range{first, first + std::countr_one(hidden >> first)};
      kernels().hide_scores(scores, range);
      hidden &= ~bits_of(range);
    }
  }

  KVATTN_NOINLINE void hide_weights(const TileKeys& tile) const {
    for_rows(split_, [&](SplitRow row) { RowWeights(request_.weights, row).hide(tile); });
  }

  const Options& options_;
  const Split& split_;
  const CheckedRequest& request_ = *split_.job->request;
  bool has_weights_ = request_.has_weights();
  /// Whether some rule applies to every tile.
  bool is_for_all_ = options_.softcap > 0 || !options_.alibi_slopes.empty() || has_weights_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
