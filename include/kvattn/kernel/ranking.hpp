// What an indexer does with a tile's products, and how it counts its best scores.
//
//   sums[t] = bias[t] + sum over h of weights[h] * relu(scores[h][t])
#pragma once

#include <kvattn/kernel/load/cells.hpp>
#include <kvattn/kernel/softmax/state.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Writes a whole tile of sums. One is minus infinity if its bias is. Otherwise it is NaN if a
/// product is not finite, even one that the relu would hide, or if the sum over the heads is not.
KVATTN_KERNEL inline void sum_heads(const HeadScores& given, float* to) {
  constexpr int vectors = 4;
  const HeadScores heads = given;  // a copy, which the stores below cannot alias
  const Floats floor = simd::splat(heads.relu ? 0 : -0x1.fffffep127F);
  for (Index first = 0; first < tile_tokens; first += vectors * lanes) {
    Floats sums[vectors];
    Ints tops[vectors];
    unroll<vectors>([&](int v) KVATTN_LAMBDA {
      sums[v] = simd::zero();
      tops[v] = simd::splat(0);
    });
    for (Index h = 0; h < heads.heads; ++h) {
      const Floats weight = simd::splat(heads.weights == nullptr ? 1 : heads.weights[h]);
      unroll<vectors>([&](int v) KVATTN_LAMBDA {
        const Floats x = simd::load_floats(heads.scores + h * tile_tokens + first + v * lanes);
        tops[v] = simd::max(tops[v], simd::magnitude(x));
        sums[v] = simd::fma(simd::max(x, floor), weight, sums[v]);
      });
    }
    unroll<vectors>([&](int v) KVATTN_LAMBDA {
      const Index t = first + v * lanes;
      const Ints infinite = simd::splat(infinity_bits);
      Floats sum = simd::select_less(simd::max(tops[v], simd::magnitude(sums[v])), infinite,
                                     sums[v], simd::splat(spoiled_score));
      if (heads.bias != nullptr) {
        const Floats bias = simd::load_floats(heads.bias + t);
        const Ints depth = simd::as_ints(bias) ^ simd::splat(INT32_MIN);
        sum = simd::select_less(depth, infinite, sum + bias, bias);
      }
      simd::store_floats(to + t, sum);
    });
  }
}

/// How many of some numbers are above the threshold. `count` is a multiple of a tile.
KVATTN_KERNEL inline Index count_above(const std::int32_t* numbers, Index count,
                                       std::int32_t threshold) {
  const Ints limit = simd::splat(threshold);
  const Floats one = simd::as_floats(simd::splat(1));
  Ints counts[4];
  unroll<4>([&](int v) KVATTN_LAMBDA { counts[v] = simd::splat(0); });
  for (Index i = 0; i < count; i += 4 * lanes) {
    unroll<4>([&](int v) KVATTN_LAMBDA {
      const Ints x = simd::load_ints(numbers + i + v * lanes);
      counts[v] = counts[v] + simd::as_ints(simd::select_less(limit, x, one, simd::zero()));
    });
  }
  std::int32_t totals[lanes];
  simd::store_ints(totals, simd::reduce_four(counts, simd::add_ints));
  return Index{totals[0]} + totals[1] + totals[2] + totals[3];
}

}  // namespace kvattn::detail::inline KVATTN_ABI
