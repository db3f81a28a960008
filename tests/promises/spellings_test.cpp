// What the manual shows and no other C++ test uses: rows, biases and views whose type is known only
// at run time, batches of rows, and the typed caches' own return types.
#include <kvattn/kvattn.hpp>

#include <gtest/gtest.h>

#include <concepts>
#include <utility>

namespace kvattn::tests {
namespace {

static_assert(std::same_as<Index, std::int64_t>);
static_assert(Executor<Serial> && !Executor<int>);
static_assert(std::derived_from<Error, std::runtime_error> &&
              std::derived_from<ArgumentError, Error> && std::derived_from<CapacityError, Error> &&
              std::derived_from<FileError, Error>);
static_assert(noexcept(std::declval<Plan&>().work(0, 1)));

template <class Cache>
constexpr bool keeps_its_type = std::same_as<decltype(std::declval<const Cache&>().clone()), Cache>;
static_assert(keeps_its_type<DenseCache<Store<F32>>> && keeps_its_type<PagedCache<Store<F32>>>);

TEST(Promised, RunTimeTypesAndBatchesOfRows) {
  // Two items, as [batch][head][token][dim] with 2 heads, 2 tokens and 1 dim.
  const float stored[] = {1, 2, 3, 4, 5, 6, 7, 8};
  const void* const untyped = stored;
  const auto store = store_view<Order<0, 2, 1, 3>>(untyped, Precision::f32, {2, 2, 2, 1});
  const RowStrides strides{.token = 1, .head = 2};
  const ConstRows queries = batch_of(rows(untyped, Precision::f32, 2, 2, 1, strides), 2, 4);
  float results[8] = {};
  const Rows outputs = batch_of(rows(results, Precision::f32, 2, 2, 1, strides), 2, 4);
  const float own_key_only[] = {0, -1e30F, -1e30F, 0};
  const Bias mask = bias(own_key_only, Precision::f32, 2, 1, 2);
  attend(CacheView{store, store},
         {{.sequence = 0, .queries = 2, .bias = mask}, {.sequence = 1, .queries = 2, .bias = mask}},
         queries, outputs);
  for (int i = 0; i < 8; ++i) EXPECT_FLOAT_EQ(results[i], stored[i]);
}

TEST(Promised, WritableViewsOfARunTimeType) {
  // Two tokens, whose keys and values alternate.
  Half memory[4] = {};
  const auto side = [](void* first) {
    return store_view<Order<0, 1, 2, 3>>(first, Precision::f16, {1, 2, 1, 1}, {4, 2, 1, 1});
  };
  const WritableCacheView view{side(memory), side(memory + 1)};
  const BFloat16 numbers[] = {BFloat16(1.0F), BFloat16(3.0F)};
  const ConstRows tokens = rows(numbers, Precision::bf16, 2, 1, 1);
  write(view, 0, 0, tokens, tokens);
  EXPECT_EQ(float{memory[3]}, 3);

  const float hides_first[] = {-1e30F, -1e30F, 0};
  const Bias mask = bias(hides_first, Precision::f32, 1, 1, 2, {.key = 2});
  const float query = 0;
  Half output;
  attend(view, {{.bias = mask}}, rows(&query, 1, 1, 1), rows(&output, Precision::f16, 1, 1, 1));
  EXPECT_EQ(float{output}, 3);
}

TEST(Promised, SixteenBitNumbersMayLieInIntegers) {
  std::uint16_t memory[2] = {};
  EXPECT_EQ(rows<Half>(memory, 1, 1, 2).precision, Precision::f16);
  EXPECT_EQ(rows<BFloat16>(static_cast<const void*>(memory), 1, 1, 2).precision, Precision::bf16);

  const float digits[] = {1, 3};
  const auto store = store_view<F32, Order<0, 2, 1, 3>>(digits, {1, 1, 2, 1});
  const float query = 0;
  float output = 0;
  memory[0] = Half(-60000.0F).bits;
  attend(CacheView{store, store}, {{.bias = bias<Half>(memory, 1, 1, 2)}}, rows(&query, 1, 1, 1),
         rows(&output, 1, 1, 1));
  EXPECT_FLOAT_EQ(output, 3);
}

}  // namespace
}  // namespace kvattn::tests
