// Sampled values: what stays exact, what is not read, and how the error averages out.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <numeric>

#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr float test_share = 0.024F;

/// The first token and a few others have most of the weight, and the rest a tenth to a fifth.
struct PeakedLayer {
  Tokens tokens;
  Tensor queries;

  PeakedLayer(Index length, const Shape& shape, Index query_heads, Index count = 1) {
    Random random(1);
    tokens = random.tokens(length, shape);
    queries = random.tensor(count, query_heads, shape.key_dim);
    detail::add_value_means(tokens);
    const float root = std::sqrt(static_cast<float>(shape.key_dim));
    detail::change_each(queries, [&](float& x, Index d) { x = d == 0 ? root : x; });
    for (Index i = 0; i < length * shape.heads; ++i) {
      const bool is_heavy = random.between(0, 300) == 0;
      const float score = is_heavy ? 6 : 0;
      tokens.keys.at(i / shape.heads, i % shape.heads, 0) = i < shape.heads ? 10 : score;
    }
  }

  Tensor attend_to(const CacheView& view, Options options, Request request = {},
                   detail::ExecutorRef executor = {}) const {
    Tensor outputs(queries.tokens, queries.heads, tokens.values.dim);
    request.queries = queries.tokens;
    options.accept_coded_past = true;
    attend(view, {request}, queries, outputs, options, executor);
    return outputs;
  }
};

/// It must sample, be near the dense result, keep the lse, and have the same bits on any threads.
void expect_sampled(const PeakedLayer& layer, const CacheView& view, Options options = {},
                    const Request& request = {}) {
  std::vector<float> lse(to_size(layer.queries.tokens * layer.queries.heads));
  options.lse = lse;
  const Tensor dense = layer.attend_to(view, options, request);
  const std::vector<float> dense_lse = lse;
  options.sample_below = test_share;
  const Tensor sampled = layer.attend_to(view, options, request);
  EXPECT_GT(distance_of(sampled, dense), 5e-4);
  EXPECT_LT(distance_of(sampled, dense), 2e-2);
  for (std::size_t i = 0; i < lse.size(); ++i) EXPECT_NEAR(lse[i], dense_lse[i], 1e-5);
  EXPECT_EQ(layer.attend_to(view, options, request, Threads{5}).bits(), sampled.bits());
}

TEST(Sampling, WorksInEveryStore) {
  const Shape shape{3, 32};
  const PeakedLayer layer(2251, shape, 6);
  std::vector<StoreChoice> all = stores();
  all.insert(all.end(), std::begin(compact_stores), std::end(compact_stores));
  for (const StoreChoice& store : all) {
    SCOPED_TRACE(store.name());
    const bool is_by_channel = store.format.precision == Precision::u4;
    const StoreChoice keys = is_by_channel ? StoreChoice{U8<ByChannel>::format} : store;
    AnyDenseCache dense = make_cache(keys, store, shape, {1, 2251, false});
    append(dense, 0, layer.tokens);
    expect_sampled(layer, dense.view());
    AnyPagedCache paged = paged_maker(keys, store, 64)(shape, 1, 2251);
    append(paged, 0, layer.tokens);
    EXPECT_EQ(layer.attend_to(paged.view(), {.sample_below = test_share}).bits(),
              layer.attend_to(dense.view(), {.sample_below = test_share}).bits());
  }
}

TEST(Sampling, WorksWithEveryRule) {
  const Shape shape{2, 32};
  const PeakedLayer layer(3000, shape, 4, 3);
  DenseCache<Store<F16>> cache(shape, {1, 3000});
  append(cache, 0, layer.tokens);
  const float each[] = {1e-4F, 2e-4F, 0.5F, 1e-3F};
  const float sinks[] = {9, 1, -3, detail::minus_infinity};
  expect_sampled(layer, cache.view(), {.window = 1501, .keep_first = 5});
  expect_sampled(layer, cache.view(), {.causal = false, .softcap = 30}, {.end_key = 2503});
  expect_sampled(layer, cache.view(), {.alibi_slopes = each, .sinks = sinks});
  DenseCache<Store<U8<32>>> bytes(shape, {1, 3000});
  const PeakedLayer wide(3000, shape, 16);
  append(bytes, 0, wide.tokens);
  expect_sampled(wide, bytes.view(), {.arithmetic = Arithmetic::relaxed});
  const Index parents[] = {-1, -1, 0};
  expect_sampled(layer, cache.view(), {}, {.parents = parents});
  const auto shown = std::make_unique<bool[]>(9000);  // each query has other tiles
  for (Index i = 0; i < 9000; ++i) {
    shown[to_size(i)] = i % 3000 < 64 || i % 3000 / 64 % 3 == i / 3000;
  }
  expect_sampled(layer, cache.view(), {}, {.bias = bias(shown.get(), 3, 1, 3000)});

  const Index heads[] = {3};
  std::vector<float> dense(9000);
  std::vector<float> weights(9000);
  layer.attend_to(cache.view(), {}, {.weights = {dense, heads, 3000}});
  expect_sampled(layer, cache.view(), {}, {.weights = {weights, heads, 3000}});
  for (std::size_t i = 0; i < dense.size(); ++i) ASSERT_NEAR(weights[i], dense[i], 1e-5 * dense[i]);
}

