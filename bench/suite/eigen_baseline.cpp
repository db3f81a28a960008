#include "suite/eigen_baseline.hpp"

#include <kvattn/core/executor.hpp>
#include <kvattn/testing/eigen.hpp>

#include <algorithm>
#include <cmath>

namespace kvattn::bench {
namespace {

using Matrix = Eigen::Map<Eigen::MatrixXf>;

/// Products are cut so that Eigen's packed copies of their operands fit its stack allowance.
constexpr Index product_tokens = 512;
constexpr Index product_queries = 32;

Index columns_at_once(const Workload& workload) {
  return workload.query_heads / workload.shape.heads * std::min(workload.queries, product_queries);
}

Index head_floats(const Workload& workload) {
  return workload.room() * (workload.shape.key_dim + workload.shape.value_dim);
}

/// Each column holds a query's scores, of which it sees the first `seen(column)`.
template <class Seen>
void softmax_columns(Matrix& scores, Seen seen) {
  for (Index column = 0; column < scores.cols(); ++column) {
    auto visible = scores.col(column).head(seen(column)).array();
    visible = (visible - visible.maxCoeff()).exp();
    visible *= 1 / visible.sum();
    scores.col(column).tail(scores.rows() - seen(column)).setZero();
  }
}

}  // namespace

EigenBaseline::EigenBaseline(Inputs& inputs, int threads) : inputs_(&inputs), threads_(threads) {
  const Workload& workload = inputs.workload();
  const auto [heads, key_dim, value_dim] = workload.shape;
  scratch_floats_ =
      detail::round_up(columns_at_once(workload) * (workload.tokens + key_dim + value_dim) +
                           workload.tokens * value_dim,
                       16);
  scratch_ = detail::Memory(4 * scratch_floats_ * threads, detail::Paging::huge);
  cache_ = detail::Memory(4 * workload.batch * heads * head_floats(workload), detail::Paging::huge);
  for (Index i = 0; i < workload.batch * workload.tokens; ++i) {
    const Index sequence = i / workload.tokens;
    const Index t = i % workload.tokens;
    const auto* const key = static_cast<const float*>(inputs.keys(sequence, t, 1).data);
    const auto* const value = static_cast<const float*>(inputs.values(sequence, t, 1).data);
    for (Index head = 0; head < heads; ++head) {
      float* const to = keys(sequence, head);
      std::copy_n(key + head * key_dim, key_dim, to + t * key_dim);
      std::copy_n(value + head * value_dim, value_dim,
                  to + workload.room() * key_dim + t * value_dim);
    }
  }
  for (const bool transpose_values : {false, true}) {
    outputs_ = {inputs.queries().tokens, workload.query_heads, value_dim};
    attend(transpose_values, threads);
    if (!inputs.check({outputs_}, F32::format, F32::format).acceptable()) {
      throw Error("the Eigen baseline disagrees with the reference");
    }
  }
}

float* EigenBaseline::keys(Index sequence, Index head) const {
  const Workload& workload = inputs_->workload();
  return reinterpret_cast<float*>(cache_.data()) +
         (sequence * workload.shape.heads + head) * head_floats(workload);
}

void EigenBaseline::attend(bool transpose_values, int threads) {
  const Index heads = inputs_->workload().shape.heads;
  const Index all = inputs_->workload().batch * heads;
  detail::ExecutorRef(OpenMP{threads_}).run(threads, [&](int thread) {
    float* const scratch = reinterpret_cast<float*>(scratch_.data()) + thread * scratch_floats_;
    for (Index i = all * thread / threads; i < all * (thread + 1) / threads; ++i) {
      attend_head(i / heads, i % heads, transpose_values, scratch);
    }
  });
}

void EigenBaseline::attend_head(Index sequence, Index head, bool transpose_values, float* scratch) {
  const Workload& workload = inputs_->workload();
  const auto [heads, key_dim, value_dim] = workload.shape;
  const Index group = workload.query_heads / heads;
  const Matrix all_keys(keys(sequence, head), key_dim, workload.tokens);
  const Matrix values(keys(sequence, head) + workload.room() * key_dim, value_dim, workload.tokens);
  Matrix transposed(scratch, workload.tokens, value_dim);
  if (transpose_values) transposed = values.transpose();

  for (Index first = 0; first < workload.queries; first += product_queries) {
    const Index count = std::min(product_queries, workload.queries - first);
    const Index tokens = workload.tokens - (workload.queries - first - count);
    const Index row = sequence * workload.queries + first;
    Matrix queries(scratch + transposed.size(), key_dim, count * group);
    Matrix outputs(queries.data() + queries.size(), value_dim, count * group);
    Matrix scores(outputs.data() + outputs.size(), tokens, count * group);
    for (Index i = 0; i < count; ++i) {
      std::copy_n(inputs_->queries().row(row + i, head * group).data(), group * key_dim,
                  queries.col(i * group).data());
    }
    queries *= 1 / std::sqrt(static_cast<float>(key_dim));

    for (Index t = 0; t < tokens; t += product_tokens) {
      const Index n = std::min(product_tokens, tokens - t);
      scores.middleRows(t, n).noalias() = all_keys.middleCols(t, n).transpose() * queries;
    }
    softmax_columns(scores, [&](Index column) { return tokens - (count - 1 - column / group); });
    outputs.setZero();
    for (Index t = 0; t < tokens; t += product_tokens) {
      const Index n = std::min(product_tokens, tokens - t);
      if (transpose_values) {
        outputs.noalias() += transposed.middleRows(t, n).transpose() * scores.middleRows(t, n);
      } else {
        outputs.noalias() += values.middleCols(t, n) * scores.middleRows(t, n);
      }
    }
    for (Index i = 0; i < count; ++i) {
      std::copy_n(outputs.col(i * group).data(), group * value_dim,
                  outputs_.row(row + i, head * group).data());
    }
  }
}

}  // namespace kvattn::bench
