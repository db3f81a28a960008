#include "common/indexer_check.hpp"

#include <kvattn/indexer/select_keys.hpp>
#include <kvattn/testing/accuracy.hpp>
#include <kvattn/testing/inputs.hpp>

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace kvattn::bench {
namespace {

constexpr Index most_checked_keys = 1024;
constexpr Index least_checked_scores = 256;  // the accuracy rules are statistical
constexpr float hidden = -std::numeric_limits<float>::infinity();

/// Evenly spread keys of a sequence, as they were given and as a format keeps them.
struct KeySample {
  Index stride;
  Tensor given;
  Tensor stored;

  KeySample(const Inputs& inputs, Index sequence, Format format)
      : stride(detail::ceil_div(inputs.workload().tokens, most_checked_keys)),
        given(inputs.workload().tokens / stride, 1, inputs.workload().shape.key_dim),
        stored(given) {
    for (Index i = 0; i < given.tokens; ++i) {
      std::copy_n(static_cast<const float*>(inputs.keys(sequence, i * stride, 1).data), given.dim,
                  given.row(i, 0).begin());
    }
    const StoreChoice store{format};
    AnyDenseCache cache =
        make_cache(store, store.absent(), inputs.workload().shape, {.capacity = given.tokens});
    cache.append(0, given);
    cache.read(0, 0, stored, {});
  }
};

/// For the first query, as [list][key].
Eigen::MatrixXd reference_scores(const Tensor& queries, std::span<const float> weights,
                                 const Tensor& keys, const Sparsity& sparsity) {
  const Eigen::MatrixXd columns = detail::head_matrix(keys, 0);
  Eigen::MatrixXd scores = Eigen::MatrixXd::Zero(sparsity.lists, keys.tokens);
  for (Index head = 0; head < queries.heads; ++head) {
    Eigen::RowVectorXd products = detail::head_matrix(queries, head).col(0).transpose() * columns;
    if (sparsity.relu) products = products.cwiseMax(0.0);
    if (!weights.empty()) products *= static_cast<double>(weights[detail::to_size(head)]);
    scores.row(head * sparsity.lists / queries.heads) += products;
  }
  return scores;
}

/// Whether the list has the kept entries, is as long as it can be, and leaves out none that scores
/// more than one of its own.
bool is_top(std::span<const std::int32_t> list, std::span<const float> scores,
            const Sparsity& sparsity) {
  std::vector<float> best(detail::to_size(detail::ceil_div(std::ssize(scores), sparsity.block)),
                          hidden);
  for (Index key = 0; const float score : scores) {
    float& own = best[detail::to_size(key++ / sparsity.block)];
    own = std::max(own, score);
  }
  for (Index entry = 0; float& score : best) {
    const bool is_kept =
        entry < sparsity.keep_first || entry >= std::ssize(best) - sparsity.keep_last;
    if (is_kept) score = -hidden;
    ++entry;
  }
  float least = -hidden;
  for (const std::int32_t entry : list.first(detail::to_size(sparsity.top))) {
    if (entry < 0) return std::ranges::max(best) == hidden;
    least = std::min(least, std::exchange(best.at(detail::to_size(entry)), hidden));
  }
  return std::ranges::max(best) <= least;
}

void check_choice(const CacheView& view, const Request& request, const Tensor& queries,
                  std::span<const float> weights, const Tensor& scores, const Inputs& inputs,
                  Team threads) {
  const Sparsity& sparsity = inputs.workload().sparsity;
  std::vector<std::int32_t> entries;
  TopKeys top = inputs.sparse().top_keys(entries);
  top.entries = top.entries.first(detail::to_size(sparsity.lists * top.count));
  select_keys(view, {request}, queries, weights, top, inputs.sparse().indexer_options(), threads);
  for (Index list = 0; list < sparsity.lists; ++list) {
    const auto chosen = top.entries.subspan(detail::to_size(list * top.count));
    if (!is_top(chosen, scores.row(0, list), sparsity)) {
      throw Error("an indexer missed a top key; that is a fault of the library or the compiler");
    }
  }
}

/// The scores that were compared.
struct Compared {
  std::vector<float> got;
  std::vector<double> ideal;
  std::vector<double> of_stored;

  void subtract_mean() {
    const double mean = std::reduce(ideal.begin(), ideal.end()) / static_cast<double>(ideal.size());
    for (float& score : got) score = static_cast<float>(static_cast<double>(score) - mean);
    for (double& score : ideal) score -= mean;
    for (double& score : of_stored) score -= mean;
  }
};

}  // namespace

Errors check_indexer(const CacheView& view, Format format, const Inputs& inputs, Team threads) {
  const Workload& workload = inputs.workload();
  const Sparsity& sparsity = workload.sparsity;
  const SparseInputs& sparse = inputs.sparse();
  const Request request = sparse.request(workload.batch - 1);
  const KeySample sample(inputs, request.sequence, format);
  const std::span<const float> weights =
      sparse.head_weights().first(sparsity.weighted ? detail::to_size(workload.query_heads) : 0);
  detail::Random random(3);
  Tensor queries;
  Tensor scores(1, sparsity.lists, workload.tokens);
  Compared compared;
  for (Index i = 0; i < least_checked_scores && std::ssize(compared.got) < least_checked_scores;
       ++i) {
    queries = random.tensor(1, workload.query_heads, workload.shape.key_dim);
    score_keys(view, {request}, queries, weights, scores, sparse.indexer_options(), threads);
    const Eigen::MatrixXd ideal = reference_scores(queries, weights, sample.given, sparsity);
    const Eigen::MatrixXd of_stored = reference_scores(queries, weights, sample.stored, sparsity);
    for (Index at = 0; at < ideal.size(); ++at) {
      const Index key = at / sparsity.lists * sample.stride;
      if (!detail::bias_at(request.bias, 0, 0, key).has_value()) continue;
      compared.got.push_back(scores.at(0, at % sparsity.lists, key));
      compared.ideal.push_back(ideal(at));
      compared.of_stored.push_back(of_stored(at));
    }
  }
  check_choice(view, request, queries, weights, scores, inputs, threads);

  compared.subtract_mean();
  detail::Accuracy accuracy;
  accuracy.add(compared.got, compared.ideal, compared.of_stored);
  // What rounding the queries costs, to 8 bits or to 16, though a few keys may be stored exactly.
  const bool is_coarse =
      format.precision == Precision::bf16 || detail::format_info(format).packing.bits == 4;
  const double rounding = is_coarse ? 1e-2 : 1e-3;
  const double allowed = accuracy.allowed(format.precision, Precision::f32, workload.arithmetic);
  return {accuracy.total.value(), accuracy.arithmetic.value(), std::max(allowed, rounding)};
}

}  // namespace kvattn::bench
