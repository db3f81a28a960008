// All that options and requests add to plain attention: for each tile, and at the end of a row.
//
// A call that uses none of it comes here only for a tile that some of its rows see in part.
#pragma once

#include <kvattn/attention/problem.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

class ScoreRules {
 public:
  ScoreRules(const Problem& problem, const Part& part)
      : options_(problem.options),
        part_(part),
        request_(*part.job->request),
        group_(problem.schedule.group()),
        query_heads_(problem.queries.heads) {}

  /// Whether `apply` has work for every tile, whatever the bias.
  bool touches_all() const {
    return options_.softcap > 0 || !options_.alibi_slopes.empty() || has_weights();
  }
  bool has_weights() const { return !request_.weights.heads.empty(); }
  bool needs_finish() const {
    return !options_.sinks.empty() || !options_.lse.empty() || has_weights();
  }

  /// For the scores of a `tile`, whose keys before `first` are another tile's or nobody's. Returns
  /// whether any may now be hidden.
  [[gnu::noinline]] bool apply(float* scores, Range tile, Index first) const {
    const bool partly = !part_.job->common.covers(tile);
    BiasRow bias;
    for (const PartRow row : rows()) {
      if (options_.softcap > 0) {
        kernels().cap_scores(scores, tile.size(), options_.softcap * log2_e);
      }
      if (!options_.alibi_slopes.empty()) {
        kernels().slope_scores(scores, tile.size(),
                               options_.alibi_slopes[to_size(row.head)] * log2_e,
                               tile.first - request_.sight.position - row.query);
      }
      if (request_.has_bias() && tile.end > request_.bias.first_key) {
        load_bias(row, {first, tile.end}, bias);
        if (!bias.is_zero) kernels().bias_scores(scores, tile.size(), bias.values);
      }
      if (partly) hide_unseen(scores, tile, first, row);
      if (float* const weights = weights_of(row)) {
        std::memcpy(weights + (first - request_.weights.first_key), scores + (first - tile.first),
                    to_size(tile.end - first) * sizeof(float));
      }
      scores += tile_tokens;
    }
    return partly || bias.hides;
  }

  /// Moves past the tiles whose keys the bias hides from every row. Returns false if the bias is
  /// zero in all of the next one, as most of a mask is.
  [[gnu::noinline]] bool find_bias(Cursor& at) const {
    for (; !at.keys.empty() && at.keys.first >= request_.bias.first_key;
         at.keys.first = at.tile().end) {
      const Range keys{at.keys.first, at.tile().end};
      // One head stands for the band, if all have the same bias.
      const Part distinct{part_.job, part_.head,
                          request_.bias.array.head_stride == 0 ? 1 : part_.heads, 0};
      BiasRow bias;
      bool shows = false;
      bool is_zero = true;
      for (const PartRow row : PartRows(distinct, group_)) {
        load_bias(row, keys, bias);
        shows = shows || bias.shows;
        is_zero = is_zero && bias.is_zero;
        if (shows && !is_zero) break;
      }
      if (shows) return !is_zero;
      for (const PartRow row : rows()) fill_weights(weights_of(row), keys, hidden_score);
    }
    return at.tile().end > request_.bias.first_key;
  }

  /// Takes in the row's sink, and writes its lse and its weights. Returns the factor for its
  /// outputs.
  [[gnu::noinline]] float finish(const PartRow& row, float maximum, float sum) const {
    float top = maximum;
    float factor = 1;
    if (!options_.sinks.empty()) {
      const float sink = options_.sinks[to_size(row.head)] * log2_e;
      if (sink > initial_maximum) {
        top = sink > maximum ? sink : maximum;
        factor = __builtin_exp2f(maximum - top);
        sum = sum * factor + __builtin_exp2f(sink - top);
      }
    }
    factor = sum == 0 ? 0 : factor / sum;
    if (!options_.lse.empty()) {
      options_.lse[to_size((request_.first_row + row.query) * query_heads_ + row.head)] =
          sum == 0 ? minus_infinity : (top + __builtin_log2f(sum)) / log2_e;
    }
    if (float* const weights = weights_of(row)) finish_weights(weights, maximum, factor);
    return factor;
  }

 private:
  /// One row's bias for one tile, as floats.
  struct BiasRow {
    const std::byte* source = nullptr;  // rows that share it load it once
    bool is_zero = false;
    bool shows = false;  // some key
    bool hides = false;  // some key, of this row or an earlier one
    float values[tile_tokens + most_lanes];
  };

  PartRows rows() const { return {part_, group_}; }

  /// For the tile that `keys` end, and within which the bias starts at the latest.
  [[gnu::noinline]] void load_bias(const PartRow& row, Range keys, BiasRow& to) const {
    const Bias& bias = request_.bias;
    const ConstRows& array = bias.array;
    const Index size = bias.boolean ? 1 : traits(array.precision).cell_bytes();
    const Index first = greater(keys.first, bias.first_key);
    const Index count = keys.end - first;
    std::byte* const source =
        static_cast<std::byte*>(const_cast<void*>(array.data)) +
        size * (row.query * array.token_stride + row.head * array.head_stride +
                (first - bias.first_key) * array.dim_stride);
    if (std::exchange(to.source, source) == source) return;

    std::memset(to.values, 0, sizeof to.values);
    float* const values = to.values + (first - round_down(keys.first, block_tokens));
    if (bias.boolean) {
      kernels().load_mask(source, array.dim_stride, count, values);
    } else {
      kernels().load_rows({&source, 1, array.precision, size * array.dim_stride}, count, 1, values,
                          0);
    }
    to.is_zero = kernels().is_within(float_row(to.values), tile_tokens, 0);
    const Index hidden = to.is_zero ? 0 : kernels().count_hidden(to.values);
    to.shows = hidden < count;
    to.hides = to.hides || hidden > 0;
  }

  void hide_unseen(float* scores, Range tile, Index first, const PartRow& row) const {
    const Seen seen = request_.sight.by_any({row.query, row.query + 1});
    Index at = tile.first;
    for (const Range run : {seen.kept, seen.recent, Range{tile.end, tile.end + 1}}) {
      const Range visible = run.within({first, tile.end + 1});
      if (visible.empty()) continue;
      kernels().hide_scores(scores, {at - tile.first, visible.first - tile.first});
      at = lesser(visible.end, tile.end);
    }
  }

  /// Null unless the row's head is chosen. It holds scores until the row is finished.
  [[gnu::noinline]] float* weights_of(const PartRow& row) const {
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
    for (const Range run : {part_.job->seen.kept, part_.job->seen.recent}) {
      if (run.empty()) continue;
      fill_weights(weights, {std::exchange(at, run.end), run.first}, 0);
      kernels().exponentiate(weights + (run.first - first), run.size(), maximum, factor);
    }
    fill_weights(weights, {at, first + request_.weights.keys}, 0);
  }

  const Options& options_;
  Part part_;
  const CheckedRequest& request_;
  Index group_;
  Index query_heads_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
