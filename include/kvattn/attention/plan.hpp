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
    set_readers(problem_.keys, view.keys, detail::Side::keys);
    set_readers(problem_.values, view.values, detail::Side::values);
    detail::Schedule& schedule = problem_.schedule;
    const Index job_rows = detail::lesser(problem_.keys.body.usual().table->job_rows,
                                          problem_.values.body.usual().table->job_rows);
    schedule.reset(view.keys.heads, queries.heads / view.keys.heads, job_rows, std::ssize(batch));
    const auto visibility = detail::Visibility::of(options, view.ledger.retention);
    Index row = 0;
    problem_.has_bias = false;
    for (const Request& request : batch) {
      schedule.add(
          detail::check_request(view, request, row, queries.heads, visibility, options.causal));
      row += request.queries;
      problem_.has_bias |= request.bias.array.data != nullptr;
    }
    if (batch.size() > 1) detail::check_weights_apart(batch);
    const Index least_pairs =
        detail::ceil_div(least_products_per_thread, view.keys.heads * (queries.dim + outputs.dim));
    const int useful = detail::useful_threads(detail::useful_threads(threads, schedule.splits(), 1),
                                              schedule.pairs(), least_pairs);
    problem_.prefetch.reset(view.keys, view.values, schedule.tokens(), options.prefetch);
    // The heads of a band share the fixed costs of a small call, and read near memory in one sweep.
    if (problem_.prefetch.empty() || has_near_heads(view.keys) || has_near_heads(view.values)) {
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
    const detail::Schedule& splits = problem_.schedule;
    const detail::Worker worker(problem_, workspace_.data() + scratch_bytes_ * thread);
    detail::Split last{nullptr, 0, 0, 0};
    Index last_number = -2;
    progress_.take_splits(thread, shares, splits.splits(), [&](Index number) {
      const detail::Split split =
          number == last_number + 1 ? splits.after(last) : splits.split(number);
      if (split.job->is_shared) {
        if (split.job != last.job || split.head != last.head) worker.load_queries(split);
        share_band(worker, split);
      } else if (split.index == 0) {
        worker.do_band(split);
      }
      last = split;
      last_number = number;
    });
  }

  /// How many threads get work: fewer than were offered, if the call is too small to pay for them.
  int threads() const { return workspace_.data() == nullptr ? 0 : threads_; }

  /// The memory that it keeps for scratch and partial results.
  Index workspace_bytes() const { return workspace_.bytes(); }

  /// The kernels that were chosen, as "arrangement/product": the arrangement is tiled,
  /// dim-innermost, token-innermost or decoded, and the product f32, bf16, i16 or i8.
  std::string key_kernels() const { return problem_.keys.body.name(); }
  std::string value_kernels() const { return problem_.values.body.name(); }

  /// For a request of the batch: "gemv" if it is one query, whose heads read each tile once, and
  /// "gemm" if its rows are cut into jobs that each do.
  std::string blocking(Index request) const {
    const auto requests = problem_.schedule.requests();
    detail::check_range("request", request, 0, std::ssize(requests) - 1);
    return problem_.schedule.is_gemv(requests[detail::to_size(request)]) ? "gemv" : "gemm";
  }

 private:
  static constexpr Index least_products_per_thread = 32768;
  /// In bytes. The manual promises 8 MiB, and the lists of requests and jobs need some of that.
  static constexpr Index workspace_per_thread = Index{7} << 20;

  /// In place, as readers are large enough that a small call would notice a copy.
  void set_readers(detail::SideReaders& readers, const detail::StoreView& store,
                   detail::Side side) const {
    new (&readers.body) detail::TileReader(store, side, problem_.options.arithmetic);
    if (!store.has_exact_tokens()) return;
    new (&readers.exact)
        detail::TileReader(exact_store(store, nullptr), side, problem_.options.arithmetic);
  }

  /// Whether the next head's tile starts about where this head's ends, or sooner, as in a page.
  static bool has_near_heads(const detail::StoreView& store) {
    const detail::Geometry& geometry = store.geometry();
    return store.addressing.codes.head <=
           3 * detail::tile_tokens * geometry.dim * geometry.packing.bits / 8;
  }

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
    const Index limit = workspace_per_thread * threads;
    scratch_bytes_ = detail::Scratch(problem_, nullptr).bytes;
    partials_start_ = detail::checked_product(scratch_bytes_, threads);
    problem_.schedule.share_jobs(threads,
                                 detail::greater(0, limit - partials_start_) / row_bytes());
    const Index bytes = partials_start_ + problem_.schedule.partial_rows() * row_bytes();
    if (bytes > workspace_.bytes()) {
      const Index doubled = detail::lesser(2 * workspace_.bytes(), limit);
      workspace_ = detail::Memory(detail::greater(bytes, doubled), detail::Paging::small);
    }
    progress_.reset(threads, problem_.schedule.jobs() * problem_.schedule.heads());
  }

  Index row_bytes() const {
    return detail::Softmax::row_floats(problem_.values.body.dim()) * Index{sizeof(float)};
  }

  void share_band(const detail::Worker& worker, const detail::Split& split) {
    const detail::Job& job = *split.job;
    const auto partial = [&](Index index) {
      const Index row =
          job.first_partial + (split.head * job.splits + index * split.heads) * job.rows;
      return detail::Softmax(
          reinterpret_cast<float*>(workspace_.data() + partials_start_ + row * row_bytes()),
          split.rows(), problem_.values.body.dim());
    };
    worker.attend(split, partial(split.index));
    // Whoever finishes last merges, always in the same order.
    if (!progress_.finishes_band(problem_.schedule.head_number(split), job.splits)) return;
    for (Index index = 1; index < job.splits; ++index) {
      detail::kernels().merge(partial(0), partial(index));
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