TEST(Sampling, KeepsTheShareOfManySmallWeights) {
  PeakedLayer layer(4000, {1, 32}, 4);
  for (Index t = 0; t < 4000; ++t) {
    layer.tokens.values.at(t, 0, 0) = 1;
    layer.tokens.keys.at(t, 0, 0) = t == 0 ? 10 : 0;
    layer.tokens.values.at(t, 0, 1) = t < 16 || t >= 3904 ? 0 : 1;
  }
  DenseCache<Store<F32>> cache({1, 32}, {1, 4000});
  append(cache, 0, layer.tokens);
  const Tensor dense = layer.attend_to(cache.view(), {});
  const Tensor sampled = layer.attend_to(cache.view(), {.sample_below = 0.05F});
  EXPECT_GT(distance_of(sampled, dense), 1e-3);
  for (Index head = 0; head < 4; ++head) {
    EXPECT_NEAR(sampled.at(0, head, 0), 1, 1e-5);
    EXPECT_NEAR(sampled.at(0, head, 1), dense.at(0, head, 1), 1e-5);
  }
}

TEST(Sampling, ErrorsAverageOutOverPositionsAndDifferBetweenHeads) {
  PeakedLayer layer(3000, {2, 32}, 2);
  for (Tensor* const each : {&layer.tokens.keys, &layer.tokens.values, &layer.queries}) {
    for (Index t = 0; t < each->tokens; ++t) {
      std::ranges::copy(each->row(t, 0), each->row(t, 1).begin());
    }
  }
  DenseCache<Store<F32>> cache({2, 32}, {1, 3000});
  append(cache, 0, layer.tokens);
  const Tensor dense = layer.attend_to(cache.view(), {});
  Tensor mean(1, 2, 32);
  double error = 0;
  Index alike = 0;
  for (Index step = 0; step < 100; ++step) {
    const Tensor own =
        layer.attend_to(cache.view(), {.sample_below = test_share}, {.position = 3000 + step});
    for (std::size_t i = 0; i < own.data.size(); ++i) mean.data[i] += own.data[i] / 100;
    error += distance_of(own, dense) / 100;
    alike += std::ranges::equal(own.row(0, 0), own.row(0, 1)) ? 1 : 0;
  }
  EXPECT_LT(distance_of(mean, dense), error / 4);
  EXPECT_EQ(alike, 0);
}

/// The first head's light weight is all in one token. The second's is spread, and draws other
/// blocks.
TEST(Sampling, AFaintTokenKeepsItsWeightBesideAnotherHead) {
  PeakedLayer layer(4096, {1, 16}, 2);
  for (Tensor* const each : {&layer.tokens.keys, &layer.tokens.values, &layer.queries}) {
    std::ranges::fill(each->data, 0.0F);
  }
  layer.queries.at(0, 0, 0) = layer.queries.at(0, 1, 1) = 4;
  layer.tokens.keys.at(0, 0, 0) = 20;
  layer.tokens.keys.at(0, 0, 1) = 9;
  layer.tokens.keys.at(1500, 0, 0) = 20 + std::log(0.001F);
  layer.tokens.values.at(1500, 0, 0) = 1;
  DenseCache<Store<F32>> cache({1, 16}, {1, 4096});
  append(cache, 0, layer.tokens);
  for (Index position = 4096; position < 4116; ++position) {
    const Tensor sampled =
        layer.attend_to(cache.view(), {.sample_below = test_share}, {.position = position});
    EXPECT_NEAR(sampled.at(0, 0, 0), 0.001, 2e-6);
  }
}

