// A sparse model's indexer in one call: each query's top keys, or the scores of all.
#pragma once

#include <kvattn/attention/attend.hpp>
#include <kvattn/indexer/plan.hpp>

namespace kvattn::inline KVATTN_ABI {

/// Chooses the visible keys that score highest, and of equal ones the earliest. Queries are
/// [queries of all requests][heads][dim], and `head_weights` [queries][heads], or empty for ones.
/// It reads only the cache's keys, and ignores a request's `selection` and `weights`. Throws as
/// `IndexerPlan`'s `prepare` and `selection` do; after a score of NaN, it has overwritten the
/// entries.
template <detail::Viewable Cache>
Selection select_keys(const Cache& cache, detail::Batch batch, const ConstRows& queries,
                      std::span<const float> head_weights, const TopKeys& top,
                      const IndexerOptions& options = {}, detail::ExecutorRef executor = {}) {
  const detail::Loan<IndexerPlan> plan;
  plan->prepare(cache.view(), batch, queries, head_weights, top, options, executor.threads());
  detail::run_plan(*plan, executor);
  return plan->selection();
}

/// Writes the scores themselves, as [queries of all requests][list][key]. They must reach the last
/// visible key, and overlap no input. A hidden key's score is minus infinity, whatever the key
/// holds. A visible key's is NaN if the key, the query, a weight, a product or their sum is not
/// finite, or if the bias is NaN. Scores in f16 may overflow to infinity.
template <detail::Viewable Cache>
void score_keys(const Cache& cache, detail::Batch batch, const ConstRows& queries,
                std::span<const float> head_weights, const Rows& scores,
                const IndexerOptions& options = {}, detail::ExecutorRef executor = {}) {
  const detail::Loan<IndexerPlan> plan;
  plan->prepare(cache.view(), batch, queries, head_weights, scores, options, executor.threads());
  detail::run_plan(*plan, executor);
}

/// The same two for one sequence, which has all the queries.
template <detail::Viewable Cache>
Selection select_keys(const Cache& cache, Index sequence, const ConstRows& queries,
                      std::span<const float> head_weights, const TopKeys& top,
                      const IndexerOptions& options = {}, detail::ExecutorRef executor = {}) {
  return select_keys(cache, {{sequence, queries.tokens}}, queries, head_weights, top, options,
                     executor);
}

template <detail::Viewable Cache>
void score_keys(const Cache& cache, Index sequence, const ConstRows& queries,
                std::span<const float> head_weights, const Rows& scores,
                const IndexerOptions& options = {}, detail::ExecutorRef executor = {}) {
  score_keys(cache, {{sequence, queries.tokens}}, queries, head_weights, scores, options, executor);
}

/// Gives each request its queries' part of a selection that is for the whole batch.
inline void assign_selection(std::span<Request> batch, const Selection& all) {
  const Index rows = detail::count_rows(batch);
  const Index each = rows == 0 ? 0 : std::ssize(all.entries) / rows;
  const bool has_lists = all.per_head ? all.count > 0 && each % all.count == 0 : each == all.count;
  if (each * rows != std::ssize(all.entries) || (rows > 0 && !has_lists)) {
    detail::fail({"the selection has ", all.entries.size(), " entries; they must be as many for ",
                  "each of the batch's ", rows, " queries, in lists of ", all.count});
  }
  for (std::size_t first = 0; Request & request : batch) {
    request.selection = all;
    request.selection.entries = all.entries.subspan(first, detail::to_size(request.queries * each));
    first += request.selection.entries.size();
  }
}

}  // namespace kvattn::inline KVATTN_ABI
