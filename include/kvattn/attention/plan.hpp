// Attention in two steps: one that checks and allocates, and one that only computes.
#pragma once

#include <kvattn/attention/progress.hpp>
#include <kvattn/attention/worker.hpp>
#include <kvattn/core/executor.hpp>
#include <kvattn/core/memory.hpp>

#include <new>
#include <string>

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
    const detail::simd::DefaultFloatMode mode;
    threads_ = 0;
    detail::check_view(view);
    detail::check_range("threads", threads, 1);
    set_rows(view, detail::count_rows(batch), queries, outputs);
    set_options(options, view.values.is_shared());
    // In place, as they are large enough that a small call would notice a copy.
    new (&problem_.keys) detail::TileSource(view.keys, detail::Side::keys, options.arithmetic);
    new (&problem_.values)
        detail::TileSource(view.values, detail::Side::values, options.arithmetic);
    if (view.keys.is_by_channel()) problem_.channels = {view.keys, options.arithmetic};
    detail::Schedule& schedule = problem_.schedule;
    schedule.reset(view.keys.heads, queries.heads / view.keys.heads, std::ssize(batch));
    const auto sight = detail::Sight::of(options, view.ledger.retention);
    Index row = 0;
    for (const Request& request : batch) {
      schedule.add(detail::check_request(view, request, row, queries.heads, sight, options.causal));
      row += request.queries;
    }
    if (batch.size() > 1) detail::check_weights_apart(batch);
    const Index least_pairs =
        detail::ceil_div(least_products_per_thread, view.keys.heads * (queries.dim + outputs.dim));
    const int useful = detail::useful_threads(detail::useful_threads(threads, schedule.parts(), 1),
                                              schedule.pairs(), least_pairs);
    problem_.prefetch.reset(view.keys, view.values, schedule.tokens(), options.prefetch);
    // The heads of a band share the fixed costs of a small call, and read near memory in one run.
    if (problem_.prefetch.empty() || problem_.keys.has_near_heads() ||
        problem_.values.has_near_heads()) {
      schedule.join_heads(useful);
    }
    reserve(threads);
    threads_ = useful;
  }

  /// Does share `thread` of `thread_count`. Call it once for each share, at once or in any order;
  /// the outputs are complete when all calls have returned, and the plan can then run again.
  void work(int thread, int thread_count) noexcept {
    const int shares = thread_count < threads() ? thread_count : threads();
    if (thread < 0 || thread >= shares) return;
    const detail::simd::DefaultFloatMode mode;
    const detail::Schedule& parts = problem_.schedule;
    const detail::Worker worker(problem_, scratch_, workspace(scratch_.size * thread));
    detail::Part last{nullptr, 0, 0, 0};
    Index last_number = -2;
    progress_.take_parts(thread, shares, parts.parts(), [&](Index number) {
      const detail::Part part = number == last_number + 1 ? parts.after(last) : parts.part(number);
      if (part.job->spread) {
        if (part.job != last.job || part.head != last.head) worker.load_queries(part);
        share_band(worker, part);
      } else if (part.index == 0) {
        worker.do_band(part);
      }
      last = part;
      last_number = number;
    });
  }

  /// How many threads get work: fewer than were offered, if the call is too small to pay for them.
  int threads() const { return workspace_.data() == nullptr ? 0 : threads_; }

  /// The memory that it keeps for scratch and partial results.
  Index workspace_bytes() const { return workspace_.bytes(); }

  /// The kernels that were chosen, as "arrangement/product": the arrangement is tiled,
  /// dim-innermost, token-innermost or decoded, and the product f32, bf16, i16 or i8.
  std::string key_kernels() const { return problem_.keys.name(); }
  std::string value_kernels() const { return problem_.values.name(); }

  /// For a request of the batch: "gemv" if it is one query, whose heads read each tile once, and
  /// "gemm" if its rows are cut into blocks that each do.
  std::string blocking(Index request) const {
    const auto requests = problem_.schedule.requests();
    detail::check_range("request", request, 0, std::ssize(requests) - 1);
    return problem_.schedule.is_gemv(requests[detail::to_size(request)]) ? "gemv" : "gemm";
  }

 private:
  static constexpr Index least_products_per_thread = 32768;
  /// In bytes. The manual promises 8 MiB, and the lists of requests and jobs need some of that.
  static constexpr Index workspace_per_thread = Index{7} << 20;

  void set_rows(const CacheView& view, Index rows, const ConstRows& queries, const Rows& outputs) {
    if (queries.heads < 1 || queries.heads % view.keys.heads != 0) {
      detail::fail({"queries have ", queries.heads, " heads; that must be a positive multiple of ",
                    view.keys.heads, ", the number of KV heads"});
    }
    detail::check_rows("queries", queries, rows, queries.heads, view.keys.geometry().dim);
    detail::check_output_rows("outputs", outputs, rows, queries.heads, view.values.dim());
    problem_.queries = queries;
    problem_.outputs = outputs;
  }

  void set_options(const Options& options, bool shared) {
    const ConstRows& queries = problem_.queries;
    if (shared && !options.scale) {
      detail::fail(
          {"options.scale is missing; values that are shared with the keys need it, as a "
           "model's scale does not follow from the latent head size"});
    }
    const float scale =
        options.scale ? *options.scale : 1 / __builtin_sqrtf(static_cast<float>(queries.dim));
    check_number("options.scale", scale, -1e38F, 1e38F);
    if (__builtin_bit_cast(unsigned, options.softcap) << 1 != 0) {
      check_number("options.softcap, if it is not 0,", options.softcap, 1e-30F, 1e30F);
    }
    if (!options.alibi_slopes.empty() || !options.sinks.empty()) check_heads(options);
    if (!options.lse.empty()) {
      detail::check_range("the size of options.lse", std::ssize(options.lse),
                          detail::checked_product(queries.tokens, queries.heads));
    }
    problem_.options = options;
    problem_.scale = scale * detail::log2_e;
  }

  [[gnu::cold]] void check_heads(const Options& options) const {
    const Index heads = problem_.queries.heads;
    for (const auto& [name, each] : {std::pair("options.alibi_slopes", options.alibi_slopes),
                                     std::pair("options.sinks", options.sinks)}) {
      if (each.empty() || std::ssize(each) == heads) continue;
      detail::fail({name, " has ", each.size(), " entries; it must have one for each of the ",
                    heads, " query heads, or none"});
    }
    for (const float slope : options.alibi_slopes) {
      check_number("an ALiBi slope", slope, -1e18F, 1e18F);
    }
    for (const float sink : options.sinks) {
      if (!detail::is_minus_infinity(sink)) check_number("a sink", sink, -0x1.fffffep127F, 1e38F);
    }
  }

  [[gnu::noinline]] static void check_number(const char* name, float value, float least,
                                             float most) {
    const bool finite = (__builtin_bit_cast(int, value) & INT32_MAX) < detail::infinity_bits;
    if (finite && value >= least && value <= most) return;
    detail::fail({name, " is ", value, "; it must be from ", least, " to ", most});
  }

  /// The workspace holds each thread's scratch, then the partial results of the jobs that threads
  /// share. No more jobs are shared than leave it within its limit.
  void reserve(int threads) {
    constexpr Index float_bytes = sizeof(float);
    const Index limit = workspace_per_thread * threads;
    scratch_ = detail::ScratchMap(problem_);
    partials_start_ = detail::checked_product(scratch_.size, threads);
    const Index room = detail::greater(0, limit / float_bytes - partials_start_);
    problem_.schedule.spread(threads, room / row_floats());
    const Index partials = problem_.schedule.partial_rows() * row_floats();
    const Index bytes = detail::checked_product(partials_start_ + partials, float_bytes);
    if (bytes > workspace_.bytes()) {
      const Index doubled = detail::lesser(2 * workspace_.bytes(), limit);
      workspace_ = detail::Memory(detail::greater(bytes, doubled), detail::Paging::small);
    }
    progress_.reset(threads, problem_.schedule.jobs() * problem_.schedule.heads());
  }

  float* workspace(Index offset) const {
    return reinterpret_cast<float*>(workspace_.data()) + offset;
  }

  Index row_floats() const { return detail::Softmax::row_floats(problem_.values.dim()); }

  void share_band(const detail::Worker& worker, const detail::Part& part) {
    const detail::Job& job = *part.job;
    const auto partial = [&](Index index) {
      const Index row = job.first_partial + (part.head * job.parts + index * part.heads) * job.rows;
      return detail::Softmax(workspace(partials_start_ + row * row_floats()), part.rows(),
                             problem_.values.dim());
    };
    worker.attend(part, partial(part.index));
    // Whoever finishes last merges, always in the same order.
    if (!progress_.finishes_band(problem_.schedule.head_number(part), job.parts)) return;
    for (Index index = 1; index < job.parts; ++index) {
      detail::kernels().merge(partial(0), partial(index));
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
