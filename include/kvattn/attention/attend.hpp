// Attention in one call.
#pragma once

#include <kvattn/attention/plan.hpp>
#include <kvattn/core/loan.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

template <class AnyPlan>
void run_plan(AnyPlan& plan, ExecutorRef executor) {
  executor.run(plan.threads(), [&](int thread) { plan.work(thread, plan.threads()); });
}

inline void attend_view(const CacheView& view, Batch batch, const ConstRows& queries,
                        const Rows& outputs, const Options& options, ExecutorRef executor) {
  const Loan<Plan> loan;
  Plan& plan = *loan;
  plan.prepare(view, batch, queries, outputs, options, executor.threads());
  run_plan(plan, executor);
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Attends over a cache or a view, for a batch of requests. The outputs must overlap no input.
/// Queries are [queries of all requests][query heads][key_dim], and outputs the same with
/// value_dim. Throws as `Plan::prepare` does, having written nothing. Each calling thread keeps a
/// `Plan` for it, and may call it even from the destructors of globals and of thread_locals.
///
/// Scores must stay within +-1e37, bias included. With integer keys, a query times the scale must
/// also stay within +-1e33. A query that sees no key gives zeros, even if it holds a NaN.
template <detail::Viewable Cache>
void attend(const Cache& cache, detail::Batch batch, const ConstRows& queries, const Rows& outputs,
            const Options& options = {}, detail::ExecutorRef executor = {}) {
  detail::attend_view(cache.view(), batch, queries, outputs, options, executor);
}

/// The same for one sequence, which has all the queries.
template <detail::Viewable Cache>
void attend(const Cache& cache, Index sequence, const ConstRows& queries, const Rows& outputs,
            const Options& options = {}, detail::ExecutorRef executor = {}) {
  attend(cache, {{sequence, queries.tokens}}, queries, outputs, options, executor);
}

/// Either of those with an executor and no options.
template <detail::Viewable Cache, Executor E>
void attend(const Cache& cache, detail::Batch batch, const ConstRows& queries, const Rows& outputs,
            E&& executor) {
  attend(cache, batch, queries, outputs, {}, executor);
}

template <detail::Viewable Cache, Executor E>
void attend(const Cache& cache, Index sequence, const ConstRows& queries, const Rows& outputs,
            E&& executor) {
  attend(cache, sequence, queries, outputs, {}, executor);
}

}  // namespace kvattn::inline KVATTN_ABI
