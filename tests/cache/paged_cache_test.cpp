#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

AnyPagedCache small_pool(Index pages, const StoreChoice& store = {F16::format}) {
  return make_paged_cache(to_config(store, store), {1, 32}, {.pages = pages, .page_size = 16});
}

/// With a query of zeros, attention is the mean of the values.
float mean_value(const AnyPagedCache& cache, Index sequence) {
  Tensor output(1, 1, 32);
  attend(cache, sequence, Tensor(1, 1, 32), output);
  return output.data[31];
}

void append_filled(AnyPagedCache& cache, Index sequence, Index count, float value) {
  append(cache, sequence, {Tensor(count, 1, 32), Tensor(count, 1, 32, value)});
}

TEST(PagedCache, HasTheBitsAndKernelsOfADenseCacheInEveryStoreAndPageSize) {
  const Shape shape{2, 32};
  Random random(5);
  const Tokens tokens = random.tokens(300, shape);
  const Tensor queries = random.tensor(2, 6, 32);
  const auto answer = [&](const CacheView& view, Index sequence) {
    Tensor outputs(2, 6, 32);
    Plan plan;
    plan.prepare(view, {{sequence, 2}}, queries, outputs);
    plan.work(0, 1);
    return std::pair(outputs.bits(), plan.key_kernels() + plan.value_kernels());
  };
  for (const StoreChoice& store : stores(all_layouts())) {
    AnyDenseCache dense = make_cache(store, store, shape, {2, 300, false});
    append(dense, 0, tokens);
    for (const Index page_size : {16, 32, 64, 128, 256}) {
      SCOPED_TRACE(store.name() + ", pages of " + std::to_string(page_size));
      AnyPagedCache paged = paged_maker(store, store, page_size)(shape, 2, 300);
      append(paged, 1, tokens.slice(0, 71));
      paged.fork(1, 9);
      append(paged, 9, tokens.slice(71, 229));
      expect_same_bits(stored(paged.view(), 9, {0, 300}), stored(dense.view(), 0, {0, 300}));
      EXPECT_TRUE(answer(paged.view(), 9) == answer(dense.view(), 0));
    }
  }
}

TEST(PagedCache, AForkCopiesOnlyThePageThatIsWritten) {
  AnyPagedCache cache = small_pool(10);
  cache.create(7);
  append_filled(cache, 7, 40, 1);
  cache.fork(7, -8);
  EXPECT_EQ(cache.free_pages(), 7);
  EXPECT_EQ(cache.shared_pages(), 3);
  EXPECT_EQ(cache.pages_needed(7, 0), 0);
  EXPECT_EQ(cache.pages_needed(7, 1), 1);
  EXPECT_EQ(cache.pages_needed(7, 9), 2);
  EXPECT_EQ(cache.pages_needed({{7}, {-8}}), 1) << "the last to write keeps the page";
  append_filled(cache, -8, 1, 1);
  EXPECT_EQ(cache.free_pages(), 6);
  EXPECT_EQ(cache.shared_pages(), 2);
  cache.release(7);
  EXPECT_EQ(cache.free_pages(), 7);
  EXPECT_EQ(cache.shared_pages(), 0);
}

TEST(KnownFaults, ForkSharesAPageItWrites) {
  for (const StoreChoice& store : stores(all_layouts())) {
    AnyPagedCache cache = small_pool(2, store);
    cache.create(0);
    append_filled(cache, 0, 3, 1);
    cache.fork(0, 1);
    append_filled(cache, 0, 1, 5);
    append_filled(cache, 1, 1, 9);
    EXPECT_NEAR(mean_value(cache, 0), 2, 4e-3) << store.name();
    EXPECT_NEAR(mean_value(cache, 1), 3, 6e-3) << store.name();
  }
}

TEST(PagedCache, ReordersBeamsAllAtOnce) {
  AnyPagedCache cache = small_pool(4);
  for (const Index id : {10, 11, 12, 13}) {
    cache.create(id);
    append_filled(cache, id, id - 9, static_cast<float>(id));
  }
  cache.reorder({10, 11, 12}, {11, 10, 10});
  EXPECT_EQ(mean_value(cache, 10), 11);
  EXPECT_EQ(mean_value(cache, 11), 10);
  EXPECT_EQ(mean_value(cache, 12), 10);
  EXPECT_EQ(cache.length(10), 2);
  EXPECT_EQ(cache.free_pages(), 1);
  expect_refused("2 parents for 1 sequences", [&] { cache.reorder({10}, {11, 12}); });
  expect_refused("sequence 10 twice", [&] { cache.reorder({10, 10}, {11, 12}); });
  expect_refused("sequence 2 is not live", [&] { cache.reorder({10, 11}, {13, 2}); });
  expect_refused("sequence 2 is not live", [&] { cache.reorder({10, 2}, {13, 13}); });
  EXPECT_EQ(mean_value(cache, 10), 11);
}

TEST(PagedCache, RunningOutChangesNothing) {
  AnyPagedCache cache = small_pool(2);
  cache.create(0);
  cache.create(2);
  append_filled(cache, 0, 5, 1);
  cache.fork(0, 1);
  EXPECT_TRUE(cache.can_append({{0}, {1}}));
  EXPECT_FALSE(cache.can_append({{0}, {2}}));
  const Tensor two(2, 1, 32, 7);
  expect_refused<CapacityError>("need 2 pages, and 1 of 2 are free", [&] {
    cache.append({{0}, {2}}, two, two);
  });
  const Tensor bad(1, 1, 32, detail::infinity);
  expect_refused("keys hold inf", [&] { cache.append(0, bad, bad); });
  EXPECT_EQ(cache.free_pages(), 1);
  EXPECT_EQ(cache.shared_pages(), 1);
  EXPECT_EQ(cache.length(0), 5);
  EXPECT_EQ(cache.length(2), 0);
}

