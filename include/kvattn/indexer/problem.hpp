// What an indexer's plan has checked, and all its threads share.
#pragma once

#include <kvattn/attention/problem.hpp>
#include <kvattn/indexer/options.hpp>
#include <kvattn/indexer/top_list.hpp>
#include <kvattn/view/shared_with_keys.hpp>

#include <atomic>

namespace kvattn::detail::inline KVATTN_ABI {

/// The first score that is NaN, of those that any thread has met.
class FirstNan {
 public:
  FirstNan() = default;
  FirstNan(FirstNan&& other) noexcept : place_(other.place_.load()) {}
  FirstNan& operator=(FirstNan&& other) noexcept {
    place_ = other.place_.load();
    return *this;
  }

  void note(Index row, Index key) {
    const Index own = lesser(row, INT32_MAX) << 32 | lesser(key, INT32_MAX);
    for (Index first = place_; own < first && !place_.compare_exchange_weak(first, own);) {
    }
  }

  /// Throws if there is one.
  void check() const {
    if (place_ == INT64_MAX) return;
    fail({"the query in row ", place_ >> 32, " has a score of NaN for key ", place_ & INT32_MAX,
          "; the key, the query, its weights and their products must be finite, and the bias must ",
          "not be NaN"});
  }

 private:
  std::atomic<Index> place_ = INT64_MAX;
};

/// Its `Problem` is attention's, over keys without values. So an indexer has attention's schedule
/// and pipeline too, and a `TopList` in the place of the softmax.
struct IndexerProblem : Problem {
  std::span<const float> head_weights = {};
  IndexerOptions indexer = {};
  Index pool = 1;
  bool selects = false;  // the `top`, or else it writes the `scores`
  TopKeys top = {};
  Rows scores = {};
  Index list_size = 0;  // the entries that a list keeps: those chosen, if there can be as many
  mutable FirstNan first_nan;

  /// The entries of a list that are chosen by their scores.
  Index chosen() const { return top.count - (top.unfinished ? 1 : 0); }
  /// The memory of a query's lists.
  Index query_words() const { return indexer.lists * TopList::words_for(list_size); }

  /// Checks the fields that are above, and `queries`. Returns the view without its values.
  CacheView check(CacheView view, Batch batch) {
    if (view.keys.kernels != nullptr) view.values = no_values(view.keys);
    check_view(view);
    if (view.keys.heads != 1) {
      fail({"the index keys have ", view.keys.heads, " heads; they must have one"});
    }
    const Index rows = count_rows(batch);
    check_queries(view, rows);
    check_pool(view);
    if (selects) check_top(rows);
    first_nan = {};
    options = {.causal = indexer.causal, .prefetch = indexer.prefetch};
    scale = indexer.scale * view.keys.gain();
    list_size = selects ? chosen() : 0;
    recipes.reset_for_indexer(view, indexer.arithmetic, queries.heads,
                              selects ? most_job_words / query_words() : largest_size);
    own_requests_.reset(std::ssize(batch));
    for (const Request& request : batch) own_requests_.add(for_indexer(view, request));
    check_requests(view, own_requests_.span(), Stage::appended, pool);
    check_reach(rows);
    Index room = 0;
    for (const CheckedRequest& request : requests.span()) {
      room = greater(room, request.sequence.room);
    }
    list_size = lesser(list_size, ceil_div(room, top.block));  // after the jobs' size was set
    return view;
  }

 private:
  /// The lists of a job stay in the second-level cache, if one query's do.
  static constexpr Index most_job_words = Index{1} << 17;
  static constexpr Index most_count = Index{1} << 28;

  void check_queries(const CacheView& view, Index rows) const {
    check_range("the number of query heads", queries.heads, 1);
    check_rows("queries", queries, rows, queries.heads, view.keys.dim());
    check_number("options.scale", indexer.scale, -1e38F, 1e38F);
    check_range("options.lists", indexer.lists, 1);
    if (queries.heads % indexer.lists != 0) {
      fail({"queries have ", queries.heads, " heads; that must be a multiple of ", indexer.lists,
            ", options.lists"});
    }
    const Index all = checked_product(rows, queries.heads);
    if (head_weights.empty() || std::ssize(head_weights) == all) return;
    fail({"there are ", head_weights.size(), " head weights; there must be ", all,
          ", one for each head of each query, or none"});
  }

  void check_pool(const CacheView& view) {
    const Index own = view.owner.pool;
    pool = indexer.pool.value_or(own);
    check_range("options.pool", pool, 1, INT32_MAX);
    if (own > 1 && pool != own) {
      fail({"options.pool is ", pool, ", but the layer's is ", own, "; leave it out"});
    }
    if (pool > 1 && view.owner.retention.window > 0) {
      fail({"options.pool is ", pool, "; pooled keys cannot be in a cache with a window"});
    }
  }

  void check_top(Index rows) const {
    check_range("top.count", top.count, 1, most_count);
    check_range("top.block", top.block, 1, INT32_MAX);
    check_range("top.keep_first", top.keep_first, 0, chosen());
    check_range("top.keep_last, beside top.keep_first,", top.keep_last, 0,
                chosen() - top.keep_first);
    if (top.unfinished && pool == 1) fail({"top.unfinished is true; that needs a pool above 1"});
    const Index each = checked_product(indexer.lists, top.count);
    check_range("options.lists times top.count", each, 1, most_count);
    if (std::ssize(top.entries) == checked_product(rows, each)) return;
    fail({"the size of top.entries is ", top.entries.size(), "; it must be ", rows * each,
          ", which is queries times options.lists times top.count"});
  }

  /// Without what only attention reads, and with a position if its keys are pooled.
  Request for_indexer(const CacheView& view, Request request) const {
    request.selection = {};
    request.weights = {};
    if (request.bias.array.heads > 1) {
      fail({"the bias is for ", request.bias.array.heads, " heads; an indexer's must be for 1"});
    }
    if (!request.parents.empty() && (pool > 1 || top.block > 1)) {
      fail({"with a pool or a block, queries cannot be a tree, as its branches would share those"});
    }
    if (top.unfinished && !request.causal.value_or(indexer.causal)) {
      fail({"top.unfinished is true; that needs causal requests"});
    }
    if (pool == 1 || request.position || request.queries == 0) return request;
    if (view.owner.pool == 1) {
      fail({"the request for sequence ", request.sequence, " has no position; with a pool, it ",
            "must have that of its first query, in tokens"});
    }
    request.position = view.owner.sequences.find(request.sequence).extent.length - request.queries;
    return request;
  }

  /// Whether the outputs can tell of every key that is seen.
  void check_reach(Index rows) const {
    Index keys = 0;
    for (const CheckedRequest& request : requests.span()) {
      if (request.queries == 0) continue;
      const Visibility& visibility = request.visibility;
      const VisibleKeys visible = visibility.to_any({0, request.queries});
      if (!visible.empty()) keys = greater(keys, visible.hull().end);
      if (top.unfinished) keys = greater(keys, (visibility.position + request.queries) / pool + 1);
    }
    if (selects) return check_range("the number of keys to select from", keys, 0, INT32_MAX);
    if (scores.dim < keys) {
      fail({"the scores have ", scores.dim, " keys; they must have ", keys,
            " to reach the last visible one"});
    }
    if (scores.dim > 0) check_output_rows("scores", scores, rows, indexer.lists, scores.dim);
  }

  Buffer<Request> own_requests_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
