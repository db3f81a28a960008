// What a plan has checked and chosen, and all its threads share.
#pragma once

#include <kvattn/attention/check_options.hpp>
#include <kvattn/attention/near_past.hpp>
#include <kvattn/attention/prefetch.hpp>
#include <kvattn/attention/schedule.hpp>
#include <kvattn/core/executor.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Whether a call's tokens are in the cache. If not, they will be before its work is scheduled, and
/// the sequences' lengths may count them already.
enum class Stage { appended, lengthened, before_append };

struct Problem {
  ConstRows queries = {};
  Rows outputs = {};
  Options options = {};
  float scale = 0;        // times log2(e)
  bool has_bias = false;  // in some request
  Recipes recipes;
  Buffer<CheckedRequest> requests;
  Schedule schedule;
  PrefetchPlan prefetch;

  /// The floats in each row of a `Softmax`.
  Index state_floats() const { return Softmax::row_floats(recipes.rows(Side::values).floats()); }

  /// Checks `queries`, `outputs` and `options` against a view and a batch, and sets all
  /// but the schedule and the prefetches.
  void check(const CacheView& view, Batch batch, Stage stage) {
    check_view(view);
    if (view.values.is_absent()) {
      fail({"the cache has no values to attend to; its keys are for select_keys and score_keys"});
    }
    const Index rows = count_rows(batch);
    const Index heads = view.keys.heads;
    if (queries.heads < 1 || queries.heads % heads != 0) {
      fail({"queries have ", queries.heads, " heads; that must be a positive multiple of ", heads,
            ", the number of KV heads"});
    }
    check_rows("queries", queries, rows, queries.heads, view.keys.dim());
    check_output_rows("outputs", outputs, rows, queries.heads, view.values.dim());
    scale = check_options(options, queries, view.values.is_shared_with_keys()) * log2_e;
    scale *= view.keys.gain();
    recipes.reset(view, options.arithmetic, queries.dim + outputs.dim);
    check_requests(view, batch, stage);
  }

  /// Sets the rest, for the queries that are due. Returns how many `threads` are worth waking.
  int plan(const CacheView& view, int threads) {
    const Index heads = view.keys.heads;
    const Index gqa_ratio = queries.heads / heads;
    schedule.reset(heads, gqa_ratio);
    recipes.choose(/*is_listed=*/false, 1);  // the first, for `kernel_name`
    for (CheckedRequest& request : std::span(requests.data(), to_size(requests.size()))) {
      request.recipe =
          &recipes.choose(request.has_listed_tiles(), request.queries_together() * gqa_ratio);
      request.may_sample = options.sample_below > 0 && request.queries <= most_sampled_queries &&
                           !request.recipe->is_matrix && !request.has_selection() &&
                           !view.values.is_shared_with_keys();
      schedule.add(request);
    }
    const Index least_pairs = ceil_div(least_products, heads * (queries.dim + outputs.dim));
    threads = useful_threads(threads, schedule.splits(), 1);
    threads = useful_threads(threads, schedule.totals().pairs, least_pairs);
    prefetch.reset(recipes, schedule.totals().tokens, schedule.totals().most_rows,
                   options.prefetch);
    schedule.join_heads(threads);
    return threads;
  }

  /// Of the recipe that all jobs have, or else of that for few rows. Empty without a plan.
  std::string kernel_name(Side side) const {
    if (recipes.all().empty()) return "";
    const Recipe* const common = schedule.common_recipe();
    const SideReaders& readers =
        (common != nullptr ? *common : recipes.all().front()).readers[side];
    const bool is_coarse = readers.coarse != nullptr && schedule.totals().has_coarse_job;
    return (is_coarse ? readers.coarse : readers.body)->name();
  }

  /// The last part of `check`. For an indexer, each key may stand for a `pool` of tokens.
  void check_requests(const CacheView& view, Batch batch, Stage stage, Index pool = 1) {
    requests.reset(std::ssize(batch));
    Visibility visibility = Visibility::of(options, view.owner.retention);
    visibility.pool = pool;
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
      CheckedRequest& checked = requests.add_made([&] {
        return check_request(view, request, sequence, row, queries.heads, visibility,
                             options.causal);
      });
      if (stage == Stage::appended && has_tails(view) && !options.accept_coded_past &&
          (request.causal.value_or(options.causal) || visibility.is_tree())) {
        choose_near_past(view, checked);
      }
      row += request.queries;
      has_bias = has_bias || request.bias.array.data != nullptr;
    }
    if (batch.size() > 1) check_weights_apart(batch);
  }

 private:
  static constexpr Index least_products = 32768;     // for each thread
  static constexpr Index most_sampled_queries = 32;  // more are a prompt

  Buffer<TreeNode> nodes_;  // of all requests
};

}  // namespace kvattn::detail::inline KVATTN_ABI
