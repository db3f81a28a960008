// The indexer on each instruction set's kernels: its scores, its choice, and numbers that are none.
#include <kvattn/kvattn.hpp>

#include "indexer/support.hpp"

namespace kvattn::tests {
namespace {

/// The root of the mean squared error over that of the scores. Hidden keys must agree exactly.
double error_of(const IndexerCall& call, const Tensor& scores, const Tensor& keys,
                std::span<const float> bias = {}) {
  double errors = 0;
  double squares = 1e-30;
  for (Index list = 0; list < call.lists(); ++list) {
    const std::vector<double> expected = call.reference(keys, list, bias);
    const auto own = scores.row(list / scores.heads, list % scores.heads);
    for (std::size_t key = 0; key < own.size(); ++key) {
      if (key >= expected.size() || expected[key] == hidden_key) {
        if (own[key] != hidden_key) return 1;
        continue;
      }
      errors += (own[key] - expected[key]) * (own[key] - expected[key]);
      squares += expected[key] * expected[key];
    }
  }
  return std::sqrt(errors / squares);
}

/// As the manual states them.
double most_error(Precision precision, Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::exact) return 1e-6;
  if (per_cell(precision) == 2) return 2e-2;
  if (arithmetic == Arithmetic::relaxed || precision == Precision::bf16) return 5e-3;
  return precision == Precision::f32 ? 1e-6 : 1e-3;
}

TEST(IndexerScores, AreFloat64sInEveryStore) {
  Random random(1);
  const Tensor keys = random.tensor(150, 1, 64);
  for (const StoreChoice& store : stores()) {
    const AnyDenseCache cache = index_cache(store, keys);
    const Tensor stored = stored_keys(cache.view(), 0, keys.tokens);
    for (const auto& [queries, heads] : {std::pair(1, 1), {1, 5}, {1, 32}, {3, 70}}) {
      IndexerCall call = random_call(random, queries, heads, 64);
      for (const auto arithmetic : {Arithmetic::fast, Arithmetic::exact, Arithmetic::relaxed}) {
        call.options = {.scale = 0.125F, .arithmetic = arithmetic};
        EXPECT_LT(error_of(call, call.scores(cache.view(), 170), stored),
                  most_error(store.format.precision, arithmetic))
            << store.name() << ", " << heads << " heads, " << static_cast<int>(arithmetic);
      }
    }
  }
}

/// With every option and limit, on keys of which many are equal.
struct RandomCase {
  Random random;
  Index dim = random.between(0, 3) == 0 ? 32 : 2 * random.between(1, 20);
  Index length = random.between(0, 3) == 0 ? random.between(1, 70) : random.between(200, 1500);
  StoreChoice store = random_store(random, dim);
  Tensor keys = random.tensor(length, 1, dim);
  IndexerCall call;
  std::vector<float> bias;

  explicit RandomCase(std::uint64_t seed) : random(seed) {
    for (Index key = 20; seed % 3 == 0 && key < length; ++key) {
      std::ranges::copy(keys.row(random.between(0, 19), 0), keys.row(key, 0).begin());
    }
    const Index lists = sometimes() ? random.between(2, 3) : 1;
    const Index queries = std::min(length, sometimes() ? random.between(2, 80) : 1);
    call = random_call(random, queries, lists * random.between(1, queries > 8 ? 4 : 40), dim);
    if (sometimes()) call.weights.clear();
    call.options = {.causal = !sometimes(), .lists = lists, .relu = !sometimes()};
    call.top = {.count = random.between(3, sometimes() ? 400 : 12),
                .block = sometimes() ? random.between(2, 200) : 1,
                .keep_first = random.between(0, 1),
                .keep_last = random.between(0, 1)};
    if (sometimes()) call.request.first_key = random.between(0, length);
    if (sometimes()) call.request.end_key = random.between(call.request.first_key, length + 9);
    if (sometimes()) {
      call.options.pool = random.between(2, 16);
      call.request.position = random.between(0, length * *call.options.pool);
      call.top.unfinished = call.options.causal && sometimes();
    }
    if (sometimes()) add_bias();
  }

  bool sometimes() { return random.between(0, 2) == 0; }

