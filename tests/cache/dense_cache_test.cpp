#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

using HalfCache = DenseCache<Store<F16>>;

TEST(DenseCache, StartsEmptyAndFillsInTheValueDim) {
  const HalfCache cache({.heads = 2, .key_dim = 8}, {.sequences = 3, .capacity = 10});
  EXPECT_EQ(cache.shape().value_dim, 8);
  EXPECT_EQ(cache.sequences(), 3);
  EXPECT_EQ(cache.capacity(), 10);
  EXPECT_EQ(cache.length(2), 0);
  EXPECT_EQ(cache.bytes(), HalfCache::bytes_for({2, 8}, {3, 10}));
}

TEST(DenseCache, HoldsExactlyItsCapacity) {
  HalfCache cache({1, 8}, {.sequences = 2, .capacity = 10});
  const Tensor nine(9, 1, 8);
  const Tensor two(2, 1, 8);
  cache.append(0, nine, nine);
  EXPECT_TRUE(cache.can_append(0, 1));
  EXPECT_FALSE(cache.can_append(0, 2));
  EXPECT_FALSE(cache.can_append({{1, 1}, {0, 2}}));
  expect_refused("twice", [&] { cache.can_append({{1, 6}, {0, 1}, {1, 6}}); });
  expect_refused<CapacityError>("2 tokens to sequence 0; it holds 9 and its capacity is 10",
                                [&] { cache.append(0, two, two); });
  cache.append({{0}, {1}}, two, two);
  EXPECT_EQ(cache.length(0), 10);
  EXPECT_EQ(cache.length(1), 1);
}

TEST(DenseCache, ReadsFromAnyPosition) {
  DenseCache<Store<F32>> cache({2, 6, 4}, {.capacity = 40});
  const Tokens tokens = Random(1).tokens(40, cache.shape());
  cache.append(0, tokens.keys, tokens.values);
  Tokens part{{5, 2, 6}, {5, 2, 4}};
  cache.read(0, 14, part.keys, part.values);
  expect_same_bits(part, tokens.slice(14, 5));
}

TEST(DenseCache, RefusesImpossibleSizes) {
  expect_refused("shape.heads is 0", [] { HalfCache({0, 8}, {1, 1}); });
  expect_refused("shape.key_dim is -8", [] { HalfCache({1, -8}, {1, 1}); });
  expect_refused("shape.value_dim is -1", [] { HalfCache({1, 8, -1}, {1, 1}); });
  expect_refused("size.sequences is 0", [] { HalfCache({1, 8}, {0, 1}); });
  expect_refused("size.capacity is 0", [] { HalfCache({1, 8}, {}); });
  constexpr Index huge = Index{1} << 40;
  expect_refused<CapacityError>("address space", [] { HalfCache({huge, huge}, {huge, huge}); });
  expect_refused<CapacityError>("refused", [] { HalfCache({8, 128}, {1, huge}); });
}

TEST(DenseCache, MovesWithItsTokens) {
  HalfCache first({1, 8}, {.capacity = 4});
  Tensor threes(1, 1, 8, 3);
  first.append(0, threes, threes);
  const HalfCache second = std::move(first);
  Tensor output(1, 1, 8);
  attend(second, 0, threes, output);
  EXPECT_EQ(output.data, threes.data);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move): that is the test
  expect_refused("moved from", [&] { attend(first, 0, threes, output); });
}

TEST(DenseCache, TypedAndRunTimeCachesAgreeToTheBit) {
  const Shape shape{2, 64, 32};
  DenseCache<Store<S8<16>, Order<1, 2, 0, 3>>, Store<U4<32>>> typed(shape, {.capacity = 99});
  AnyDenseCache any = make_cache({S8<16>::format, Order<1, 2, 0, 3>::layout}, {U4<32>::format},
                                 shape, {.capacity = 99});
  Random random(2);
  const Tokens tokens = random.tokens(99, shape);
  const Tensor queries = random.tensor(1, 6, 64);
  Tensor outputs[2] = {{1, 6, 32}, {1, 6, 32}};
  typed.append(0, tokens.keys, tokens.values);
  any.append(0, tokens.keys, tokens.values);
  attend(typed, 0, queries, outputs[0]);
  attend(any, 0, queries, outputs[1]);
  expect_same_bits(outputs[0], outputs[1]);
}

}  // namespace
}  // namespace kvattn::tests
