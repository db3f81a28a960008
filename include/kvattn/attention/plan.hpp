// Attention in two steps: one that checks and allocates, and one that only computes.
#pragma once

#include <kvattn/attention/progress.hpp>
#include <kvattn/attention/worker.hpp>
#include <kvattn/core/executor.hpp>
#include <kvattn/core/memory.hpp>

#include <string>

namespace kvattn::inline KVATTN_ABI {

/// One attention call, for an engine that brings its own threads. Reuse it: its workspace only
/// grows. It refers to the cache's memory and to the rows, and is void once the cache changes.
class Plan {
 public:
  /// Queries are [rows of all requests][query heads][key_dim], and outputs the same with
  /// value_dim. `threads` is the most that may work. Throws ArgumentError, or CapacityError if the
  /// system refuses the workspace; the plan then has no work.
  void prepare(const CacheView& view, detail::Batch batch, const ConstRows& queries,
               const Rows& outputs, const Options& options = {}, int threads = 1) {
    threads_ = 0;
    detail::check_view(view);
    detail::check_range("threads", threads, 1);
    set_rows(view, detail::count_rows(batch), queries, outputs);
    set_scale(options, queries.dim);
    problem_.keys = {view.keys, detail::Side::keys, options.arithmetic};
    problem_.values = {view.values, detail::Side::values, options.arithmetic};
    problem_.arithmetic = options.arithmetic;
    problem_.schedule.reset(view.keys.heads, queries.tokens);
    const detail::Window window(options, view.ledger.retention);
    for (const Request& request : batch) schedule(view, request, window, options.causal);
    problem_.prefetch.reset(view.keys, view.values, problem_.schedule.tokens());
    reserve(threads);
    const Index products = detail::checked_product(problem_.schedule.tokens(),
                                                   queries.heads * (queries.dim + outputs.dim));
    threads_ = detail::useful_threads(detail::useful_threads(threads, problem_.schedule.parts(), 1),
                                      products, least_products_per_thread);
  }

  /// Does share `thread` of `thread_count`. Call it once for each share, at once or in any order;
  /// the outputs are complete when all calls have returned, and the plan can then run again.
  void work(int thread, int thread_count) noexcept {
    const int shares = thread_count < threads() ? thread_count : threads();
    if (thread < 0 || thread >= shares) return;
    const detail::Schedule& parts = problem_.schedule;
    const detail::Worker worker(problem_, scratch_, workspace(scratch_.size * thread));
    detail::Part last{-1, 0, 0};
    Index last_number = -2;
    progress_.take_parts(thread, shares, parts.parts(), [&](Index number) {
      const detail::Part part = number == last_number + 1 ? parts.after(last) : parts.part(number);
      if (part.row != last.row || part.head != last.head) worker.load_queries(part);
      work_on(worker, part);
      last = part;
      last_number = number;
    });
  }

  /// How many threads get work: fewer than were offered, if the call is too small to pay for them.
  int threads() const { return workspace_.data() == nullptr ? 0 : threads_; }

  /// The memory that it keeps for scratch and partial results.
  Index workspace_bytes() const { return workspace_.bytes(); }

  /// The kernels that were chosen, as "arrangement/product": the arrangement is tiled,
  /// dim-innermost, token-innermost or decoded, and the product f32, i16 or i8.
  std::string key_kernels() const { return problem_.keys.name(); }
  std::string value_kernels() const { return problem_.values.name(); }

 private:
  static constexpr Index least_products_per_thread = 32768;

  void set_rows(const CacheView& view, Index rows, const ConstRows& queries, const Rows& outputs) {
    if (queries.heads < 1 || queries.heads % view.keys.heads != 0) {
      detail::fail({"queries have ", queries.heads, " heads; that must be a positive multiple of ",
                    view.keys.heads, ", the number of KV heads"});
    }
    detail::check_rows("queries", queries, rows, queries.heads, view.keys.geometry().dim);
    detail::check_output_rows("outputs", outputs, rows, queries.heads, view.values.geometry().dim);
    problem_.queries = queries;
    problem_.outputs = outputs;
    problem_.group = queries.heads / view.keys.heads;
  }

  void set_scale(const Options& options, Index dim) {
    float scale = options.scale ? *options.scale : 1 / __builtin_sqrtf(static_cast<float>(dim));
    if (!detail::is_within(detail::float_row(&scale), 1, 1e38F)) {
      detail::fail({"options.scale is ", scale, "; it must be finite, and within 1e38 of zero"});
    }
    problem_.scale = scale * 1.44269504F;
  }

  void schedule(const CacheView& view, const Request& request, const detail::Window& window,
                bool causal) {
    const detail::SequenceMap sequence = detail::find_sequence(view, request.sequence);
    const Index length = sequence.extent.length;
    if (causal && request.queries > length) {
      detail::fail(
          {"sequence ", request.sequence, " has ", length, " tokens for ", request.queries,
           " causal queries; append the queries' own tokens first, or set causal to false"});
    }
    for (Index position = length - request.queries; position < length; ++position) {
      const detail::Seen seen = window.apply({0, causal ? position + 1 : length}, position);
      detail::check_held(view, sequence, seen.kept);
      detail::check_held(view, sequence, seen.recent);
      problem_.schedule.add(sequence, seen, request.queries, sequence.room);
    }
  }

  /// The workspace holds each thread's scratch, then the partial results.
  void reserve(int threads) {
    scratch_ = detail::ScratchMap(problem_);
    partials_start_ = detail::checked_product(scratch_.size, threads);
    const Index partials =
        detail::checked_product(problem_.schedule.partials(), problem_.softmax_floats());
    const Index bytes = detail::checked_product(partials_start_ + partials, sizeof(float));
    if (bytes > workspace_.bytes()) {
      workspace_ = detail::Memory(detail::greater(bytes, 2 * workspace_.bytes()), false);
    }
    progress_.reset(threads, problem_.schedule.rows() * problem_.schedule.heads());
  }

  float* workspace(Index offset) const {
    return reinterpret_cast<float*>(workspace_.data()) + offset;
  }

  void work_on(const detail::Worker& worker, const detail::Part& part) {
    const detail::Job& job = problem_.schedule.job(part);
    const auto partial = [&](Index index) {
      const Index slot = job.first_partial + part.head * job.parts + index;
      return job.parts == 1
                 ? worker.own_softmax()
                 : detail::Softmax(workspace(partials_start_ + slot * problem_.softmax_floats()),
                                   problem_.group, problem_.values.dim());
    };
    worker.attend(part, partial(part.index));
    if (job.parts > 1) {
      // Whoever finishes last merges, always in the same order.
      if (!progress_.finishes_head(part.row * problem_.schedule.heads() + part.head, job.parts)) {
        return;
      }
      for (Index index = 1; index < job.parts; ++index) partial(0).merge(partial(index));
    }
    worker.write_outputs(part, partial(0));
  }

  detail::Problem problem_;
  detail::ScratchMap scratch_;
  detail::Memory workspace_;
  Index partials_start_ = 0;
  detail::Progress progress_;
  int threads_ = 0;
};

}  // namespace kvattn::inline KVATTN_ABI
