// Runs a scheduled problem on threads: their workspace, who takes which split, and who merges.
#pragma once

#include <kvattn/attention/problem.hpp>
#include <kvattn/attention/progress.hpp>
#include <kvattn/core/memory.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The work itself is a worker's: attention's `Worker`, or an indexer's, which has the same calls.
class Execution {
 public:
  /// What a worker needs.
  struct Needs {
    Index scratch_bytes;                     // for each thread
    Index row_floats;                        // in a partial result
    Index most_partial_rows = largest_size;  // of all those
  };

  /// Leaves it without work.
  void clear() { threads_ = 0; }

  /// The workspace holds the scratch of each of the `threads`, of which the `useful` ones get work,
  /// and then the partial results of the parallel jobs. No more jobs are parallel than leave it
  /// within its limit.
  void reserve(Problem& problem, const Needs& needs, int threads, int useful) {
    const Index limit = workspace_per_thread * threads;
    const Index row_bytes = needs.row_floats * Index{sizeof(float)};
    scratch_bytes_ = needs.scratch_bytes;
    partials_start_ = checked_product(scratch_bytes_, threads);
    const auto partials = problem.schedule.make_parallel(
        threads, lesser(needs.most_partial_rows, (limit - partials_start_) / row_bytes));
    const Index bytes = partials_start_ + partials.rows * row_bytes;
    if (bytes > workspace_.bytes()) {
      workspace_ = Memory(greater(bytes, lesser(2 * workspace_.bytes(), limit)), Paging::small);
    }
    progress_.reset(threads, partials);
    threads_ = useful;
  }

  /// As `Plan::work`, by the worker that `make_worker(scratch)` returns.
  template <class MakeWorker>
  KVATTN_INLINE void work(const Problem& problem, int thread, int thread_count,
                          MakeWorker make_worker) {
    const int shares = thread_count < threads() ? thread_count : threads();
    if (thread < 0 || thread >= shares) return;
    const simd::DefaultFloatMode mode;
    const BorrowedState borrowed(problem.recipes.thread_set_up());
    const Schedule& all = problem.schedule;
    const auto worker = make_worker(workspace_.data() + scratch_bytes_ * thread);
    Split last{nullptr, 0, 0, 0};
    Split loaded = last;  // whose queries the scratch has
    Index last_number = -2;
    progress_.take_splits(thread, shares, all, [&](Index number) {
      const Split split = number == last_number + 1 ? all.after(last) : all.split(number);
      const bool starts_branch = (split.index & (split.job->branch_splits - 1)) == 0;
      if (starts_branch && split.job->is_parallel()) {
        if (split.job != loaded.job || split.head != loaded.head) worker.load_queries(split);
        do_branch(worker, split);
      } else if (starts_branch) {
        worker.do_job(split);
      }
      if (starts_branch) loaded = split;
      last = split;
      last_number = number;
    });
  }

  int threads() const { return workspace_.data() == nullptr ? 0 : threads_; }
  Index workspace_bytes() const { return workspace_.bytes(); }

 private:
  /// In bytes. The manual promises 8 MiB, and the lists of requests and jobs need some of that.
  static constexpr Index workspace_per_thread = Index{7} << 20;

  template <class AnyWorker>
  KVATTN_NOINLINE void do_branch(const AnyWorker& worker, const Split& split) {
    const Job& job = *split.job;
    auto* const partials = reinterpret_cast<float*>(workspace_.data() + partials_start_);
    const Index branches = job.branches();
    const Index own = split.index / job.branch_splits;
    const auto partial = [&](Index index) {
      const Index earlier = split.head * branches + index * split.heads;
      return worker.state_at(partials, job.first_partial + earlier * job.rows, split);
    };
    worker.do_branch(split, partial(own));
    // Branches merge in the binary tree of `Worker::do_branch`. Of a node's two children, the
    // thread that finishes later merges them.
    const Index counters = job.first_counter + split.head / split.heads * branches;
    for (Index width = 1; width < branches; width *= 2) {
      const Index left = round_down(own, 2 * width);
      if (left + width >= branches) continue;
      if (!progress_.completes_merge(counters + left + width)) return;
      AnyWorker::merge(partial(left), partial(left + width));
    }
    worker.write_outputs(split, partial(0));
  }

  Memory workspace_;
  Index scratch_bytes_ = 0;   // for each thread
  Index partials_start_ = 0;  // in bytes
  Progress progress_;
  int threads_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
