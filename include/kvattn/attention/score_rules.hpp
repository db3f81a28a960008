// All that options and requests add to plain attention: for each tile, and at the end of a row.
//
// A call that uses none of it comes here only for a tile that some of its rows see only partly.
#pragma once

#include <kvattn/attention/problem.hpp>
#include <kvattn/attention/tile_bias.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

class ScoreRules {
 public:
  ScoreRules(const Problem& problem, const Split& split) : problem_(problem), split_(split) {}

  /// Whether `apply` has work for a `tile`, whose keys before `first` are hidden.
  bool has_work_for(Range tile, Index first, const TileBias& bias) const {
    return is_for_all_ || !bias.is_zero || is_partly_hidden(tile, first);
  }
  bool needs_finish() const {
    return !options_.sinks.empty() || !options_.lse.empty() || has_weights();
  }

  /// To the scores of such a tile, for some `rows` of the band's head `i`. Returns whether any may
  /// now be hidden.
  [[gnu::noinline]] bool apply(float* scores, Index i, Range tile, Index first,
                               const TileBias& bias, Range rows) const {
    const bool partly = is_partly_hidden(tile, first);
    const float cap = options_.softcap * log2_e;
    const Index distance = tile.first - request_.visibility.position;
    bool hides = partly;
    for_rows(split_.of_head(i), [&](SplitRow row) {
      if (row.number < rows.first || row.number >= rows.end) return;
      if (cap > 0) kernels().cap_scores(scores, tile.size(), cap);
      if (!options_.alibi_slopes.empty()) {
        const float slope = options_.alibi_slopes[to_size(row.head)] * log2_e;
        kernels().slope_scores(scores, tile.size(), slope, distance - row.query);
      }
      if (!bias.is_zero && bias.of(i, row.number).values != nullptr) {
        kernels().bias_scores(scores, tile.size(), bias.of(i, row.number).values);
        hides = hides || bias.of(i, row.number).hides;
      }
      if (partly) hide_invisible(scores, tile, first, row);
      if (float* const weights = weights_of(row)) {
        std::memcpy(weights + (first - request_.weights.first_key), scores + (first - tile.first),
                    to_size(tile.end - first) * sizeof(float));
      }
      scores += tile_tokens;
    });
    return hides;
  }

  /// For a split of one head: a range that holds all rows which see some of a tile's `keys`. It is
  /// cut at multiples of four, as the panels of integer kernels are.
  Range rows_that_see(Range keys, const TileBias& bias) const {
    const Job& job = *split_.job;
    if (has_weights()) return {0, job.rows};
    const Range queries =
        request_.visibility.queries_that_see(keys).within({job.query, request_.queries});
    if (queries.empty()) return {};
    Range rows{(queries.first - job.query) * job.gqa_ratio - job.head,
               (queries.end - job.query) * job.gqa_ratio - job.head};
    if (!bias.is_zero) rows = rows.within(bias.shown_rows);
    if (rows.empty()) return {};
    return Range{round_down(rows.first, 4), round_up(rows.end, 4)}.within({0, job.rows});
  }

  /// In place of `apply`, for keys that the bias hides from all of the split's rows.
  void skip(Range keys) const {
    if (!has_weights()) return;
    for_rows(split_, [&](SplitRow row) { fill_weights(weights_of(row), keys, hidden_score); });
  }

  /// Takes in the row's sink, and writes its lse and its weights. Returns the factor for its
  /// outputs.
  [[gnu::noinline]] float finish(const SplitRow& row, float maximum, float sum) const {
    float top = maximum;
    float factor = 1;
    const auto& sinks = options_.sinks;
    const float sink = sinks.empty() ? hidden_score : sinks[to_size(row.head)] * log2_e;
    if (sink > initial_maximum) {
      top = sink > maximum ? sink : maximum;
      factor = __builtin_exp2f(maximum - top);
      sum = sum * factor + __builtin_exp2f(sink - top);
    }
    factor = sum == 0 ? 0 : factor / sum;
    if (!options_.lse.empty()) {
      options_.lse[to_size((request_.first_row + row.query) * problem_.queries.heads + row.head)] =
          sum == 0 ? minus_infinity : (top + __builtin_log2f(sum)) / log2_e;
    }
    if (float* const weights = weights_of(row)) finish_weights(weights, maximum, factor);
    return factor;
  }

 private:
  bool has_weights() const { return !request_.weights.heads.empty(); }
  bool is_partly_hidden(Range tile, Index first) const {
    return first > tile.first || !split_.job->common.covers(tile);
  }

  void hide_invisible(float* scores, Range tile, Index first, const SplitRow& row) const {
    const VisibleKeys visible = request_.visibility.to_any({row.query, row.query + 1});
    if (first == tile.first && visible.covers(tile)) return;
    Index at = tile.first;
    for (const Range range : {visible.kept, visible.recent, Range{tile.end, tile.end + 1}}) {
      const Range shown = range.within({first, tile.end + 1});
      if (shown.empty()) continue;
      kernels().hide_scores(scores, {at - tile.first, shown.first - tile.first});
      at = lesser(shown.end, tile.end);
    }
  }

  /// Where the caller wants the row's weights, or null. That memory holds scores until the row is
  /// finished.
  [[gnu::noinline]] float* weights_of(const SplitRow& row) const {
    const Weights& weights = request_.weights;
    const Index chosen = std::ssize(weights.heads);
    for (Index i = 0; i < chosen; ++i) {
      if (weights.heads[to_size(i)] != row.head) continue;
      return weights.data.data() + (row.query * chosen + i) * weights.keys;
    }
    return nullptr;
  }

  void fill_weights(float* weights, Range keys, float value) const {
    for (Index key = keys.first; weights != nullptr && key < keys.end; ++key) {
      weights[key - request_.weights.first_key] = value;
    }
  }

  void finish_weights(float* weights, float maximum, float factor) const {
    const Index first = request_.weights.first_key;
    Index at = first;
    for (const Range range : {split_.job->visible.kept, split_.job->visible.recent}) {
      if (range.empty()) continue;
      fill_weights(weights, {std::exchange(at, range.end), range.first}, 0);
      kernels().exponentiate(weights + (range.first - first), range.size(), maximum, factor);
    }
    fill_weights(weights, {at, first + request_.weights.keys}, 0);
  }

  const Problem& problem_;
  const Split& split_;
  const Options& options_ = problem_.options;
  const CheckedRequest& request_ = *split_.job->request;
  /// Whether some rule applies to every tile.
  bool is_for_all_ = options_.softcap > 0 || !options_.alibi_slopes.empty() || has_weights();
};

}  // namespace kvattn::detail::inline KVATTN_ABI
