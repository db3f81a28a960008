// Caches of index keys, and an indexer in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/subjects.hpp"

namespace kvattn::tests {

inline constexpr double hidden_key = -std::numeric_limits<double>::infinity();

inline CacheConfig index_config(const StoreChoice& store) {
  return detail::to_config({store.spec(), store.spec().absent()});
}

inline AnyDenseCache index_cache(const StoreChoice& store, const Tensor& keys) {
  AnyDenseCache cache = make_dense_cache(index_config(store), {1, keys.dim},
                                         {1, detail::greater(1, keys.tokens), false});
  cache.append(0, keys);
  return cache;
}

inline Tensor stored_keys(const CacheView& view, Index sequence, Index length) {
  Tensor keys(length, 1, view.keys.dim());
  read(view, sequence, 0, keys);
  return keys;
}

/// One request's call, without its cache.
struct IndexerCall {
  Tensor queries;
  std::vector<float> weights = {};
  Request request = {};
  IndexerOptions options = {};
  TopKeys top = {};  // without entries

  Index lists() const { return queries.tokens * options.lists; }

  Tensor scores(const CacheView& view, Index keys, detail::ExecutorRef executor = {}) const {
    Tensor all(queries.tokens, options.lists, keys, 1e30F);
    score_keys(view, {whole_request()}, queries, weights, all, options, executor);
    return all;
  }

  std::vector<std::int32_t> select(const CacheView& view, detail::ExecutorRef executor = {}) const {
    std::vector<std::int32_t> entries(to_size(lists() * top.count), -7);
    TopKeys own = top;
    own.entries = entries;
    select_keys(view, {whole_request()}, queries, weights, own, options, executor);
    return entries;
  }

  Request whole_request() const {
    Request whole = request;
    whole.queries = queries.tokens;
    return whole;
  }

  Index position(Index query, Index keys) const {
    return request.position.value_or(keys - queries.tokens) + query;
  }

  /// The keys that a query sees, but for its bias.
  detail::Range visible(Index query, Index keys) const {
    Index end = std::min(keys, request.end_key.value_or(keys));
    if (options.causal) end = std::min(end, (position(query, keys) + 1) / options.pool.value_or(1));
    return {request.first_key, end};
  }

  /// The scores of one list. `bias` is [query][key], or empty.
  std::vector<double> reference(const Tensor& keys, Index list,
                                std::span<const float> bias = {}) const {
    const Index query = list / options.lists;
    const Index heads = queries.heads / options.lists;
    const detail::Range seen = visible(query, keys.tokens);
    std::vector<double> all(to_size(keys.tokens), hidden_key);
    for (Index key = seen.first; key < seen.end; ++key) {
      double sum = bias.empty() ? 0 : bias[to_size(query * keys.tokens + key)];
      for (Index row = list * heads; row < (list + 1) * heads; ++row) {
        const float* const own = &queries.data[to_size(row * keys.dim)];
        const float* const other = keys.row(key, 0).data();
        double product = 0;
        for (Index d = 0; d < keys.dim; ++d) product += double{own[d]} * other[d];
        product *= options.scale;
        if (options.relu) product = std::max(product, 0.0);
        sum += (weights.empty() ? 1 : weights[to_size(row)]) * product;
      }
      all[to_size(key)] = sum;
    }
    return all;
  }

  /// What `select` must give a list that has these scores, by sorting them all.
  std::vector<std::int32_t> best_of(const std::vector<double>& all, Index list) const {
    const Index keys = std::ssize(all);
    const detail::Range seen = visible(list / options.lists, keys);
    std::vector<std::pair<double, std::int32_t>> ranked;
    for (Index entry = 0; entry * top.block < keys; ++entry) {
      const auto first = all.begin() + entry * top.block;
      double score = *std::max_element(first, first + std::min(top.block, all.end() - first));
      if (score == hidden_key) continue;
      if (entry < seen.first / top.block + top.keep_first ||
          entry > (seen.end - 1) / top.block - top.keep_last) {
        score = -hidden_key;
      }
      ranked.emplace_back(-score, entry);
    }
    std::sort(ranked.begin(), ranked.end());
    ranked.resize(std::min(ranked.size(), to_size(top.count - (top.unfinished ? 1 : 0))));
    std::vector<std::int32_t> entries;
    entries.reserve(to_size(top.count));
    for (const auto& each : ranked) entries.push_back(each.second);
    const Index tokens = position(list / options.lists, keys) + 1;
    if (top.unfinished && tokens % *options.pool != 0) {
      entries.push_back(static_cast<std::int32_t>(tokens / *options.pool / top.block));
    }
    std::sort(entries.begin(), entries.end());
    entries.erase(std::unique(entries.begin(), entries.end()), entries.end());
    entries.resize(to_size(top.count), -1);
    return entries;
  }

  /// The same for all lists, from scores as `scores` gives them.
  std::vector<std::int32_t> best_of(const Tensor& all) const {
    std::vector<std::int32_t> entries;
    for (Index list = 0; list < lists(); ++list) {
      const auto own = all.row(list / options.lists, list % options.lists);
      for (const std::int32_t entry : best_of({own.begin(), own.end()}, list)) {
        entries.push_back(entry);
      }
    }
    return entries;
  }
};

inline IndexerCall random_call(Random& random, Index queries, Index heads, Index dim) {
  return {random.tensor(queries, heads, dim), random.tensor(queries, heads, 1).data};
}

}  // namespace kvattn::tests
