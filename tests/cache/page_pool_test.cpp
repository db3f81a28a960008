// Pages and block tables that an engine keeps itself.
#include "support/guarded.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// A pool of exactly the size that the query gives, full of NaN, with a guard page behind it.
struct EnginePool {
  PageBytes bytes;
  Guarded keys;
  Guarded values;
  WritableCacheView view;

  EnginePool(const CacheConfig& config, const Shape& shape, Index pages, Index page_size)
      : bytes(page_bytes(config, shape, page_size)),
        keys(pages * bytes.keys),
        values(pages * bytes.values),
        view(paged_view(config, shape,
                        {{keys.data(), to_size(pages * bytes.keys)},
                         {values.data(), to_size(pages * bytes.values)},
                         pages,
                         page_size})) {}
};

TEST(PagePool, GivesTheBitsOfAPagedCacheInEverySlotOutermostStore) {
  const Shape shape{2, 64, 32};
  Random random(6);
  const Tokens tokens = random.tokens(78, shape);
  const Tensor queries = random.tensor(3, 4, 64);
  const std::int32_t entries[] = {4, 1, -1, 5, 0, 2};
  const std::int32_t begins[] = {0, 3, 6};
  const Index lengths[] = {19, 59};
  for (const StoreChoice& store : stores(all_layouts())) {
    if (!detail::is_slot_outermost(store.layout)) continue;
    SCOPED_TRACE(store.name());
    AnyPagedCache cache = paged_maker(store, store, 32)(shape, 2, 96);
    EnginePool pool(to_config(store, store), shape, 6, 32);
    EXPECT_EQ(6 * (pool.bytes.keys + pool.bytes.values), cache.bytes());
    pool.view.lengths = lengths;
    pool.view.tables = {.entries = entries, .stride = 3};
    cache.append({{1, 59}, {0, 19}}, tokens.keys, tokens.values);
    write(pool.view, {{1, 59}, {0, 19}}, tokens.keys, tokens.values);
    pool.view.tables = {.entries = entries, .begins = begins};
    expect_same_bits(stored(pool.view, 1, {0, 59}), stored(cache.view(), 1, {0, 59}));
    for (const Options& options : {Options{}, Options{.window = 5}}) {
      Tensor outputs[2] = {{3, 4, 32}, {3, 4, 32}};
      attend(cache, {{0}, {1, 2}}, queries, outputs[0], options);
      attend(pool.view, {{0}, {1, 2}}, queries, outputs[1], options);
      expect_same_bits(outputs[1], outputs[0]);
    }
  }
}

TEST(PagePool, ChecksTheEntriesThatARequestReachesAndNoOthers) {
  EnginePool pool({}, {1, 32}, 2, 16);
  std::int32_t entries[] = {-1, 7, 1, 2};
  const Index lengths[] = {37};
  pool.view.lengths = lengths;
  pool.view.tables = {entries, 4};
  Tensor output(1, 1, 32);
  const auto use = [&](Index window) {
    attend(pool.view, 0, Tensor(1, 1, 32), output, {.window = window});
  };
  // The window starts within a block, after tokens that were never written.
  write(pool.view, 0, 34, Tensor(3, 1, 32), filled({1, 2, 6}));
  use(3);
  EXPECT_EQ(output.data[0], 3);
  expect_refused("entry 1 of sequence 0's block table is 7", [&] { use(6); });
  expect_refused("entry 0 of sequence 0's block table is -1", [&] { use(37); });
  expect_refused("block table is 7", [&] { stored(pool.view, 0, {31, 33}); });
  const Tensor six(6, 1, 32, 9);
  expect_refused("block table is 7", [&] { write(pool.view, {{0, 6}}, six, six); });
  expect_refused("block table is 2", [&] { write(pool.view, 0, 43, six, six); });
  expect_refused("first is 59", [&] { write(pool.view, 0, 59, six, six); });
  use(3);
  EXPECT_EQ(output.data[0], 3);
}

