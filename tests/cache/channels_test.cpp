// By-channel keys: their rollbacks, their accuracy and their limits.
#include <numeric>

#include "support/files.hpp"
#include "support/tails.hpp"

namespace kvattn::tests {
namespace {

constexpr StoreChoice channel_keys{U4<ByChannel>::format};
constexpr StoreChoice exact_values{F32::format};

TEST(ByChannel, ARollbackOfUpTo64TokensLosesNothing) {
  const Shape shape{2, 32};
  const Tokens tokens = Random(1).tokens(320, shape);
  const Tokens draft = Random(2).tokens(64, shape);
  AnyDenseCache cache = make_cache(channel_keys, exact_values, shape, {2, 384, false});
  append(cache, 0, tokens);
  for (Index t = 0; t < 320; ++t) {
    append(cache, 1, draft.slice(0, t % 2 == 0 ? 64 : t % 7));
    cache.truncate(1, t);
    append(cache, 1, tokens.slice(t, 1));
  }
  expect_same_bits(stored(cache.view(), 1, {0, 320}), stored(cache.view(), 0, {0, 320}));
}

TEST(ByChannel, ADeepTruncationKeepsTheLargestHalfFinite) {
  Tensor keys(256, 1, 2, 65504);
  for (Index t = 0; t < 256; t += 2) keys.at(t, 0, 0) = -65504;
  AnyDenseCache cache = make_cache(channel_keys, exact_values, {1, 2}, {1, 256, false});
  cache.append(0, keys, keys);
  cache.truncate(0, 2);
  EXPECT_EQ(stored(cache.view(), 0, {0, 2}).keys.data, keys.slice(0, 2).data);
}

/// Attention's whole error with 4-bit keys, when some channels have this bias.
double error_with_key_bias(Format keys, float bias, bool in_all_channels) {
  Subject subject = make_subject({keys}, exact_values, {{2, 128}, 8});
  Tokens tokens = subject.new_tokens(1000);
  detail::change_each(tokens.keys, [&](float& x, Index d) {
    if (in_all_channels || detail::is_outlier_channel(d)) x += d % 2 == 0 ? bias : -bias;
  });
  subject.reset(1, 1000);
  subject.append(0, tokens);
  detail::Accuracy accuracy;
  subject.measure(accuracy, 0, subject.new_queries(16));
  return accuracy.total.value();
}

TEST(ByChannel, AKeyBiasOf60TimesTheSpreadCostsLittle) {
  for (const bool in_all_channels : {false, true}) {
    const auto growth = [&](Format keys) {
      const double ratio = error_with_key_bias(keys, 60, in_all_channels) /
                           error_with_key_bias(keys, 0, in_all_channels);
      RecordProperty(detail::to_text(keys).substr(3) + (in_all_channels ? "_all" : "_few"),
                     std::to_string(ratio));
      return ratio;
    };
    EXPECT_LE(growth(U4<ByChannel>::format), 1.5);
    EXPECT_GT(growth(U4<32>::format), 5);
  }
}

TEST(ByChannel, TheSizeQueriesCountEachSequencesTail) {
  const CacheConfig config = to_config(channel_keys, exact_values);
  constexpr Index tail = Index{192 + 192} * 3 * 128 * 2;  // and the pins
  // For a token of a head: its codes, its share of a tile's scales and offsets, and its values.
  constexpr Index tokens = Index{1024} * 3 * (64 + 8 + 512);
  const auto expect_near = [](Index bytes, Index expected) {
    EXPECT_GE(bytes, expected);
    EXPECT_LT(bytes, expected + 4096);
  };
  expect_near(dense_cache_bytes(config, {3, 128}, {2, 512}), tokens + 2 * tail);
  const PagedSize size{.pages = 16, .sequences = 5};
  expect_near(paged_cache_bytes(config, {3, 128}, size), tokens + 5 * tail);
  AnyPagedCache cache = make_paged_cache(config, {3, 128}, size);
  EXPECT_EQ(cache.bytes(), paged_cache_bytes(config, {3, 128}, size));
  for (Index id = 0; id < 7; ++id) cache.create(id);
  expect_near(cache.bytes(), tokens + 7 * tail);
}

TEST(ByChannel, CopiesToAndFromOtherFormats) {
  const Shape shape{2, 80};
  const Tokens tokens = Random(3).tokens(150, shape);
  AnyDenseCache exact = make_cache(exact_values, exact_values, shape, {2, 150, false});
  AnyDenseCache coded = make_cache(channel_keys, exact_values, shape, {2, 150, false});
  append(exact, 0, tokens);
  append(coded, 0, tokens);
  copy_sequence(exact, 0, coded, 1);
  copy_sequence(coded, 1, exact, 1);
  expect_same_bits(stored(exact.view(), 1, {0, 150}), stored(coded.view(), 0, {0, 150}));
}

TEST(ByChannel, MatchStopsWhereTheKeysCanGoOnWithoutLoss) {
  const Folder folder;
  const Shape shape{2, 80};
  const Tokens tokens = Random(4).tokens(280, shape);
  std::vector<std::int32_t> ids(280);
  std::iota(ids.begin(), ids.end(), 0);
  AnyDenseCache saved = make_cache(channel_keys, exact_values, shape, {1, 280, false});
  append(saved, 0, tokens);
  save_prompt(folder / "a", {saved}, 0, {.tokens = ids});
  for (const Layout& layout : typical_layouts) {
    for (const auto& [shared, loaded] :
         {std::pair{280, 280}, {257, 257}, {129, 129}, {127, 64}, {64, 64}, {63, 0}}) {
      AnyPagedCache cache =
          paged_maker({channel_keys.format, layout}, exact_values, 64)(shape, 1, 280);
      const LoadOptions options{.match = std::span(ids).first(to_size(shared))};
      ASSERT_EQ(load_prompt(folder / "a", {cache}, 0, options).length, loaded);
      append(cache, 0, tokens.slice(loaded, 280 - loaded));
      expect_same_bits(stored(cache.view(), 0, {0, 280}), stored(saved.view(), 0, {0, 280}));
    }
  }
  AnyDenseCache other = make_cache({U4<WholeHead>::format}, exact_values, shape, {1, 280, false});
  expect_refused<FileError>("u4:channel", [&] { load_prompt(folder / "a", {other}, 0); });
}

TEST(ByChannel, IsAGroupSizeOfTheConfiguration) {
  const Shape shape{1, 64};
  const CacheConfig config =
      CacheConfig::parse("kv_cache_precision=u8,key_cache_group_size=Channel");
  EXPECT_EQ(config.resolve(shape).key_cache_group_size, ByChannel);
  EXPECT_EQ(config.resolve(shape).value_cache_group_size, 32);
  EXPECT_EQ(CacheConfig::parse(config.to_string()), config);
  // A model's setting gives way to a user's format that cannot have it.
  const CacheConfig user{.key_cache_precision = Precision::s8};
  EXPECT_EQ(user.resolve(config, shape).key_cache_group_size, 32);

  const Tokens tokens = Random(6).tokens(100, shape);
  AnyDenseCache configured = make_dense_cache(config, shape, {1, 100, false});
  DenseCache<Store<U8<ByChannel>>, Store<U8<32>>> typed(shape, {1, 100, false});
  append(configured, 0, tokens);
  append(typed, 0, tokens);
  expect_same_bits(stored(typed.view(), 0, {0, 100}), stored(configured.view(), 0, {0, 100}));
}

TEST(ByChannel, IsRefusedWhereItCannotWork) {
  const Shape shape{1, 64};
  const auto resolve = [&](const char* text) { CacheConfig::parse(text).resolve(shape); };
  expect_refused("values cannot be by channel",
                 [&] { resolve("kv_cache_precision=u8; value_cache_group_size=channel"); });
  expect_refused("only u8 and u4",
                 [&] { resolve("key_cache_precision=s4; key_cache_group_size=channel"); });
  expect_refused("values cannot be by channel", [&] {
    resolve("kv_cache_precision=u8; key_cache_group_size=channel; values_shared_with_keys=true");
  });
  const CacheConfig config = to_config(channel_keys, exact_values);
  expect_refused("pages of 64", [&] { make_paged_cache(config, shape, {4, 32}); });
  expect_refused("the caller's pages", [&] { page_bytes(config, shape, 64); });

  AnyDenseCache cache = make_dense_cache(config, shape, {1, 256, false});
  append(cache, 0, Random(7).tokens(100, shape));
  CacheView shorter = cache.view();
  const Index lengths[] = {10};
  shorter.lengths = lengths;
  expect_refused("end_key", [&] { stored(shorter, 0, {0, 10}); });
}

TEST(ByChannel, TakesASequenceWhoseWindowFreedPartsOfTiles) {
  const Folder folder;
  const Shape shape{2, 32};
  Tokens tokens = Random(7).tokens(600, shape);
  for (float& x : tokens.keys.data) x += 50;  // so that zeros would be bad stand-ins
  const StorePair stores{{U8<ByChannel>::format}, {Compact4::format}};
  for (const auto& [window, keep_first] : {std::pair<Index, Index>{9, 4}, {9, 0}, {150, 70}}) {
    for (const Index length : {60, 100, 300, 330}) {
      SCOPED_TRACE(::testing::Message() << length << " tokens, window " << window);
      PagedSize size{
          .pages = 40, .page_size = 16, .window = window, .keep_first = keep_first, .slack = 3};
      AnyPagedCache source = detail::with_sequences(make_paged_cache({}, shape, size), 1);
      append(source, 0, tokens.slice(0, length));
      source.trim(0);
      // Through a dense cache, its clone and a file, to pages of 64.
      AnyDenseCache dense = make_cache(stores.keys, stores.values, shape, {1, 600, false});
      copy_sequence(source, 0, dense, 0);
      dense = dense.clone();
      dense.shrink();
      save_prompt(folder / "a", {dense}, 0);
      size.page_size = 64;
      AnyPagedCache cache = detail::with_sequences(
          make_paged_cache(to_config(stores.keys, stores.values), shape, size), 1);
      load_prompt(folder / "a", {cache}, 0);
      for (Index t = length; t < length + 140; ++t) {
        append(cache, 0, tokens.slice(t - 1, 2));
        cache.erase(0, t, t + 1);
        for (const detail::Range held : detail::find_sequence(cache.view(), 0).extent.held()) {
          const Tokens got = stored(cache.view(), 0, held);
          const Tokens expected = tokens.slice(held.first, held.size());
          ASSERT_LT(relative_error(got.keys, expected.keys), 5e-4) << t;
          ASSERT_LT(relative_error(got.values, expected.values), 0.1) << t;
        }
      }
    }
  }
}

}  // namespace
}  // namespace kvattn::tests
