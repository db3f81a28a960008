// Online softmax in base 2: the state that a run of tiles builds up, and how two states merge.
#pragma once

#include <kvattn/kernel/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

// Both are finite, because an infinite score means bad input, and must give NaN. A hidden score is
// so far below any maximum, even the initial one, that its weight is exactly zero.
inline constexpr float initial_maximum = -1e38F;
inline constexpr float hidden_score = -2e38F;

/// Attention over some tokens, not yet divided by the sum of the weights. A weight is
/// 2^(score - maximum). Each row is its outputs, one vector of padding, one vector whose lanes add
/// up to that sum, and the maximum.
class Softmax {
 public:
  static constexpr Index row_floats(Index dim) { return round_up(padded(dim) + lanes + 1, 16); }

  Softmax(float* memory, Index rows, Index dim)
      : outputs_{memory, rows, row_floats(dim)}, sums_at_(padded(dim)) {}

  const Matrix& outputs() const { return outputs_; }
  float* output(Index row) const { return outputs_.data + row * outputs_.stride; }
  float sum(Index row) const { return simd::reduce(simd::load_floats(sums(row)), simd::add_floats); }

  void clear() const {
    for (Index row = 0; row < outputs_.rows; ++row) {
      for (Index i = 0; i <= sums_at_; i += lanes) simd::store(output(row) + i, simd::zero());
      maximum(row) = initial_maximum;
    }
  }

  /// Turns a tile's scores into weights, in place, and adds them to the sums.
  void weigh(float* scores, Index tokens) const {
    const Index end = round_up(tokens, lanes);
    for (Index row = 0; row < outputs_.rows; ++row, scores += tile_tokens) {
      if (tokens == tile_tokens) {
        weigh_row(row, scores, tile_tokens);
      } else {
        float* const last = scores + end - lanes;
        const Index kept = tokens - (end - lanes);
        simd::store(last, simd::keep_first(simd::load_floats(last), kept, simd::splat(hidden_score)));
        weigh_row(row, scores, end);
      }
    }
  }

  /// Takes in the tokens of `other`.
  void merge(const Softmax& other) const {
    for (Index row = 0; row < outputs_.rows; ++row) {
      raise_maximum(row, other.maximum(row));
      const Floats factor = simd::exp2(simd::splat(other.maximum(row) - maximum(row)));
      for (Index i = 0; i <= sums_at_; i += lanes) {
        add_to(output(row) + i, simd::load_floats(other.output(row) + i) * factor);
      }
    }
  }

 private:
  static constexpr Index padded(Index dim) { return round_up(dim, lanes) + lanes; }
  float* sums(Index row) const { return output(row) + sums_at_; }
  float& maximum(Index row) const { return sums(row)[lanes]; }

  KVATTN_INLINE void raise_maximum(Index row, float candidate) const {
    if (!(candidate > maximum(row))) return;
    const Floats factor = simd::exp2(simd::splat(maximum(row) - candidate));
    float* const values = output(row);
    for (Index i = 0; i <= sums_at_; i += lanes) {
      simd::store(values + i, simd::load_floats(values + i) * factor);
    }
    maximum(row) = candidate;
  }

  KVATTN_INLINE void weigh_row(Index row, float* scores, Index end) const {
    Floats top = simd::load_floats(scores);
    for (Index t = lanes; t < end; t += lanes) top = simd::max(top, simd::load_floats(scores + t));
    raise_maximum(row, simd::reduce(top, simd::max_floats));

    const Floats shift = simd::splat(maximum(row));
    Floats total = simd::zero();
    for (Index t = 0; t < end; t += lanes) {
      const Floats weights = simd::exp2(simd::load_floats(scores + t) - shift);
      simd::store(scores + t, weights);
      total = total + weights;
    }
    add_to(sums(row), total);
  }

  Matrix outputs_;
  Index sums_at_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
