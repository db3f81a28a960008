// Online softmax in base 2: how a tile's scores join a state, and how two states merge.
//
//   weights[r][t] = 2^(scores[r][t] - maximum[r])        sum[r] += sum over t of weights[r][t]
//
// Scores and weights are [row][64], in the same memory. When a row's maximum rises from m to n, its
// outputs and its sum are multiplied by 2^(m - n). tile.hpp has the memory of the state.
#pragma once

#include <kvattn/kernel/softmax/scores.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// How far a score may lie above the running maximum. Floats lose nothing by weights of up to
/// 2^8, and the outputs then seldom need rescaling.
inline constexpr float maximum_slack = 8;

KVATTN_NOINLINE inline void rescale(const Softmax& state, Index row, float exponent) {
  const Floats factor = simd::exp2(exponent);
  for (float* at = state.output(row); at <= state.sums(row); at += lanes) {
    simd::store_floats(at, simd::load_floats(at) * factor);
  }
}

KVATTN_INLINE void raise_maximum(const Softmax& state, Index row, float higher) {
  if (state.maximum(row) != initial_maximum) rescale(state, row, state.maximum(row) - higher);
  state.maximum(row) = higher;
}

KVATTN_STEP void update_rows(const Softmax& state, float* scores, Index end) {
  for (Index row = 0; row < state.rows; ++row) {
    const float* const own = scores + row * tile_tokens;
    Floats top = simd::load_floats(own);
    KVATTN_UNROLL
    for (Index t = lanes; t < tile_tokens; t += lanes) {
      if (t < end) top = simd::max(top, simd::load_floats(own + t));
    }
    if (simd::any_less(simd::splat(state.maximum(row) + maximum_slack), top)) {
      raise_maximum(state, row, simd::reduce(top, simd::max_floats));
    }
  }
  for (Index row = 0; row < state.rows; ++row, scores += tile_tokens) {
    const Floats shift = simd::splat(state.maximum(row));
    Floats sum = simd::zero();
    const auto to_weights = [&]<int N>(Constant<N>, Index t) KVATTN_LAMBDA {
      Floats x[N];
      unroll<N>([&](int v)
                    KVATTN_LAMBDA { x[v] = simd::load_floats(scores + t + v * lanes) - shift; });
      simd::exp2(x);
      unroll<N>([&](int v) KVATTN_LAMBDA {
        simd::store_floats(scores + t + v * lanes, x[v]);
        sum = sum + x[v];
      });
    };
    for_whole_vectors<4, block_tokens / lanes>(0, end, to_weights);
    add_to(state.sums(row), sum);
  }
}

/// Turns a tile's scores into weights, in place, and adds them to the sums. The weights after
/// the last token are zero, to the end of its block.
KVATTN_KERNEL KVATTN_NOINLINE inline void update_softmax(const Softmax& rows, float* scores,
                                                         Index tokens) {
  const Softmax state{rows.memory, rows.rows, rows.stride};  // a copy, which stores cannot alias
  if (tokens == tile_tokens) return update_rows(state, scores, tile_tokens);
  const Index end = round_up(tokens, block_tokens);
  for (Index r = 0; r < state.rows; ++r) hide_scores(scores + r * tile_tokens, {tokens, end});
  update_rows(state, scores, end);
}

/// Takes in the tokens of another state.
KVATTN_NOINLINE inline void merge_softmax(const Softmax& state, const Softmax& other) {
  for (Index row = 0; row < state.rows; ++row) {
    if (other.maximum(row) > state.maximum(row)) raise_maximum(state, row, other.maximum(row));
    const Floats factor = simd::exp2(other.maximum(row) - state.maximum(row));
    const float* term = other.output(row);
    for (float* at = state.output(row); at <= state.sums(row); at += lanes, term += lanes) {
      add_to(at, simd::load_floats(term) * factor);
    }
  }
}

/// The sum of each row's weights. It writes up to a vector past them.
KVATTN_KERNEL inline void total_weights(const Softmax& state, float* to) {
  for (Index first = 0; first < state.rows; first += 4) {
    Floats sums[4];
    unroll<4>([&](int r) KVATTN_LAMBDA {
      sums[r] = simd::load_floats(state.sums(lesser(first + r, state.rows - 1)));
    });
    simd::store_floats(to + first, reduce_rows(sums, simd::add_floats));
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
