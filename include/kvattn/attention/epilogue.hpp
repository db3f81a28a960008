// The end of each row's softmax: its sink, its lse, its weights, and the factor for its outputs.
#pragma once

#include <kvattn/attention/problem.hpp>
#include <kvattn/attention/weights.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The sum of a row's weights and its sink's, each of which is 2^(score - top).
struct RowTotal {
  float top;
  float sum;
  float factor = 1;  // from the weights as they were
};

inline RowTotal with_sink(const Options& options, Index head, float maximum, float sum) {
  const float sink = options.sinks.empty() ? hidden_score : options.sinks[to_size(head)] * log2_e;
  if (sink <= initial_maximum) return {maximum, sum};
  const float top = sink > maximum ? sink : maximum;
  const float factor = scalar::exp2(maximum - top);
  return {top, sum * factor + scalar::exp2(sink - top), factor};
}

/// Writes a row's lse, given the sum of its `weights`. Returns its factor.
KVATTN_NOINLINE inline float finish_row(const Problem& problem, const CheckedRequest& request,
                                        const SplitRow& row, float maximum, float weights) {
  const Options& options = problem.options;
  const auto [top, sum, factor] = with_sink(options, row.head, maximum, weights);
  if (!options.lse.empty()) {
    options.lse[to_size((request.first_query + row.query) * problem.queries.heads + row.head)] =
        sum == 0 ? minus_infinity : (top + scalar::log2(sum)) / log2_e;
  }
  return sum == 0 ? 0 : factor / sum;
}

/// Sets the `factors` that normalize the outputs of a split's rows; there is room for a vector
/// more. A row that saw no key gets zero. `sorted` has the split's entries, if it has a selection.
inline void finish_rows(const Problem& problem, const Split& split, const std::int32_t* sorted,
                        const Softmax& state, float* factors) {
  const CheckedRequest& request = *split.job->request;
  kernels().totals(state, factors);
  if (problem.options.sinks.empty() && problem.options.lse.empty() && !request.has_weights()) {
    for (float& sum : std::span(factors, to_size(state.rows))) sum = sum == 0 ? 0 : 1 / sum;
    return;
  }
  for_rows(split, [&](SplitRow row) {
    const float maximum = state.maximum(row.number);
    float& factor = factors[row.number];
    factor = finish_row(problem, request, row, maximum, factor);
    if (request.has_weights()) {
      RowWeights(request.weights, row).finish(*split.job, sorted, maximum, factor);
    }
  });
}

}  // namespace kvattn::detail::inline KVATTN_ABI
