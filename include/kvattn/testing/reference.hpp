// Attention as the textbook has it, in float64 on Eigen. It shares no code with the kernels.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/testing/eigen.hpp>
#include <kvattn/testing/tensor.hpp>

#include <cmath>
#include <vector>

namespace kvattn::detail::inline KVATTN_ABI {

/// One head of every token, a token to a column.
inline Eigen::MatrixXd head_matrix(const Tensor& tensor, Index head) {
  if (tensor.tokens == 0) return Eigen::MatrixXd::Zero(tensor.dim, 0);
  const Eigen::OuterStride<> stride(tensor.heads * tensor.dim);
  return Eigen::Map<const Eigen::MatrixXf, 0, Eigen::OuterStride<>>(
             tensor.row(0, head).data(), tensor.dim, tensor.tokens, stride)
      .cast<double>();
}

inline std::vector<Index> visible_keys(Index length, Index position, const Options& options) {
  std::vector<Index> keys;
  for (Index key = 0; key < length; ++key) {
    const bool too_old = options.window && position - key >= *options.window &&
                         key >= options.keep_first.value_or(0);
    if (!too_old && !(options.causal && key > position)) keys.push_back(key);
  }
  return keys;
}

/// The outputs, as [query][head][dim].
inline std::vector<double> reference_attention(const Tensor& queries, const Tokens& tokens,
                                               const Options& options = {}) {
  const double scale = options.scale ? static_cast<double>(*options.scale)
                                     : 1 / std::sqrt(static_cast<double>(queries.dim));
  const Index group = queries.heads / tokens.keys.heads;
  const Index dim = tokens.values.dim;
  std::vector<double> outputs(to_size(queries.tokens * queries.heads * dim));
  for (Index kv_head = 0; kv_head < tokens.keys.heads; ++kv_head) {
    const Eigen::MatrixXd keys = head_matrix(tokens.keys, kv_head);
    const Eigen::MatrixXd values = head_matrix(tokens.values, kv_head);
    for (Index head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const Eigen::MatrixXd head_queries = head_matrix(queries, head);
      for (Index i = 0; i < queries.tokens; ++i) {
        const std::vector<Index> seen =
            visible_keys(tokens.size(), tokens.size() - queries.tokens + i, options);
        if (seen.empty()) continue;
        Eigen::VectorXd scores(seen.size());
        for (Index t = 0; t < scores.size(); ++t) {
          scores[t] = scale * keys.col(seen[to_size(t)]).dot(head_queries.col(i));
        }
        const Eigen::VectorXd weights = (scores.array() - scores.maxCoeff()).exp();
        Eigen::Map<Eigen::VectorXd> output(&outputs[to_size((i * queries.heads + head) * dim)],
                                           dim);
        for (Index t = 0; t < scores.size(); ++t)
          output += weights[t] * values.col(seen[to_size(t)]);
        output /= weights.sum();
      }
    }
  }
  return outputs;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
