// Attention in one call.
#pragma once

#include <kvattn/attention/plan.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The calling thread's plan. A pool that steals work may, as the thread waits, use it for another
/// task that attends; that one gets the next plan in the list.
class PlanLoan {
 public:
  PlanLoan() {
    thread_local Link first;
    for (link_ = &first; link_->lent; link_ = link_->next) {
      if (link_->next == nullptr) link_->next = new Link;
    }
    link_->lent = true;
  }
  PlanLoan(const PlanLoan&) = delete;
  PlanLoan& operator=(const PlanLoan&) = delete;
  ~PlanLoan() { link_->lent = false; }

  Plan& plan() const { return link_->plan; }

 private:
  struct Link {
    Plan plan;
    bool lent = false;
    Link* next = nullptr;

    [[gnu::cold, gnu::noinline]] ~Link() { delete next; }
  };
  Link* link_;
};

inline void attend_view(const CacheView& view, Batch batch, const ConstRows& queries,
                        const Rows& outputs, const Options& options, ExecutorRef executor) {
  const PlanLoan loan;
  Plan& plan = loan.plan();
  plan.prepare(view, batch, queries, outputs, options, executor.threads());
  executor.run(plan.threads(), [&](int thread) { plan.work(thread, plan.threads()); });
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Attends over a cache or a view, for a batch of requests. Queries are [rows of all requests]
/// [query heads][key_dim], and outputs the same with value_dim. Throws as `Plan::prepare` does,
/// having written nothing.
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