TEST(PagePool, ACopyTakesOnlyWhatAWindowNeedsAndACacheMayHold) {
  const CacheConfig config{.kv_cache_precision = Precision::u8,
                           .key_cache_precision = Precision::u8};
  EnginePool pool(config, {1, 32}, 3, 16);
  const std::int32_t entries[] = {-1, -1, -1, 0, 1, 2};
  const Index length = 90;
  pool.view.lengths = {&length, 1};
  pool.view.tables = {entries, 6};
  const Tokens tokens = Random(1).tokens(42, {1, 32});
  write(pool.view, 0, 48, tokens.keys, tokens.values);
  AnyPagedCache cache = detail::with_sequences(make_paged_cache(config, {1, 32}, {2, 64, 32}), 1);
  copy_sequence(pool.view, 0, cache, 0);
  expect_same_bits(stored(cache.view(), 0, {48, 90}), stored(pool.view, 0, {48, 90}));
  EXPECT_FALSE(cache.can_truncate(0, 60));
  token_at(pool.view.keys, 2, 0, 0).scales[1] |= std::byte{0x80};
  expect_refused("must not be negative", [&] { copy_sequence(pool.view, 0, cache, 0); });
}

TEST(PagePool, RefusesTablesThatDoNotFit) {
  EnginePool pool({}, {1, 32}, 2, 16);
  const std::int32_t entries[] = {0, 1};
  const Index lengths[] = {17, 0};
  pool.view.lengths = lengths;
  const auto refused = [&](const char* words, const BlockTables& tables) {
    pool.view.tables = tables;
    expect_refused(words, [&] { stored(pool.view, 0, {0, 1}); });
  };
  refused("either a stride or begins", {});
  refused("either a stride or begins", {entries, 1, entries});
  refused("have 2 entries", {entries, 2});
  refused("length in the view is 17", {entries, 1});
  refused("2 begins for 2 lengths", {entries, 0, entries});
  refused("the entries from 1 to 3", {entries, 0, std::array{1, 3, 3}});
  refused("the entries from -1 to 1", {entries, 0, std::array{-1, 1, 2}});
  pool.view.tables = {entries, 1};
  const Tensor token(1, 1, 32);
  expect_refused("add them to the view's lengths", [&] { write(pool.view, {{1}}, token, token); });
}

TEST(PagePool, RefusesMemoryThatDoesNotFit) {
  const Shape shape{1, 32};
  const Guarded memory(8192);
  const std::span all(memory.data(), 8192);
  const auto view = [&](const PagePool& pool) { paged_view(CacheConfig{}, shape, pool); };
  view({all, all.subspan(2048), 2, 16});
  view({all, all.subspan(1024), 4, 16, 2048});
  expect_refused("pool.keys has 2047 bytes; 2 pages need 2048", [&] {
    view({all.first(2047), all.subspan(2048), 2, 16});
  });
  expect_refused("pool.values starts 8 bytes past", [&] { view({all, all.subspan(2056), 2, 16}); });
  expect_refused("overlap", [&] { view({all, all.subspan(1024), 2, 16}); });
  expect_refused("overlap", [&] { view({all, all.subspan(1088), 2, 16, 2048}); });
  expect_refused("pool.stride is 960", [&] { view({all, all.subspan(4096), 2, 16, 960}); });
  expect_refused("pool.pages is 0", [&] { view({all, all}); });
  expect_refused("values scatters a page",
                 [&] { page_bytes({.value_cache_layout = Order<1, 2, 0, 3>{}}, shape, 16); });
}

TEST(KnownFaults, APageBeyondFourGibibytes) {
  for (const StoreChoice& store : stores(std::array{Tiled::layout, Order<0, 2, 3, 1>::layout})) {
    const CacheConfig config = to_config(store, store);
    const PageBytes bytes = page_bytes(config, {1, 32}, 16);
    const Index stride = bytes.keys + bytes.values;
    const auto last = static_cast<std::int32_t>((Index{9} << 30) / stride);
    const std::size_t size = to_size((last + 1) * stride);
    void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) GTEST_SKIP() << "no address space";  // NOLINT(*-no-int-to-ptr)
    const std::span memory(static_cast<std::byte*>(start), size);
    WritableCacheView view = paged_view(
        config, {1, 32}, {memory, memory.subspan(to_size(bytes.keys)), last + 1, 16, stride});
    const Index length = 1;
    view.lengths = {&length, 1};
    view.tables = {{&last, 1}, 1};
    write(view, {{0}}, filled({0}), filled({5}));
    EXPECT_NE(std::ranges::max(memory.last(to_size(bytes.values))), std::byte{0});
    Tensor output(1, 1, 32);
    attend(view, 0, filled({0}), output);
    EXPECT_NEAR(output.data[0], 5, 0.01) << store.name();
    munmap(start, size);
  }
}

}  // namespace
}  // namespace kvattn::tests
