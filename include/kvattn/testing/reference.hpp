// Attention as the textbook has it, in float64 on Eigen. It shares no code with the kernels.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/core/request.hpp>
#include <kvattn/testing/eigen.hpp>
#include <kvattn/testing/tensor.hpp>

#include <algorithm>
#include <cmath>
#include <optional>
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

inline bool is_visible(Index key, Index position, const Options& options, const Request& request) {
  if (key < request.first_key || (request.end_key && key >= *request.end_key)) return false;
  if (key > position) {
    if (request.causal.value_or(options.causal)) return false;
    return !options.lookahead || key - position <= *options.lookahead;
  }
  return !options.window || position - key < *options.window ||
         key < options.keep_first.value_or(0);
}

/// The bias of one score, or nullopt if the bias hides the key.
inline std::optional<double> bias_at(const Bias& bias, Index query, Index head, Index key) {
  const ConstRows& array = bias.array;
  if (array.data == nullptr || key < bias.first_key) return 0;
  const Index at = query % array.tokens * array.token_stride +
                   head % array.heads * array.head_stride +
                   (key - bias.first_key) % array.dim * array.dim_stride;
  if (bias.boolean) {
    return static_cast<const bool*>(array.data)[at] ? std::optional(0.0) : std::nullopt;
  }
  float value = 0;
  if (array.precision == Precision::f32) value = static_cast<const float*>(array.data)[at];
  if (array.precision == Precision::f16) value = float{static_cast<const Half*>(array.data)[at]};
  if (array.precision == Precision::bf16) {
    value = float{static_cast<const BFloat16*>(array.data)[at]};
  }
  if (__builtin_bit_cast(std::uint32_t, value) == 0xff800000) return std::nullopt;
  return value;
}

/// The reference results of one request, each indexed by query and then by head.
class Reference {
 public:
  std::vector<double> outputs;
  std::vector<std::optional<double>> lse;  // nothing for a row without keys or a sink
  std::vector<double> weights;             // as the request asks for them

  /// The request's own `sequence` and `queries` play no part.
  Reference(const Tensor& queries, const Tokens& tokens, const Options& options,
            const Request& request = {})
      : outputs(to_size(queries.tokens * queries.heads * tokens.values.dim)),
        lse(to_size(queries.tokens * queries.heads)),
        weights(to_size(queries.tokens * request.weights.keys) * request.weights.heads.size()),
        options_(options),
        request_(request),
        position_(request.position.value_or(tokens.size() - queries.tokens)),
        heads_(queries.heads) {
    const double scale = options.scale ? static_cast<double>(*options.scale)
                                       : 1 / std::sqrt(static_cast<double>(queries.dim));
    const Index gqa_ratio = queries.heads / tokens.keys.heads;
    for (Index kv_head = 0; kv_head < tokens.keys.heads; ++kv_head) {
      const Eigen::MatrixXd keys = head_matrix(tokens.keys, kv_head);
      const Eigen::MatrixXd values = head_matrix(tokens.values, kv_head);
      for (Index head = kv_head * gqa_ratio; head < (kv_head + 1) * gqa_ratio; ++head) {
        const Eigen::MatrixXd scaled = scale * head_matrix(queries, head);
        for (Index query = 0; query < queries.tokens; ++query) {
          answer(query, head, score(query, head, scaled.col(query), keys), values);
        }
      }
    }
  }

 private:
  struct Score {
    Index key;
    double value;
  };

  std::vector<Score> score(Index query, Index head, const Eigen::VectorXd& scaled,
                           const Eigen::MatrixXd& keys) const {
    const Index position = position_ + query;
    const auto cap = static_cast<double>(options_.softcap);
    const auto slopes = options_.alibi_slopes;
    const double slope = slopes.empty() ? 0 : static_cast<double>(slopes[to_size(head)]);
    std::vector<Score> scores;
    for (Index key = 0; key < keys.cols(); ++key) {
      if (!is_visible(key, position, options_, request_)) continue;
      const std::optional<double> bias = bias_at(request_.bias, query, head, key);
      if (!bias) continue;
      double value = keys.col(key).dot(scaled);
      if (cap > 0) value = cap * std::tanh(value / cap);
      scores.push_back(
          {key, value - slope * static_cast<double>(std::abs(position - key)) + *bias});
    }
    return scores;
  }

  void answer(Index query, Index head, std::vector<Score> scores, const Eigen::MatrixXd& values) {
    if (!options_.sinks.empty()) scores.push_back({-1, options_.sinks[to_size(head)]});
    if (scores.empty()) return;
    const double top = std::ranges::max(scores, {}, &Score::value).value;
    double sum = 0;
    for (Score& each : scores) sum += each.value = std::exp(each.value - top);
    const Index row = query * heads_ + head;
    lse[to_size(row)] = top + std::log(sum);

    const Weights& wanted = request_.weights;
    const Index chosen = std::ranges::find(wanted.heads, head) - wanted.heads.begin();
    Eigen::Map<Eigen::VectorXd> output(&outputs[to_size(row * values.rows())], values.rows());
    for (const auto& [key, weight] : scores) {
      if (key < 0) continue;
      output += weight * values.col(key);
      if (chosen == std::ssize(wanted.heads)) continue;
      const Index start = (query * std::ssize(wanted.heads) + chosen) * wanted.keys;
      weights.at(to_size(start + key - wanted.first_key)) = weight / sum;
    }
    output /= sum;
  }

  Options options_;
  Request request_;
  Index position_;
  Index heads_;
};

/// The outputs alone.
inline std::vector<double> reference_attention(const Tensor& queries, const Tokens& tokens,
                                               const Options& options = {}) {
  return Reference(queries, tokens, options).outputs;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
