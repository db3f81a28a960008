// The compact formats in caches: rollbacks, chunks, sizes, copies, settings and refusals.
#include <numeric>

#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr StoreChoice compact4{Compact4::format};
constexpr StoreChoice compact3{Compact3::format};

TEST(CompactCache, ARollbackOfUpTo64TokensLosesNothing) {
  const Shape shape{2, 32};
  const Tokens tokens = Random(1).tokens(400, shape);
  const Tokens draft = Random(2).tokens(64, shape);
  AnyDenseCache cache = make_cache(compact4, compact3, shape, {2, 464, false});
  for (Index t = 0; t < 400; ++t) {
    append(cache, 1, draft.slice(0, t % 2 == 0 ? 64 : t % 7));
    cache.truncate(1, t);
    expect_same_bits(stored(cache.view(), 1, {0, t}), stored(cache.view(), 0, {0, t}));
    for (const Index sequence : {0, 1}) append(cache, sequence, tokens.slice(t, 1));
  }
}

/// The outputs of a prompt that is fed in chunks of up to `most` tokens.
Tensor outputs_in_chunks(const StoreChoice& keys, const StoreChoice& values, Index most) {
  const Shape shape{1, 32};
  const Tokens tokens = Random(1).tokens(300, shape);
  const Tensor queries = Random(2).tensor(300, 1, 32);
  AnyDenseCache cache = make_cache(keys, values, shape, {1, 300, false});
  Tensor all(0, 1, 32);
  while (all.tokens < 300) {
    Tensor outputs(cache.chunk_size(0, std::min(most, 300 - all.tokens)), 1, 32);
    append(cache, 0, tokens.slice(all.tokens, outputs.tokens));
    attend(cache, 0, queries.slice(all.tokens, outputs.tokens), outputs,
           {.arithmetic = Arithmetic::exact});
    all.extend(outputs);
  }
  return all;
}

TEST(CompactCache, ChunksOfTheAdvisedSizeSeeWhatDecodingSees) {
  const StoreChoice f16{F16::format};
  for (const auto& [keys, values] :
       {std::pair{compact4, compact3}, {f16, compact3}, {{U4<ByChannel>::format}, f16}}) {
    const Tensor decoded = outputs_in_chunks(keys, values, 1);
    for (const Index most : {50, 300}) {
      const Tensor chunked = outputs_in_chunks(keys, values, most);
      for (std::size_t i = 0; i < decoded.data.size(); ++i) {
        ASSERT_NEAR(chunked.data[i], decoded.data[i], 1e-5) << keys.name() << " at " << i;
      }
    }
  }
  EXPECT_EQ(make_cache(compact4, f16, {1, 32}, {1, 1}).chunk_size(0, 512), 63);
  const AnyDenseCache plain = make_cache(f16, f16, {1, 32}, {1, 1});
  EXPECT_EQ(plain.chunk_size(0, 512), 512);
  expect_refused("tokens", [&] { plain.chunk_size(0, -1); });
  expect_refused("sequence", [&] { plain.chunk_size(1, 1); });
}

TEST(CompactCache, TheSizeQueriesCountCodesScalesAndExactTokens) {
  const auto bytes = [](const char* precision, Index tokens) {
    const auto config = CacheConfig::parse(std::string("kv_cache_precision=") + precision);
    return dense_cache_bytes(config, {8, 128}, {1, tokens});
  };
  constexpr Index values = Index{2} * 8 * 128;                    // of a token
  constexpr Index exact = (208 * values + 192 * values / 2) * 2;  // the pins are of keys alone
  EXPECT_NEAR(static_cast<double>(bytes("compact4", 8192) - exact) * 8 / 8192 / values, 4.5, 0.001);
  EXPECT_NEAR(static_cast<double>(bytes("compact3", 8192) - exact) * 8 / 8192 / values, 3.5,
              0.0015);
  EXPECT_LT(bytes("compact4", 768), bytes("u8", 768));
  EXPECT_LT(bytes("compact3", 640), bytes("u8", 640));

  const CacheConfig config{.kv_cache_precision = Precision::compact3};
  EXPECT_EQ(paged_cache_bytes(config, {8, 128}, {.pages = 4, .sequences = 5}),
            paged_cache_bytes(config, {8, 128}, {.pages = 4, .sequences = 0}) + 5 * exact);
}

