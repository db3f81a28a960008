// Caches and views of keys that have no values.
#include <kvattn/kvattn.hpp>

#include "indexer/support.hpp"
#include "support/files.hpp"

namespace kvattn::tests {
namespace {

TEST(IndexKeys, AreKeptAsTheKeysOfAnyCache) {
  const Folder folder;
  Random random(1);
  const Tokens tokens = random.tokens(300, {1, 32});
  for (const StoreChoice& store : stores()) {
    SCOPED_TRACE(store.name());
    AnyDenseCache whole = make_cache(store, {F16::format}, {1, 32}, {1, 300});
    append(whole, 0, tokens);
    whole.erase(0, 7, 90);
    const auto expect_same = [&](const CacheView& view, Index id) {
      EXPECT_EQ(stored_keys(view, id, 217).bits(), stored(whole, 0).keys.bits());
    };

    const CacheConfig config = index_config(store);
    AnyPagedCache paged = make_paged_cache(config, {1, 32}, {.pages = 50, .page_size = 16});
    paged.create(0);
    paged.append(0, tokens.keys.slice(0, 205));
    paged.fork(0, 1);
    paged.append(0, tokens.keys.slice(0, 20));
    paged.append(1, tokens.keys.slice(205, 95));
    paged.erase(1, 7, 90);
    expect_same(paged.view(), 1);

    AnyDenseCache dense = make_dense_cache(config, {1, 32}, {2, 220});
    copy_sequence(paged, 1, dense, 1);
    dense.grow(500);
    expect_same(dense.clone().view(), 1);
    save_prompt(folder / "keys", {dense}, 1);
    paged.truncate(1, 3);
    load_prompt(folder / "keys", {paged}, 1);
    expect_same(paged.view(), 1);
    EXPECT_EQ(dense.shape().value_dim, 0);
  }
}

TEST(IndexKeys, ThatArePooledAndWereCutDoNotShortenAMatch) {
  const Folder folder;
  DenseCache<Store<F16>> tokens({1, 32}, {1, 1000});
  DenseCache<Store<F16>, NoValues> index({1, 32}, {1, 250});
  const Tensor zeros(1000, 1, 32);
  tokens.append(0, zeros, zeros);
  index.append(0, zeros.slice(0, 101));
  index.truncate(0, 100);
  index.append(0, zeros.slice(0, 150));
  const std::vector<std::int32_t> ids(1000);
  save_prompt(folder / "both", {tokens, index}, 0, {.tokens = ids});
  EXPECT_EQ(load_prompt(folder / "both", {tokens, index}, 0, {.match = ids}).length, 1000);
  EXPECT_EQ(index.length(0), 250);
}

TEST(IndexKeys, TakeNoMemoryForValues) {
  const CacheConfig config = CacheConfig::parse("u8; no_values=true");
  EXPECT_EQ(config.resolve({1, 128}).to_string(),
            "key_cache_precision=u8; key_cache_group_size=32; key_cache_layout=tiled; "
            "no_values=true");
  EXPECT_EQ(dense_cache_bytes({.no_values = true}, {1, 128}, {1, 1024}) * 2,
            dense_cache_bytes({}, {1, 128}, {1, 1024}));
}

TEST(IndexKeys, LieInTheCallersMemory) {
  Random random(2);
  const Tensor keys = random.tensor(100, 1, 32);
  const IndexerCall call = random_call(random, 2, 3, 32);
  const Tensor expected = call.scores(index_cache({U8<32>::format}, keys).view(), 100);

  const PageBytes bytes = page_bytes<Store<U8<32>>, NoValues>({1, 32}, 64);
  EXPECT_EQ(bytes.values, 0);
  detail::Buffer<std::byte> memory;
  memory.zero(2 * bytes.keys);
  WritableCacheView pages = paged_view<Store<U8<32>>, NoValues>(
      {1, 32}, {.keys = {memory.data(), to_size(memory.size())}, .pages = 2});
  const Index lengths[] = {100};
  const std::int32_t table[] = {1, 0};
  pages.lengths = lengths;
  pages.tables = {table, 2};
  write(pages, 0, 0, keys);
  EXPECT_EQ(call.scores(pages, 100).bits(), expected.bits());

  Tensor own(100, 1, 32);
  WritableCacheView array{store_view<F32, Order<0, 1, 2, 3>>(own.data.data(), {1, 100, 1, 32})};
  expect_refused("no_values(keys)", [&] { write(array, 0, 0, keys); });
  array.values = no_values(array.keys);
  write(array, 0, 0, keys);
  EXPECT_EQ(own.bits(), keys.bits());
}

TEST(IndexKeys, RefuseWhatNeedsValues) {
  const Folder folder;
  DenseCache<Store<F16>, NoValues> cache({1, 32}, {1, 10});
  DenseCache<Store<F16>> whole({1, 32}, {1, 10});
  Tensor one = filled({1});
  expect_refused("has none", [&] { cache.append(0, one, one); });
  expect_refused("no values to attend to", [&] { append_and_attend(cache, 0, one, {}, one, one); });
  EXPECT_EQ(cache.length(0), 0);
  cache.append(0, one);
  expect_refused("has none", [&] { cache.read(0, 0, one, one); });
  expect_refused("no values to attend to", [&] { attend(cache, 0, one, one); });
  expect_refused("and no values", [&] { copy_sequence(cache, 0, whole, 0); });
  save_prompt(folder / "keys", {cache}, 0);
  expect_refused<FileError>("and no values", [&] { load_prompt(folder / "keys", {whole}, 0); });

  const auto expect_wrong = [](const char* words, const char* text, Index value_dim = 0) {
    expect_refused(words, [&] {
      dense_cache_bytes(CacheConfig::parse(text), {1, 32, value_dim}, {1, 10});
    });
  };
  expect_wrong("cannot be compact4", "compact4; no_values=true");
  expect_wrong("value_cache", "no_values=true; value_cache_precision=u8");
  expect_wrong("keep one", "no_values=true; values_shared_with_keys=true");
  expect_wrong("no_values is 'maybe'", "no_values=maybe");
  expect_wrong("without values", "no_values=true", 16);
  expect_refused("shape.heads", [] { DenseCache<Store<F16>, NoValues>({2, 32}, {1, 10}); });
  expect_refused("with_index", [] { layer_spec<Store<F16>, NoValues>({1, 32}); });
}

}  // namespace
}  // namespace kvattn::tests
