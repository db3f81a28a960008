// An indexer's call in two steps: one that checks and allocates, and one that only computes.
#pragma once

#include <kvattn/attention/execution.hpp>
#include <kvattn/indexer/worker.hpp>

namespace kvattn::inline KVATTN_ABI {

/// What `Plan` is to `attend`, this is to `select_keys` and `score_keys`. Its workspace is at most
/// 8 MiB for each thread, with up to 256 heads, and `lists` times `count` under 200,000.
class IndexerPlan {
 public:
  /// For `select_keys`. Throws as `Plan::prepare` does.
  void prepare(const CacheView& view, detail::Batch batch, const ConstRows& queries,
               std::span<const float> head_weights, const TopKeys& top,
               const IndexerOptions& options = {}, int threads = 1) {
    problem_.top = top;
    problem_.selects = true;
    plan(view, batch, queries, head_weights, options, threads);
  }

  /// For `score_keys`.
  void prepare(const CacheView& view, detail::Batch batch, const ConstRows& queries,
               std::span<const float> head_weights, const Rows& scores,
               const IndexerOptions& options = {}, int threads = 1) {
    problem_.top = {};
    problem_.selects = false;
    problem_.scores = scores;
    plan(view, batch, queries, head_weights, options, threads);
  }

  /// As `Plan::work`.
  void work(int thread, int thread_count) noexcept {
    execution_.work(problem_, thread, thread_count,
                    [&](std::byte* scratch) { return detail::IndexerWorker(problem_, scratch); });
  }

  /// The chosen keys, once all shares are done. Throws ArgumentError if a visible key's score has
  /// been NaN since `prepare`.
  Selection selection() const {
    if (threads() == 0 || !problem_.selects) {
      detail::fail({"the plan has no selection; prepare it with TopKeys"});
    }
    problem_.first_nan.check();
    const TopKeys& top = problem_.top;
    return {top.entries, top.count, top.block * problem_.pool, problem_.indexer.lists > 1};
  }

  /// These three are as `Plan`'s.
  int threads() const { return execution_.threads(); }
  Index workspace_bytes() const { return execution_.workspace_bytes(); }
  std::string key_kernels() const { return problem_.kernel_name(detail::Side::keys); }

 private:
  /// Merging lists costs more than merging sums, so a thread gets fewer partial results.
  static constexpr Index partials_per_thread = 8;

  void plan(const CacheView& view, detail::Batch batch, const ConstRows& queries,
            std::span<const float> head_weights, const IndexerOptions& options, int threads) {
    using detail::IndexerWorker;
    const detail::simd::DefaultFloatMode mode;
    execution_.clear();
    detail::check_range("threads", threads, 1);
    problem_.queries = queries;
    problem_.head_weights = head_weights;
    problem_.indexer = options;
    const int useful = problem_.plan(problem_.check(view, batch), threads);
    detail::Execution::Needs needs{IndexerWorker::scratch_bytes(problem_),
                                   IndexerWorker::row_floats(problem_)};
    if (problem_.selects) {
      needs.most_partial_rows =
          partials_per_thread * threads * problem_.schedule.totals().most_rows;
    }
    execution_.reserve(problem_, needs, threads, useful);
  }

  detail::IndexerProblem problem_;
  detail::Execution execution_;
};

}  // namespace kvattn::inline KVATTN_ABI