TEST(CompactCache, CopiesToAndFromOtherFormats) {
  const Shape shape{2, 80};
  const Tokens tokens = Random(3).tokens(280, shape);
  AnyDenseCache floats = make_cache({F32::format}, {F32::format}, shape, {2, 280, false});
  AnyDenseCache coded = make_cache(compact3, compact4, shape, {2, 280, false});
  append(floats, 0, tokens);
  append(coded, 0, tokens);
  copy_sequence(floats, 0, coded, 1);
  copy_sequence(coded, 1, floats, 1);
  expect_same_bits(stored(floats.view(), 1, {0, 280}), stored(coded.view(), 0, {0, 280}));
}

TEST(CompactCache, MatchStopsWhereNoTokenIsEncodedTwice) {
  const Folder folder;
  const Shape shape{2, 80};
  const Tokens tokens = Random(4).tokens(400, shape);
  std::vector<std::int32_t> ids(400);
  std::iota(ids.begin(), ids.end(), 0);
  AnyDenseCache saved = make_cache(compact3, compact4, shape, {1, 400, false});
  append(saved, 0, tokens);
  save_prompt(folder / "a", {saved}, 0, {.tokens = ids});
  for (const auto& [shared, loaded] :
       {std::pair{400, 400}, {321, 321}, {257, 257}, {255, 192}, {64, 64}, {63, 16}, {9, 9}}) {
    AnyPagedCache cache = paged_maker(compact3, compact4, 64)(shape, 1, 400);
    const LoadOptions options{.match = std::span(ids).first(to_size(shared))};
    ASSERT_EQ(load_prompt(folder / "a", {cache}, 0, options).length, loaded);
    append(cache, 0, tokens.slice(loaded, 400 - loaded));
    expect_same_bits(stored(cache.view(), 0, {0, 400}), stored(saved.view(), 0, {0, 400}));
  }
  AnyDenseCache other = make_cache(compact4, compact4, shape, {1, 400, false});
  expect_refused<FileError>("keys compact3 and", [&] { load_prompt(folder / "a", {other}, 0); });
}

TEST(CompactCache, AHintSetsBothSidesAndOverrulesAModelsGroupsAndLayout) {
  const CacheConfig model = CacheConfig::parse(
      "kv_cache_precision=u4; key_cache_group_size=channel; kv_cache_layout=0,2,1,3");
  const CacheConfig user = CacheConfig::parse("kv_cache_precision=Compact3");
  const CacheConfig resolved = user.resolve(model, {1, 64});
  EXPECT_EQ(resolved, to_config(compact3, compact3));
  EXPECT_EQ(CacheConfig::parse(resolved.to_string()).resolve({1, 64}), resolved);
}

TEST(CompactCache, IsRefusedByNameWhereItCannotWork) {
  const Shape shape{1, 64};
  for (const auto& [setting, words] :
       {std::pair{"kv_cache_layout=0,2,1,3", "compact4 needs the tiled layout"},
        {"value_cache_group_size=32", "compact4 has no group size"},
        {"key_cache_group_size=channel", "compact4 has no group size"},
        {"values_shared_with_keys=true", "compact4 keys cannot serve as values"}}) {
    const CacheConfig config =
        CacheConfig::parse(std::string("kv_cache_precision=compact4;") + setting);
    expect_refused(words, [&] { config.resolve(shape); });
  }
  const CacheConfig config{.value_cache_precision = Precision::compact3};
  expect_refused("compact3 takes even ones", [&] { config.resolve({1, 63}); });
  expect_refused("up to 1024", [&] { config.resolve({1, 1026}); });
  expect_refused("compact3 values need pages of 64", [&] {
    make_paged_cache(config, shape, {4, 32});
  });
  expect_refused("compact3 values cannot lie in the caller's pages",
                 [&] { page_bytes(config, shape, 64); });

  const AnyDenseCache cache = make_cache(compact4, compact4, shape, {1, 64, false});
  expect_refused("compact4 keys cannot serve", [&] { shared_with_keys(cache.view().keys, 32); });
  CacheView changed = cache.view();
  const Index lengths[] = {0};
  changed.lengths = lengths;
  expect_refused("compact4 keys need their cache's view", [&] { stored(changed, 0, {0, 0}); });
}

}  // namespace
}  // namespace kvattn::tests