  /// It hides whole tiles too.
  void add_bias() {
    bias = random.tensor(call.queries.tokens, 1, length).data;
    for (Index i = 0; i < std::ssize(bias); ++i) {
      if (i % length / 150 % 2 == 1 || sometimes()) bias[to_size(i)] = detail::minus_infinity;
    }
    call.request.bias = kvattn::bias(bias.data(), call.queries.tokens, 1, length);
  }
};

TEST(IndexerChoice, IsTheBestOfTheScoresOnAnyThreads) {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    RandomCase each(seed);
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << each.store.name());
    IndexerCall& call = each.call;
    const AnyDenseCache cache = index_cache(each.store, each.keys);
    const Tensor scores = call.scores(cache.view(), each.length);
    const Threads threads{static_cast<int>(2 + seed % 4)};
    ASSERT_EQ(call.scores(cache.view(), each.length, threads).bits(), scores.bits());
    const std::vector<std::int32_t> expected = call.best_of(scores);
    ASSERT_EQ(call.select(cache.view()), expected);
    ASSERT_EQ(call.select(cache.view(), threads), expected);
    call.options.arithmetic = Arithmetic::exact;
    ASSERT_LT(error_of(call, call.scores(cache.view(), each.length + 70, threads),
                       stored_keys(cache.view(), 0, each.length), each.bias),
              1e-5);
  }
}

/// The share of float64's top 2,048 that `fast` chooses too, from those keys in f16.
double share_of_float64s(const IndexerCall& call, const Tensor& keys, const Layout& layout) {
  const std::vector<std::int32_t> expected = call.best_of(call.reference(keys, 0), 0);
  const auto common = std::ranges::count_if(
      call.select(index_cache({F16::format, layout}, keys).view()),
      [&](std::int32_t key) { return std::ranges::binary_search(expected, key); });
  return static_cast<double>(common) / 2048;
}

TEST(IndexerChoice, HasFloat64sKeysInF16) {
  Random random(2);
  const Tensor normal = random.tensor(32768, 1, 128);
  IndexerCall call = random_call(random, 1, 32, 128);
  call.top.count = 2048;
  EXPECT_GE(share_of_float64s(call, normal, Tiled::layout), 0.995);
  Tensor keys = normal;
  detail::enlarge_outlier_channels(keys);
  EXPECT_GE(share_of_float64s(call, keys, Order<0, 2, 1, 3>::layout), 0.995);
  keys = normal;
  detail::change_each(keys, [](float& x, Index d) {
    x = static_cast<float>(Half(x + (detail::is_outlier_channel(d) ? 200.0F : 0.0F)));
  });
  EXPECT_GE(share_of_float64s(call, keys, Tiled::layout), 0.995);
}

TEST(IndexerChoice, IsRefusedForAQueryOrWeightThatIsNotFinite) {
  Random random(3);
  const Tensor keys = random.tensor(100, 1, 32);
  for (const StoreChoice& store : stores()) {
    const AnyDenseCache cache = index_cache(store, keys);
    for (const float bad :
         {detail::spoiled_score, -detail::spoiled_score, detail::minus_infinity}) {
      for (const Index heads : {2, 70}) {
        SCOPED_TRACE(::testing::Message() << store.name() << ", " << bad << ", " << heads);
        IndexerCall call = random_call(random, 3, heads, 32);
        call.top.count = 5;
        const float own = std::exchange(call.queries.at(1, 1, 7), bad);
        expect_refused("row 1 has a score of NaN for key 0", [&] { call.select(cache.view()); });
        call.queries.at(1, 1, 7) = own;
        call.weights.back() = bad;
        expect_refused("row 2 has a score of NaN", [&] { call.select(cache.view()); });
      }
    }
  }
}

TEST(IndexerChoice, NamesABadKeyInTheCallersMemoryUnlessItIsHidden) {
  Random random(4);
  const Tensor clean = random.tensor(700, 1, 32);
  for (const float bad : {detail::spoiled_score, detail::minus_infinity}) {
    for (const Index heads : {1, 40, 200}) {
      std::vector<Half> keys(clean.data.begin(), clean.data.end());
      const CacheView view{store_view<F16, Order<0, 1, 2, 3>>(keys.data(), {1, 700, 1, 32})};
      IndexerCall call = random_call(random, 1, heads, 32);
      call.top.count = 9;
      bool shown[700];
      std::ranges::fill(shown, true);
      shown[333] = shown[600] = false;
      call.request.bias = bias(shown, 1, 1, 700);
      const std::vector<std::int32_t> expected = call.select(view);
      keys[333 * 32 + 5] = keys[600 * 32 + 31] = Half(bad);
      EXPECT_EQ(call.select(view), expected);
      call.request.bias = {};
      expect_refused("NaN for key 333", [&] { call.select(view, Threads{3}); });
      const Tensor scores = call.scores(view, 700);
      EXPECT_EQ(std::ranges::count_if(scores.data, [](float x) { return std::isnan(x); }), 2);
    }
  }
}

}  // namespace
}  // namespace kvattn::tests
