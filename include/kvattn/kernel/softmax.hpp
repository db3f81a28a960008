// Online softmax in base 2: the state that a run of tiles builds up, and how two states merge.
#pragma once

#include <kvattn/kernel/scores.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// How far a score may lie above the running maximum. Floats lose nothing by weights of up to 2^8,
/// and the outputs then seldom need rescaling.
inline constexpr float maximum_slack = 8;

/// Attention over some tokens, not yet divided by the sum of the weights. A weight is
/// 2^(score - maximum). Each row is its outputs, one vector of padding, one vector whose lanes add
/// up to that sum, and the maximum.
class Softmax {
 public:
  static constexpr Index row_floats(Index dim) { return round_up(padded(dim) + lanes + 1, 16); }

  Softmax(float* memory, Index rows, Index dim)
      : memory_(memory), rows_(rows), row_floats_(row_floats(dim)), sums_at_(padded(dim)) {}

  /// Some of its rows.
  Softmax slice(Index first, Index rows) const {
    Softmax some = *this;
    some.memory_ = output(first);
    some.rows_ = rows;
    return some;
  }

  /// For mixing values into the outputs.
  Panel panel(float* weights) const { return {memory_, row_floats_, weights, nullptr}; }
  Index rows() const { return rows_; }
  float* output(Index row) const { return memory_ + row * row_floats_; }
  float& maximum(Index row) const { return sums(row)[lanes]; }
  float sum(Index row) const {
    return simd::reduce(simd::load_floats(sums(row)), simd::add_floats);
  }

  void clear() const {
    for (Index row = 0; row < rows_; ++row) {
      float* const last = sums(row);
      for (float* at = output(row); at <= last; at += lanes) simd::store(at, simd::zero());
      maximum(row) = initial_maximum;
    }
  }

  /// Turns a tile's scores into weights, in place, and adds them to the sums. The weights after
  /// the last token are zero, to the end of its block.
  KVATTN_KERNEL [[gnu::noinline]] void weigh(float* scores, Index tokens) const {
    const Index end = round_up(tokens, stride);
    for (Index row = 0; row < rows_; ++row, scores += tile_tokens) {
      if (tokens < end) hide_scores_from(scores, tokens, end);
      weigh_row(row, scores, end);
    }
  }

  /// Takes in the tokens of `other`.
  [[gnu::noinline]] void merge(const Softmax& other) const {
    for (Index row = 0; row < rows_; ++row) {
      if (other.maximum(row) > maximum(row)) raise_maximum(row, other.maximum(row));
      const Floats factor = simd::exp2(other.maximum(row) - maximum(row));
      for (Index i = 0; i <= sums_at_; i += lanes) {
        add_to(output(row) + i, simd::load_floats(other.output(row) + i) * factor);
      }
    }
  }

 private:
  static constexpr Index stride = 4 * lanes;  // the scores that are worked on together

  static constexpr Index padded(Index dim) { return round_up(dim, lanes) + lanes; }
  float* sums(Index row) const { return output(row) + sums_at_; }

  KVATTN_INLINE void raise_maximum(Index row, float candidate) const {
    if (maximum(row) != initial_maximum) rescale(row, maximum(row) - candidate);
    maximum(row) = candidate;
  }

  [[gnu::noinline]] void rescale(Index row, float exponent) const {
    const Floats factor = simd::exp2(exponent);
    float* const values = output(row);
    for (Index i = 0; i <= sums_at_; i += lanes) {
      simd::store(values + i, simd::load_floats(values + i) * factor);
    }
  }

  KVATTN_INLINE static void hide_scores_from(float* scores, Index tokens, Index end) {
    Index t = round_down(tokens, lanes);
    const Floats hidden = simd::splat(hidden_score);
    simd::store(scores + t, simd::keep_first(simd::load_floats(scores + t), tokens - t, hidden));
    while ((t += lanes) < end) simd::store(scores + t, hidden);
  }

  KVATTN_INLINE void weigh_row(Index row, float* scores, Index end) const {
    Floats top = simd::splat(hidden_score);
    for (Index t = 0; t < end; t += stride) {
      const auto at = [&](int v)
                          KVATTN_LAMBDA { return simd::load_floats(scores + t + v * lanes); };
      top = simd::max(top, simd::max(simd::max(at(0), at(1)), simd::max(at(2), at(3))));
    }
    const float highest = simd::reduce(top, simd::max_floats);
    if (highest > maximum(row) + maximum_slack) raise_maximum(row, highest);

    float* const sum = sums(row);
    const Floats shift = simd::splat(maximum(row));
    Floats total = simd::zero();
    for (Index t = 0; t < end; t += stride) {
      Floats x[4];
      for_cells<1, 4>([&](int, int v) KVATTN_LAMBDA {
        x[v] = simd::load_floats(scores + t + v * lanes) - shift;
      });
      simd::exp2(x);
      for_cells<1, 4>([&](int, int v) KVATTN_LAMBDA { simd::store(scores + t + v * lanes, x[v]); });
      total = total + ((x[0] + x[1]) + (x[2] + x[3]));
    }
    add_to(sum, total);
  }

  float* memory_;
  Index rows_;
  Index row_floats_;
  Index sums_at_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