TEST(PagedCache, AnAppendIsUndoneIfTheExecutorThrows) {
  struct Failing {
    int runs = 0;
    static int threads() { return 2; }
    void run(int count, Task task) {
      if (++runs == 2) throw CapacityError("no thread");
      Serial::run(count, task);
    }
  };
  AnyPagedCache paged = detail::with_sequences(small_pool(64), 1);
  AnyDenseCache dense = make_dense_cache({}, {1, 32}, {1, 1024});
  const Tensor tokens(1024, 1, 32);
  expect_refused<CapacityError>("no thread", [&] { paged.append(0, tokens, tokens, Failing{}); });
  expect_refused<CapacityError>("no thread", [&] { dense.append(0, tokens, tokens, Failing{}); });
  EXPECT_EQ(paged.length(0) + dense.length(0), 0);
  EXPECT_EQ(paged.free_pages(), 64);
}

TEST(PagedCache, RefusesIdsThatAreNotLiveOrAreTaken) {
  AnyPagedCache cache = small_pool(2);
  cache.create(1);
  cache.create(2);
  cache.release(2);
  EXPECT_TRUE(cache.contains(1));
  EXPECT_FALSE(cache.contains(2));
  EXPECT_EQ(cache.sequences(), 1);
  const std::function<void()> uses[] = {
      [&] { cache.release(2); },         [&] { cache.fork(2, 3); },
      [&] { cache.length(2); },          [&] { cache.truncate(2, 0); },
      [&] { cache.can_truncate(2, 0); }, [&] { cache.trim(2); },
      [&] { cache.can_append(2, 0); },   [&] { cache.pages_needed(2, 0); },
      [&] { mean_value(cache, 2); },     [&] { append_filled(cache, 2, 1, 0); }};
  for (const auto& use : uses) expect_refused("sequence 2 is not live", use);
  expect_refused("sequence 1 is live already", [&] { cache.create(1); });
  expect_refused("sequence 1 is live already", [&] { cache.fork(1, 1); });
  EXPECT_EQ(cache.sequences(), 1);
  CacheView view = cache.view();
  const Index length = 0;
  view.lengths = {&length, 1};
  expect_refused("takes no lengths", [&] { stored(view, 1, {}); });
}

TEST(PagedCache, RefusesImpossibleSizes) {
  const auto make = [](const PagedSize& size) { make_paged_cache({}, {8, 128}, size); };
  expect_refused("size.pages is 0", [&] { make({}); });
  expect_refused("size.pages is 2147483648", [&] { make({Index{1} << 31}); });
  expect_refused("size.page_size is 8", [&] { make({1, 8}); });
  expect_refused("size.page_size is 48", [&] { make({1, 48}); });
  expect_refused("size.window is -1", [&] { make({.pages = 1, .window = -1}); });
  expect_refused("size.slack is -1", [&] { make({.pages = 1, .slack = -1}); });
  expect_refused<CapacityError>("refused", [&] { make({INT32_MAX, 256}); });
}

TEST(PagedCache, MovesWithItsSequences) {
  AnyPagedCache first = small_pool(2);
  first.create(4);
  append_filled(first, 4, 20, 3);
  const AnyPagedCache second = std::move(first);
  EXPECT_EQ(mean_value(second, 4), 3);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move): that is the test
  expect_refused("moved from", [&] { mean_value(first, 4); });
}

TEST(PagedCache, TypedAndRunTimeCachesAgreeToTheBit) {
  using Typed = PagedCache<Store<U8<ByChannel>>, Store<U4<32>>>;
  const Shape shape{2, 64, 32};
  const CacheConfig config = CacheConfig::parse("kv_cache_precision=u4");
  Typed typed(shape, {.pages = 3});
  AnyPagedCache any = make_paged_cache(config, shape, {.pages = 3});
  EXPECT_EQ(any.bytes(), Typed::bytes_for(shape, {.pages = 3}));
  EXPECT_EQ(any.bytes(), paged_cache_bytes(config, shape, {.pages = 3}));
  std::vector<Tensor> outputs;
  for (AnyPagedCache* const cache : {static_cast<AnyPagedCache*>(&typed), &any}) {
    Random random(2);
    cache->create(0);
    append(*cache, 0, random.tokens(150, shape));
    attend(*cache, 0, random.tensor(1, 6, 64), outputs.emplace_back(1, 6, 32));
  }
  expect_same_bits(outputs[0], outputs[1]);
}

TEST(PagedCache, ASteadyBeamSearchAllocatesNothing) {
  AnyPagedCache cache = small_pool(200);
  cache.create(0);
  cache.create(1);
  const Tensor tokens(2, 1, 32, 1);
  Tensor outputs(2, 1, 32);
  const auto step = [&](Index best) {
    cache.append({{0}, {1}}, tokens, tokens);
    attend(cache, {{0}, {1}}, tokens, outputs);
    cache.reorder({0, 1}, {best, best});
  };
  step(0);
  const long before = allocation_count();
  for (Index i = 0; i < 2000; ++i) step(i % 2);
  EXPECT_EQ(allocation_count(), before);
}

}  // namespace
}  // namespace kvattn::tests