TEST(Sampling, LeavesAPromptDenseThoughItIsNotPacked) {
  for (const Index queries : {32, 33}) {
    const PeakedLayer layer(3000, {2, 32}, 2, queries);
    DenseCache<Store<F32>> cache({2, 32}, {1, 3000});
    append(cache, 0, layer.tokens);
    EXPECT_EQ(layer.attend_to(cache.view(), {.sample_below = test_share}).bits() ==
                  layer.attend_to(cache.view(), {}).bits(),
              queries == 33);
  }
}

/// A NaN in a value shows whether it was read.
TEST(Sampling, ReadsFewValuesButEveryHeavyOneAndNoHiddenOne) {
  PeakedLayer layer(4096, {1, 256}, 1);
  const auto view = [&] {
    using Plain = Order<0, 1, 2, 3>;
    return CacheView{store_view<F32, Plain>(layer.tokens.keys.data.data(), {1, 4096, 1, 256}),
                     store_view<F32, Plain>(layer.tokens.values.data.data(), {1, 4096, 1, 256})};
  };
  const Tensor clean = layer.tokens.values;
  for (Index t = 0; t < 4096; ++t) layer.tokens.values.at(t, 0, t / 16) = detail::spoiled_score;
  const Tensor outputs = layer.attend_to(view(), {.sample_below = test_share});
  EXPECT_LT(std::ranges::count_if(outputs.data, [](float x) { return std::isnan(x); }), 64);
  const Index heads[] = {0};
  std::vector<float> weights(4096);
  layer.attend_to(view(), {}, {.weights = {weights, heads, 4096}});
  for (Index block = 0; block < 256; ++block) {
    const auto first = weights.begin() + 16 * block;
    if (std::accumulate(first, first + 16, 0.0F) < test_share && block < 248) continue;
    EXPECT_TRUE(std::isnan(outputs.at(0, 0, block))) << block;
  }

  layer.tokens.values = clean;
  const auto shown = std::make_unique<bool[]>(4096);
  for (Index t = 0; t < 4096; ++t) {
    shown[to_size(t)] = t % 7 != 3;
    if (t % 7 == 3) layer.tokens.values.at(t, 0, 5) = detail::spoiled_score;
  }
  expect_sampled(layer, view(), {}, {.bias = bias(shown.get(), 1, 1, 4096)});
}

TEST(Sampling, TakesListedTokens) {
  const PeakedLayer layer(3000, {2, 32}, 4);
  DenseCache<Store<F16, Order<0, 1, 2, 3>>> cache({2, 32}, {1, 3000});
  append(cache, 0, layer.tokens);
  std::vector<std::int32_t> tokens;
  for (std::int32_t t = 0; t < 3000; ++t) {
    if (t < 700 || t > 1500 || t % 3 == 0) tokens.push_back(t);
  }
  const detail::ListedSequence listed[] = {{0, tokens}};
  CacheView view = cache.view();
  view.owner.listed = listed;
  expect_sampled(layer, view);
}

TEST(Sampling, IsDenseWhereItCannotGainAndTheSameInABatch) {
  const PeakedLayer layer(2000, {1, 32}, 2);
  DenseCache<Store<F32, Order<0, 2, 1, 3>>> cache({1, 32}, {2, 2000});
  append(cache, 0, layer.tokens);
  append(cache, 1, layer.tokens.slice(0, 1000));
  const Options sampling{.scale = 0.17F, .sample_below = test_share};
  const Tensor brief = layer.attend_to(cache.view(), {.scale = 0.17F}, {1});
  EXPECT_EQ(layer.attend_to(cache.view(), sampling, {1}).bits(), brief.bits());
  CacheView latent = cache.view();
  latent.values = shared_with_keys(latent.keys, 32);
  EXPECT_EQ(layer.attend_to(latent, sampling).bits(),
            layer.attend_to(latent, {.scale = 0.17F}).bits());

  Tensor both = layer.queries;
  both.extend(layer.queries);
  Tensor outputs = both;
  Plan plan;
  plan.prepare(cache.view(), {{1}, {1}}, both, outputs, sampling);
  const long before = allocation_count();
  plan.prepare(cache.view(), {{1}, {0}}, both, outputs, sampling);
  plan.work(0, 1);
  EXPECT_EQ(allocation_count(), before);
  EXPECT_EQ(outputs.slice(0, 1).bits(), brief.bits());
  EXPECT_EQ(outputs.slice(1, 1).bits(), layer.attend_to(cache.view(), sampling).bits());
  for (const float bad : {-0.1F, 1.5F, detail::spoiled_score}) {
    expect_refused("options.sample_below",
                   [&] { layer.attend_to(cache.view(), {.sample_below = bad}); });
  }
}

}  // namespace
}  // namespace kvattn::tests
