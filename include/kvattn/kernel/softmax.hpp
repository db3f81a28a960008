// Online softmax in base 2: how a tile's scores join a state, and how two states merge.
#pragma once

#include <kvattn/kernel/scores.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class SoftmaxKernels {
 public:
  /// Turns a tile's scores into weights, in place, and adds them to the sums. The weights after
  /// the last token are zero, to the end of its block.
  KVATTN_KERNEL [[gnu::noinline]] static void weigh(const SoftmaxRows& rows, float* scores,
                                                    Index tokens) {
    const Softmax state = rows;
    const Index end = round_up(tokens, together);
    for (Index row = 0; row < state.rows; ++row, scores += tile_tokens) {
      if (tokens < end) hide_scores(scores, {tokens, end});
      weigh_row(state, row, scores, end);
    }
  }

  /// Takes in the tokens of another state.
  [[gnu::noinline]] static void merge(const SoftmaxRows& into, const SoftmaxRows& from) {
    const Softmax state = into;
    const Softmax other = from;
    for (Index row = 0; row < state.rows; ++row) {
      if (other.maximum(row) > state.maximum(row)) raise_maximum(state, row, other.maximum(row));
      const Floats factor = simd::exp2(other.maximum(row) - state.maximum(row));
      const float* term = other.output(row);
      for (float* at = state.output(row); at <= state.sums(row); at += lanes, term += lanes) {
        add_to(at, simd::load_floats(term) * factor);
      }
    }
  }

  /// Of a row's weights, from its `sums`.
  static float total(const float* sums) {
    return simd::reduce(simd::load_floats(sums), simd::add_floats);
  }

 private:
  static constexpr Index together = 4 * lanes;  // the scores that are worked on at once

  /// How far a score may lie above the running maximum. Floats lose nothing by weights of up to
  /// 2^8, and the outputs then seldom need rescaling.
  static constexpr float maximum_slack = 8;

  KVATTN_INLINE static void raise_maximum(const Softmax& state, Index row, float candidate) {
    float& maximum = state.maximum(row);
    if (maximum != initial_maximum) {
      rescale(state.output(row), state.sums(row), maximum - candidate);
    }
    maximum = candidate;
  }

  [[gnu::noinline]] static void rescale(float* first, const float* last, float exponent) {
    const Floats factor = simd::exp2(exponent);
    for (; first <= last; first += lanes) simd::store(first, simd::load_floats(first) * factor);
  }

  KVATTN_STEP static void weigh_row(const Softmax& state, Index row, float* scores, Index end) {
    Floats top = simd::splat(hidden_score);
    for (Index t = 0; t < end; t += together) {
      const auto at = [&](int v)
                          KVATTN_LAMBDA { return simd::load_floats(scores + t + v * lanes); };
      top = simd::max(top, simd::max(simd::max(at(0), at(1)), simd::max(at(2), at(3))));
    }
    const float highest = simd::reduce(top, simd::max_floats);
    if (highest > state.maximum(row) + maximum_slack) raise_maximum(state, row, highest);

    const Floats shift = simd::splat(state.maximum(row));
    Floats sum = simd::zero();
    for (Index t = 0; t < end; t += together) {
      Floats x[4];
      for_cells<1, 4>([&](int, int v) KVATTN_LAMBDA {
        x[v] = simd::load_floats(scores + t + v * lanes) - shift;
      });
      simd::exp2(x);
      for_cells<1, 4>([&](int, int v) KVATTN_LAMBDA { simd::store(scores + t + v * lanes, x[v]); });
      sum = sum + ((x[0] + x[1]) + (x[2] + x[3]));
    }
    add_to(state.sums(row), sum);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
