// What a plan has checked and chosen, and all its threads share.
#pragma once

#include <kvattn/attention/check_options.hpp>
#include <kvattn/attention/near_past.hpp>
#include <kvattn/attention/prefetch.hpp>
#include <kvattn/attention/schedule.hpp>
#include <kvattn/attention/tile_reader.hpp>
#include <kvattn/core/executor.hpp>

#include <new>

namespace kvattn::detail::inline KVATTN_ABI {

/// The readers for the runs of one side. Only the body's kernels may need prepared queries.
struct SideReaders {
  TileReader body;
  TileReader exact;  // if the side has exact runs

  /// Constructs the readers in place: they are large, and copying them would slow a small call.
  void reset(const StoreView& store, Side side, Arithmetic mode) {
    new (&body) TileReader(store, side, mode);
    if (store.has_exact_tokens()) new (&exact) TileReader(exact_store(store, nullptr), side, mode);
  }
};

/// Whether a call's tokens are in the cache, or will be before its work is scheduled.
enum class Stage { appended, before_append };

struct Problem {
  ConstRows queries = {};
  Rows outputs = {};
  Options options = {};
  float scale = 0;        // times log2(e)
  bool has_bias = false;  // in some request
  SideReaders keys;
  SideReaders values;
  Buffer<CheckedRequest> requests;
  Schedule schedule;
  PrefetchPlan prefetch;

  /// The floats in each row of a `Softmax`.
  Index state_floats() const { return Softmax::row_floats(values.body.row_floats()); }

  /// Checks `queries`, `outputs` and `options` against a view and a batch, and sets all
  /// but the schedule and the prefetches.
  void check(const CacheView& view, Batch batch, Stage stage) {
    check_view(view);
    const Index rows = count_rows(batch);
    const Index heads = view.keys.heads;
    if (queries.heads < 1 || queries.heads % heads != 0) {
      fail({"queries have ", queries.heads, " heads; that must be a positive multiple of ", heads,
            ", the number of KV heads"});
    }
    check_rows("queries", queries, rows, queries.heads, view.keys.dim());
    check_output_rows("outputs", outputs, rows, queries.heads, view.values.dim());
    scale = check_options(options, queries, view.values.is_shared_with_keys()) * log2_e;
    keys.reset(view.keys, Side::keys, options.arithmetic);
    values.reset(view.values, Side::values, options.arithmetic);
    check_requests(view, batch, stage);
  }

  /// Sets the rest, for the queries that are due. Returns how many `threads` are worth waking.
  int plan(const CacheView& view, int threads) {
    const Index heads = view.keys.heads;
    schedule.reset(heads, queries.heads / heads, job_sizes());
    for (const CheckedRequest& request : requests.span()) schedule.add(request);
    const Index least_pairs = ceil_div(least_products, heads * (queries.dim + outputs.dim));
    threads = useful_threads(threads, schedule.splits(), 1);
    threads = useful_threads(threads, schedule.totals().pairs, least_pairs);
    prefetch.reset(view.keys, view.values, schedule.totals().tokens, options.prefetch);
    // The heads of a band share the fixed costs of a small call, and read near memory in one sweep.
    const bool is_near = has_near_heads(view.keys) || has_near_heads(view.values);
    if (prefetch.empty() || is_near) schedule.join_heads(threads);
    return threads;
  }

 private:
  static constexpr Index least_products = 32768;  // for each thread

  /// Whether the next head's tile starts about where this head's ends, or sooner, as in a page.
  static bool has_near_heads(const StoreView& store) {
    const Index tile_bytes = tile_tokens * store.geometry().dim * store.info->packing.bits / 8;
    return store.addressing.codes.head <= 3 * tile_bytes;
  }

  JobSizes job_sizes() const {
    JobSizes sizes{lesser(keys.body.job_rows(), values.body.job_rows())};
    for (const TileReader* const reader : {&keys.body, &values.body}) {
      if (!reader->packs()) continue;
      sizes.least_wide_rows = lesser(sizes.least_wide_rows, reader->least_wide_rows());
      sizes.wide_rows = reader->wide().job_rows(queries.dim + outputs.dim);
    }
    return sizes;
  }

  void check_requests(const CacheView& view, Batch batch, Stage stage) {
    requests.reset(std::ssize(batch));
    Visibility visibility = Visibility::of(options, view.owner.retention);
    Index nodes = 0;
    for (const Request& request : batch) nodes += std::ssize(request.parents);
    nodes_.reset(nodes);
    Index row = 0;
    has_bias = false;
    for (const Request& request : batch) {
      visibility.nodes =
          request.parents.empty() ? nullptr : add_tree(nodes_, request.parents, request.queries);
      SequenceMap sequence = find_sequence(view, request.sequence);
      if (stage == Stage::before_append) sequence.extent.length += request.queries;
      CheckedRequest& checked = requests.add(
          check_request(view, request, sequence, row, queries.heads, visibility, options.causal));
      if (stage == Stage::appended && has_tails(view) && !options.accept_coded_past &&
          (request.causal.value_or(options.causal) || visibility.is_tree())) {
        choose_near_past(view, checked);
      }
      row += request.queries;
      has_bias = has_bias || request.bias.array.data != nullptr;
    }
    if (batch.size() > 1) check_weights_apart(batch);
  }

  Buffer<TreeNode> nodes_;  // of all requests
};

}  // namespace kvattn::detail::inline KVATTN_ABI
