// Attention in two steps: one that checks and allocates, and one that only computes.
#pragma once

#include <kvattn/attention/progress.hpp>
#include <kvattn/attention/worker.hpp>
#include <kvattn/core/memory.hpp>

#include <string>

namespace kvattn::detail::inline KVATTN_ABI {
class Rounds;
}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// One attention call, for an engine that brings its own threads. Reuse it: its workspace only
/// grows. It refers to the cache and to the caller's arrays, and is void once the cache changes.
class Plan {
 public:
  /// Queries are [rows of all requests][query heads][key_dim], and outputs the same with
  /// value_dim. `threads` is the most that may work. Throws ArgumentError, or CapacityError if the
  /// system refuses the workspace; the plan then has no work.
  void prepare(const CacheView& view, detail::Batch batch, const ConstRows& queries,
               const Rows& outputs, const Options& options = {}, int threads = 1) {
    check(view, batch, queries, outputs, options, detail::Stage::appended);
    detail::check_range("threads", threads, 1);
    schedule(view, threads);
  }

  /// Does share `thread` of `thread_count`. Call it once for each share, at once or in any order;
  /// the outputs are complete when all calls have returned, and the plan can then run again.
  void work(int thread, int thread_count) noexcept {
    const int shares = thread_count < threads() ? thread_count : threads();
    if (thread < 0 || thread >= shares) return;
    const detail::simd::DefaultFloatMode mode;
    const detail::KernelSetUp set_up(problem_.recipes);
    const detail::Schedule& all = problem_.schedule;
    const detail::Worker worker(problem_, workspace_.data() + scratch_bytes_ * thread);
    detail::Split last{nullptr, 0, 0, 0};
    detail::Split loaded = last;  // whose queries the scratch has
    Index last_number = -2;
    progress_.take_splits(thread, shares, all, [&](Index number) {
      const detail::Split split = number == last_number + 1 ? all.after(last) : all.split(number);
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

  /// How many threads get work: fewer than were offered, if the call is too small to pay for them.
  int threads() const { return workspace_.data() == nullptr ? 0 : threads_; }

  /// The memory that it keeps for scratch and partial results.
  Index workspace_bytes() const { return workspace_.bytes(); }

  /// The kernels that were chosen, as "arrangement/product": the arrangement is tiled,
  /// dim-innermost, token-innermost, decoded or, if every request has many rows, packed; and the
  /// product f32, bf16, i16 or i8. Those for single selected keys count if every request has such.
  std::string key_kernels() const { return problem_.kernel_name(detail::Side::keys); }
  std::string value_kernels() const { return problem_.kernel_name(detail::Side::values); }

  /// For a request of the batch: "gemv" if it is one query whose rows make one job that reads
  /// each tile in place, and otherwise "gemm".
  std::string blocking(Index request) const {
    const auto requests = problem_.requests.span();
    detail::check_range("request", request, 0, std::ssize(requests) - 1);
    return problem_.schedule.is_gemv(requests[detail::to_size(request)]) ? "gemv" : "gemm";
  }

 private:
  friend detail::Rounds;

  /// In bytes. The manual promises 8 MiB, and the lists of requests and jobs need some of that.
  static constexpr Index workspace_per_thread = Index{7} << 20;

  void check(const CacheView& view, detail::Batch batch, const ConstRows& queries,
             const Rows& outputs, const Options& options, detail::Stage stage) {
    const detail::simd::DefaultFloatMode mode;
    threads_ = 0;
    problem_.queries = queries;
    problem_.outputs = outputs;
    problem_.options = options;
    problem_.check(view, batch, stage);
  }

  void schedule(const CacheView& view, int threads) {
    threads_ = 0;
    const int useful = problem_.plan(view, threads);
    reserve(threads);
    threads_ = useful;
  }

  /// The workspace holds each thread's scratch, then the partial results of the parallel jobs.
  /// No more jobs are parallel than leave it within its limit.
  void reserve(int threads) {
    using namespace detail;
    const Index limit = workspace_per_thread * threads;
    const Index row_bytes = problem_.state_floats() * Index{sizeof(float)};
    scratch_bytes_ = Scratch(problem_, nullptr).bytes;
    partials_start_ = checked_product(scratch_bytes_, threads);
    const auto partials =
        problem_.schedule.make_parallel(threads, (limit - partials_start_) / row_bytes);
    const Index bytes = partials_start_ + partials.rows * row_bytes;
    if (bytes > workspace_.bytes()) {
      workspace_ = Memory(greater(bytes, lesser(2 * workspace_.bytes(), limit)), Paging::small);
    }
    progress_.reset(threads, partials);
  }

  KVATTN_NOINLINE void do_branch(const detail::Worker& worker, const detail::Split& split) {
    const detail::Job& job = *split.job;
    auto* const partials = reinterpret_cast<float*>(workspace_.data() + partials_start_);
    const Index branches = job.branches();
    const Index own = split.index / job.branch_splits;
    const auto partial = [&](Index index) {
      const Index earlier = split.head * branches + index * split.heads;
      return worker.state_at(partials, job.first_partial + earlier * job.rows, split);
    };
    worker.attend_branch(split, partial(own));
    // Branches merge in the binary tree of `Worker::attend_branch`. Of a node's two children, the
    // thread that finishes later merges them.
    const Index counters = job.first_counter + split.head / split.heads * branches;
    for (Index width = 1; width < branches; width *= 2) {
      const Index left = detail::round_down(own, 2 * width);
      if (left + width >= branches) continue;
      if (!progress_.completes_merge(counters + left + width)) return;
      detail::kernels().merge(partial(left), partial(left + width));
    }
    worker.write_outputs(split, partial(0));
  }

  detail::Problem problem_;
  detail::Memory workspace_;
  Index scratch_bytes_ = 0;   // for each thread
  Index partials_start_ = 0;  // in bytes
  detail::Progress progress_;
  int threads_ = 0;
};

}  // namespace kvattn::inline KVATTN_ABI
