// `grow`, `shrink` and `clone` leave every token, and all sharing, as it is.
#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

std::vector<std::pair<StoreChoice, StoreChoice>> stores_to_copy() {
  std::vector<std::pair<StoreChoice, StoreChoice>> all = {{compact_stores[0], compact_stores[1]}};
  for (const Layout& layout : all_layouts()) {
    all.push_back({{U4<ByChannel>::format, layout}, {F16::format, layout}});
  }
  for (const StoreChoice& store : stores()) all.emplace_back(store, store);
  return all;
}

TEST(Room, ADenseCacheKeepsItsTokensInEveryLayout) {
  const Shape shape{2, 32};
  const Tokens tokens = Random(1).tokens(300, shape);
  for (const auto& [keys, values] : stores_to_copy()) {
    SCOPED_TRACE(keys.name());
    AnyDenseCache expected = make_cache(keys, values, shape, {1, 300});
    append(expected, 0, tokens);
    AnyDenseCache cache = make_cache(keys, values, shape, {3, 150});
    append(cache, 0, tokens.slice(0, 150));
    append(cache, 2, tokens.slice(0, 141));
    cache.truncate(0, 0);
    cache.grow(301);
    EXPECT_EQ(cache.capacity(), 301);
    EXPECT_EQ(cache.bytes(), dense_cache_bytes(to_config(keys, values), shape, {3, 301}));
    AnyDenseCache copy = cache.clone();
    cache.truncate(2, 3);
    append(cache, 2, tokens.slice(100, 100));
    copy.shrink();
    append(copy, 2, tokens.slice(141, 159));
    expect_same_bits(stored(copy, 2), stored(expected, 0));
    EXPECT_EQ(copy.length(0), 0);
  }
}

TEST(Room, APagedCacheKeepsItsTokensAndItsSharingInEveryLayout) {
  const Shape shape{2, 32};
  const Tokens tokens = Random(2).tokens(300, shape);
  for (const auto& [keys, values] : stores_to_copy()) {
    SCOPED_TRACE(keys.name());
    AnyDenseCache expected = make_cache(keys, values, shape, {2, 300});
    append(expected, 0, tokens);
    append(expected, 1, tokens.slice(0, 130));
    AnyPagedCache cache = paged_maker(keys, values, 64)(shape, 1, 256);
    append(cache, 0, tokens.slice(0, 180));
    cache.fork(0, -7);
    cache.truncate(-7, 130);
    cache.grow(6);
    AnyPagedCache copy = cache.clone();
    cache.release(0);
    copy.shrink();
    EXPECT_EQ(copy.pages(), 6);
    EXPECT_EQ(copy.free_pages(), 3);
    EXPECT_EQ(copy.shared_pages(), 3);
    append(copy, 0, tokens.slice(180, 120));
    EXPECT_EQ(copy.pages_held(0), 3);
    expect_same_bits(stored(copy, 0), stored(expected, 0));
    expect_same_bits(stored(copy, -7), stored(expected, 1));
    expect_same_bits(stored(cache, -7), stored(expected, 1));
  }
}

TEST(Room, AWindowAndSharedValuesGoWithTheCopy) {
  PagedCache<Store<F16, Order<0, 2, 1, 3>>, SharedWithKeys> cache(
      {1, 8, 4}, {.pages = 9, .page_size = 16, .window = 20, .keep_first = 2, .slack = 3});
  cache.create(0);
  const Tensor keys = Random(3).tensor(140, 1, 8);
  cache.append(0, keys);
  cache.trim(0);
  cache.grow(10);
  const decltype(cache) copy = cache.clone();
  EXPECT_EQ(std::tuple(copy.window(), copy.keep_first(), copy.slack()), std::tuple(20, 2, 3));
  EXPECT_EQ(copy.free_pages(), 7);
  AnyDenseCache dense = make_cache({F16::format}, {F16::format}, {1, 8, 4}, {1, 140});
  copy_sequence(copy, 0, dense, 0);
  dense.grow(200);
  dense.shrink();
  expect_same_bits(stored(dense.view(), 0, {112, 140}), stored(cache.view(), 0, {112, 140}));
  expect_refused("freed 16 to 111", [&] { stored(dense, 0); });
  expect_refused("freed", [&] { dense.erase(0, 20, 21); });  // it would lose a token more
}

TEST(Room, ACallThatFailsChangesNothing) {
  const Tokens tokens = Random(4).tokens(100, {1, 8});
  AnyDenseCache dense = make_cache(compact_stores[0], {F16::format}, {1, 8}, {1, 100});
  AnyPagedCache paged = paged_maker(compact_stores[0], {F16::format}, 64)({1, 8}, 1, 100);
  append(dense, 0, tokens);
  append(paged, 0, tokens);
  const Tokens before = stored(dense, 0);
  const auto expect_unchanged = [&](const Error&) {
    expect_same_bits(stored(dense, 0), before);
    expect_same_bits(stored(paged, 0), before);
  };
  expect_refused("grow to is 99", [&] { dense.grow(99); });
  expect_refused("grow to is 1", [&] { paged.grow(1); });
  expect_refused<CapacityError>("", [&] { dense.grow(Index{1} << 55); });
  EXPECT_EQ(dense.capacity(), 100);
  fail_each_allocation(
      Shortage::once, [&] { dense.grow(200); }, expect_unchanged);
  fail_each_allocation(
      Shortage::once, [&] { paged.grow(5); }, expect_unchanged);
  fail_each_allocation(
      Shortage::once, [&] { paged.shrink(); }, expect_unchanged);
  expect_unchanged(Error(""));
}

}  // namespace
}  // namespace kvattn::tests
