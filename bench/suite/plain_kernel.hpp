// What a programmer would write for one query and one head size, with no checks and no features.
// It shows what kvattn's generality costs on a small, hot cache.
#pragma once

#include <kvattn/core/half.hpp>
#include <kvattn/simd/simd.hpp>

#include <cmath>
#include <numbers>

namespace kvattn::bench {

/// One head. `keys` are [token / lanes][dim][token % lanes], and `values` as [token][dim].
/// `keys` and the scratch `scores` have room for a whole number of vectors of tokens.
template <Index Dim>
void plain_attention(const float* query, const Half* keys, const Half* values, Index tokens,
                     float* scores, float* output) {
  using namespace detail::simd;
  const auto load = [](const Half* from) { return from_halves(load_words(from)); };
  const Floats hidden = splat(-1e30F);
  Floats highest = hidden;
  for (Index t = 0; t < tokens; t += lanes) {
    Floats s[8] = {zero(), zero(), zero(), zero(), zero(), zero(), zero(), zero()};
    KVATTN_UNROLL_BY(128)
    for (Index d = 0; d < Dim; ++d) {
      s[d % 8] = fma(splat(query[d]), load(keys + t * Dim + d * lanes), s[d % 8]);
    }
    Floats score = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
    if (tokens - t < lanes) score = keep_first(score, tokens - t, hidden);
    store_floats(scores + t, score);
    highest = max(highest, score);
  }

  const Floats shift = splat(reduce(highest, max_floats));
  const Floats scale = splat(std::numbers::log2e_v<float> / std::sqrt(float{Dim}));
  Floats total = zero();
  for (Index t = 0; t < tokens; t += lanes) {
    Floats weights[1] = {(load_floats(scores + t) - shift) * scale};
    exp2(weights);
    store_floats(scores + t, weights[0]);
    total = total + weights[0];
  }

  const Floats normalizer = splat(1 / reduce(total, add_floats));
  constexpr Index vectors = Dim / lanes < registers ? Dim / lanes : Dim / lanes / 2;
  for (Index d = 0; d < Dim; d += vectors * lanes) {
    Floats sums[vectors];
    KVATTN_UNROLL
    for (Floats& sum : sums) sum = zero();
    for (Index t = 0; t < tokens; ++t) {
      KVATTN_UNROLL
      for (Index v = 0; v < vectors; ++v) {
        sums[v] = fma(splat(scores[t]), load(values + t * Dim + d + v * lanes), sums[v]);
      }
    }
    KVATTN_UNROLL
    for (Index v = 0; v < vectors; ++v) store_floats(output + d + v * lanes, sums[v] * normalizer);
  }
}

}  // namespace kvattn::bench
