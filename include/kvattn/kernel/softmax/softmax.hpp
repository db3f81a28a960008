// Online softmax in base 2: how some tiles' scores join a state, and how two states merge.
//
//   weights[r][t] = 2^(scores[r][t] - maximum[r])        sum[r] += sum over t of weights[r][t]
//
// Scores and weights lie in the same memory. When a row's maximum rises from m to n, its
// outputs and its sum are multiplied by 2^(m - n). state.hpp has the memory of both.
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

/// Makes it the state over no tokens.
KVATTN_KERNEL inline void clear_softmax(const Softmax& given) {
  const Softmax state{given.memory, given.rows, given.stride};  // a copy, which stores cannot alias
  const Floats zero = simd::as_floats(simd::held(simd::splat(0)));  // or it becomes a slow memset
  for (float *at = state.memory, *const end = state.output(state.rows); at < end;
       at += most_lanes) {
    unroll<most_lanes / lanes>([&](int v)
                                   KVATTN_LAMBDA { simd::store_floats(at + v * lanes, zero); });
  }
  for (Index row = 0; row < state.rows; ++row) state.maximum(row) = initial_maximum;
}

/// Hides the scores after a tile's last token, which lies in block number `Blocks`, and raises each
/// row's maximum if it must.
template <int Blocks>
KVATTN_STEP void bound_scores(const Softmax& state, float* scores, Index tokens) {
  constexpr int vectors = Blocks * block_tokens / lanes;
  for (Index row = 0; row < state.rows; ++row, scores += tile_tokens) {
    Floats top = simd::splat(hidden_score);
    unroll<vectors>([&](int v) KVATTN_LAMBDA {
      Floats x = simd::load_floats(scores + v * lanes);
      if (v >= vectors - block_tokens / lanes && tokens < Blocks * block_tokens) {
        x = simd::keep_first(x, tokens - v * lanes, simd::splat(hidden_score));
        simd::store_floats(scores + v * lanes, x);
      }
      top = v == 0 ? x : simd::max(top, x);
    });
    if (simd::any_less(simd::splat(state.maximum(row) + maximum_slack), top)) {
      raise_maximum(state, row, simd::reduce(top, simd::max_floats));
    }
  }
}

template <int Blocks>
KVATTN_STEP void to_weights(const Softmax& state, float* scores) {
  for (Index row = 0; row < state.rows; ++row, scores += tile_tokens) {
    const Floats shift = simd::splat(state.maximum(row));
    Floats sum = simd::zero();
    const auto raise = [&]<int N>(Constant<N>, Index t) KVATTN_LAMBDA {
      Floats x[N];
      unroll<N>([&](int v)
                    KVATTN_LAMBDA { x[v] = simd::load_floats(scores + t + v * lanes) - shift; });
      simd::exp2(x);
      unroll<N>([&](int v) KVATTN_LAMBDA {
        simd::store_floats(scores + t + v * lanes, x[v]);
        sum = sum + x[v];
      });
    };
    constexpr int vectors = Blocks * block_tokens / lanes;
    unroll<vectors / 4>([&](int i) KVATTN_LAMBDA { raise(Constant<4>{}, 4 * i * lanes); });
    if constexpr (vectors % 4 > 0) raise(Constant<vectors % 4>{}, vectors / 4 * 4 * lanes);
    add_to(state.sums(row), sum);
  }
}

/// Turns scores into weights, in place, and adds them to the sums. The weights after a tile's last
/// token are zero, to the end of its block. Each stage takes all rows, so that their waits overlap.
KVATTN_KERNEL KVATTN_NOINLINE inline void weigh(const Softmax& given, const Scores& all) {
  const Softmax state{given.memory, given.rows, given.stride};  // a copy, which stores cannot alias
  const auto for_tiles = [&](auto visit) KVATTN_LAMBDA {
    for (Index i = 0; i < all.tiles; ++i) {
      const Index tokens = all.tokens[i];
      KVATTN_ASSERT(tokens > 0 && tokens <= tile_tokens);
      with_constant<tile_blocks>(ceil_div(tokens, block_tokens), [&](auto blocks) KVATTN_LAMBDA {
        visit(blocks, all.data + i * all.tile_stride, tokens);
      });
    }
  };
  for_tiles([&]<int B>(Constant<B>, float* scores, Index tokens)
                KVATTN_LAMBDA { bound_scores<B>(state, scores, tokens); });
  for_tiles([&]<int B>(Constant<B>, float* scores, Index)
                KVATTN_LAMBDA { to_weights<B>(state, scores); });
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
