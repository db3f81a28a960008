#include "common/inputs.hpp"

#include <kvattn/testing/accuracy.hpp>
#include <kvattn/testing/inputs.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvattn::bench {
namespace {

constexpr Index usual_key_period = 1021;
constexpr Index value_period = 1031;
constexpr Index pool_tokens = value_period + Inputs::chunk;
constexpr Index most_checked_queries = 16;
constexpr Index least_checked_rows = 16;

// Peaked scores.
constexpr float first_score = 10.6F;
constexpr float heavy_score = 6.5F;
constexpr Index tokens_for_each_heavy = 256;

Index pool_index(Index sequence, Index position, Index period) {
  return (sequence * 389 + position) % period;
}

/// Repeats the first tokens after the period, so that any chunk is contiguous.
void wrap(Tensor& pool, Index period) {
  const Index row = pool.heads * pool.dim;
  for (Index i = period * row; i < pool.tokens * row; ++i) {
    pool.data[detail::to_size(i)] = pool.data[detail::to_size(i - period * row)];
  }
}

/// One head of the rows that `token_at(position)` gives.
template <class TokenAt>
Tensor unroll(Index head, Index tokens, Index dim, TokenAt token_at) {
  Tensor result(tokens, 1, dim);
  for (Index t = 0; t < tokens; ++t) {
    const auto* const token = static_cast<const float*>(token_at(t).data);
    std::copy_n(token + head * dim, dim, result.row(t, 0).begin());
  }
  return result;
}

/// Scales how far its numbers lie from their mean, and gives them a new one.
void recenter(std::span<float> row, float spread, float mean) {
  const float old = std::reduce(row.begin(), row.end()) / static_cast<float>(row.size());
  for (float& x : row) x = (x - old) * spread + mean;
}

}  // namespace

Inputs::Inputs(const Workload& workload)
    : workload_(workload),
      sparse_(workload),
      key_period_(workload.sparsity.is_indexer ? workload.tokens : usual_key_period),
      sinks_(detail::to_size(workload.query_heads), 5) {
  detail::Random random(1);
  if (workload.sparsity.is_indexer) {
    pool_.keys = random.tensor(key_period_ + chunk, 1, workload.shape.key_dim);
  } else {
    pool_ = random.tokens(pool_tokens, workload.shape);
    wrap(pool_.values, value_period);
  }
  for (Index rows = 0; rows < least_checked_rows;) {
    query_sets_.push_back(random.tensor(workload.batch * workload.queries, workload.query_heads,
                                        workload.shape.key_dim));
    for (const Spot spot : spots()) {
      const Tensor checked = rows_at(queries(), spot);
      rows += checked.tokens * checked.heads;
    }
  }
  shape_scores();
  wrap(pool_.keys, key_period_);
}

/// A peak is the product of a key's mean and a query's, so that no channel is an outlier.
void Inputs::shape_scores() {
  if (workload_.scores == Spread::normal) return;
  const bool is_flat = workload_.scores == Spread::flat;
  for (Tensor& set : query_sets_) {
    for (Index i = 0; i < set.tokens * set.heads; ++i) {
      recenter(set.row(i / set.heads, i % set.heads), is_flat ? 0.01F : 1, is_flat ? 0 : 1);
    }
  }
  if (is_flat) return;
  Tensor& keys = pool_.keys;
  const float unit = 1 / std::sqrt(static_cast<float>(keys.dim));
  for (Index t = 0; t < key_period_; ++t) {
    for (Index head = 0; head < keys.heads; ++head) {
      const bool is_heavy = (t + 37 * head) % tokens_for_each_heavy == 100;
      recenter(keys.row(t, head), is_heavy ? 0.3F : 1, is_heavy ? heavy_score * unit : 0);
    }
  }
  first_keys_ = keys.slice(0, chunk);
  for (Index head = 0; head < keys.heads; ++head) {
    recenter(first_keys_.row(0, head), 0.1F, first_score * unit);
  }
}

Options Inputs::options(Index heads) const {
  Options result{.softcap = workload_.softcap, .arithmetic = workload_.arithmetic};
  result.accept_coded_past = true;  // a prompt's attention is timed apart from its append
  if (workload_.latent) result.scale = 1 / std::sqrt(static_cast<float>(workload_.shape.key_dim));
  if (workload_.window > 0) result.window = workload_.window;
  if (workload_.sinks) result.sinks = std::span(sinks_).first(detail::to_size(heads));
  return result;
}

Index Inputs::memory_for(const Workload& workload) {
  using detail::checked_product;
  const Index dims = workload.shape.key_dim + workload.shape.value_dim;
  const Index pools = checked_product(3 * pool_tokens, workload.shape.heads);
  const Index steps =
      checked_product(checked_product(workload.batch, workload.queries), 4 * workload.query_heads);
  return checked_product(pools + steps + 4 * workload.tokens, 4 * dims);
}

