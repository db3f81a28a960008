// Attention in two steps: one that checks and allocates, and one that only computes.
#pragma once

#include <kvattn/attention/execution.hpp>
#include <kvattn/attention/worker.hpp>

#include <string>

namespace kvattn::detail::inline KVATTN_ABI {
class Rounds;
}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// One attention call, for an engine that brings its own threads. It refers to the cache and to the
/// caller's arrays, and is void once the cache changes. Reuse it: it allocates only for a batch
/// that needs more than any earlier one did, and never because decoding sequences have grown.
class Plan {
 public:
  /// Queries are [queries of all requests][query heads][key_dim], and outputs the same with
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
    execution_.work(problem_, thread, thread_count,
                    [&](std::byte* scratch) { return detail::Worker(problem_, scratch); });
  }

  /// How many threads get work: fewer than were offered, if the call is too small to pay for them.
  int threads() const { return execution_.threads(); }

  /// The memory that it keeps for scratch and partial results: at most 8 MiB for each thread. Only
  /// heads of many thousand dims need more, and a selection with a `count` of some hundred
  /// thousand, at 8 bytes for each entry.
  Index workspace_bytes() const { return execution_.workspace_bytes(); }

  /// The kernels that were chosen, as "arrangement/product". The arrangement is tiled,
  /// dim-innermost, token-innermost, decoded or, if every request has many rows, packed. The
  /// product is f32, bf16, bf16x2, i16 or i8. If every request selects single keys, these are the
  /// kernels for such keys.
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

  void check(const CacheView& view, detail::Batch batch, const ConstRows& queries,
             const Rows& outputs, const Options& options, detail::Stage stage) {
    const detail::simd::DefaultFloatMode mode;
    execution_.clear();
    problem_.queries = queries;
    problem_.outputs = outputs;
    problem_.options = options;
    problem_.check(view, batch, stage);
  }

  void schedule(const CacheView& view, int threads) {
    execution_.clear();
    const int useful = problem_.plan(view, threads);
    execution_.reserve(problem_,
                       {detail::Scratch(problem_, nullptr).bytes, problem_.state_floats()}, threads,
                       useful);
  }

  detail::Problem problem_;
  detail::Execution execution_;
};

}  // namespace kvattn::inline KVATTN_ABI