ConstRows Inputs::keys(Index sequence, Index first, Index count) const {
  const bool is_peaked = workload_.scores == Spread::peaked;
  const Tensor& keys = is_peaked && first == 0 ? first_keys_ : pool_.keys;
  return rows(keys.row(pool_index(is_peaked ? 0 : sequence, first, key_period_), 0).data(), count,
              keys.heads, keys.dim);
}

ConstRows Inputs::values(Index sequence, Index first, Index count) const {
  if (workload_.sparsity.is_indexer) return {};
  return rows(pool_.values.row(pool_index(sequence, first, value_period), 0).data(), count,
              pool_.values.heads, pool_.values.dim);
}

std::vector<Inputs::Spot> Inputs::spots() const {
  const Index heads = workload_.shape.heads;
  const Index all = workload_.batch * heads;
  const Index rows = workload_.query_heads / heads;
  const Index count = std::min(all, std::max<Index>(2, detail::ceil_div(least_checked_rows, rows)));
  std::vector<Spot> result;
  for (Index i = 0; i < count; ++i) {
    const Index index = i * (all - 1) / std::max<Index>(1, count - 1);
    result.push_back({index / heads, index % heads});
  }
  return result;
}

/// The last queries or outputs of a sequence, for the query heads of one KV head.
Tensor Inputs::rows_at(const Tensor& rows, Spot spot) const {
  const Index group = workload_.query_heads / workload_.shape.heads;
  Tensor result(std::min(workload_.queries, most_checked_queries), group, rows.dim);
  const Index first = (spot.sequence + 1) * workload_.queries - result.tokens;
  for (Index i = 0; i < result.tokens * group; ++i) {
    std::ranges::copy(rows.row(first + i / group, spot.head * group + i % group),
                      result.row(i / group, i % group).begin());
  }
  return result;
}

/// All the tokens of one head, as the formats keep them.
Tokens Inputs::stored_at(Spot spot, Format keys, Format values) const {
  const bool latent = workload_.latent;
  Tokens tokens{unroll(spot.head, workload_.tokens, pool_.keys.dim,
                       [&](Index t) { return this->keys(spot.sequence, t, 1); }),
                unroll(spot.head, workload_.tokens, pool_.values.dim,
                       [&](Index t) { return this->values(spot.sequence, t, 1); })};
  for (Index t = 0; latent && t < workload_.tokens; ++t) {
    std::copy_n(tokens.keys.row(t, 0).begin(), tokens.values.dim, tokens.values.row(t, 0).begin());
  }
  // The originals need no kernels, which a build may lack for f32.
  if (keys.precision == Precision::f32 && values.precision == Precision::f32) return tokens;
  const Layout layout = latent ? Order<0, 1, 2, 3>::layout : Tiled::layout;
  AnyDenseCache cache = make_cache({keys, layout}, {values, layout, latent},
                                   {1, workload_.shape.key_dim, workload_.shape.value_dim},
                                   {.capacity = workload_.tokens});
  cache.append(0, tokens.keys, latent ? ConstRows{} : tokens.values);
  cache.read(0, 0, tokens.keys, tokens.values);
  return tokens;
}

const std::vector<double>& Inputs::answers(Format keys, Format values) {
  std::vector<double>& result = answers_[detail::to_text(keys) + detail::to_text(values)];
  if (!result.empty()) return result;

  std::vector<std::vector<double>> by_set(query_sets_.size());
  for (const Spot spot : spots()) {
    const Tokens tokens = stored_at(spot, keys, values);
    const Request request{.selection = sparse_.selection(spot.sequence, spot.head)};
    for (std::size_t set = 0; set < by_set.size(); ++set) {
      const Tensor queries = rows_at(query_sets_[set], spot);
      const std::vector<double> part =
          detail::Reference(queries, tokens, options(queries.heads), request).outputs;
      by_set[set].insert(by_set[set].end(), part.begin(), part.end());
    }
  }
  for (const std::vector<double>& set : by_set) result.insert(result.end(), set.begin(), set.end());
  return result;
}

Errors Inputs::check(const std::vector<Tensor>& outputs, Format keys, Format values) {
  Tensor checked;
  for (const Tensor& set : outputs) {
    for (const Spot spot : spots()) checked.extend(rows_at(set, spot));
  }
  const auto first_of = [&](const std::vector<double>& all) {
    return std::vector<double>(all.begin(), all.begin() + std::ssize(checked.data));
  };
  detail::Accuracy accuracy;
  accuracy.add(checked.data, first_of(answers(F32::format, F32::format)),
               first_of(answers(keys, values)));
  return {accuracy.total.value(), accuracy.arithmetic.value(),
          accuracy.allowed(keys.precision, values.precision, workload_.arithmetic)};
}

}  // namespace kvattn::bench
