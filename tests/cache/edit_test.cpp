// `erase` and `keep`: the bits that they leave, the pages that they take, and what they refuse.
#include "support/allocations.hpp"
#include "support/tails.hpp"

namespace kvattn::tests {
namespace {

/// The first tokens, and then those at some positions.
Tokens edited(const Tokens& tokens, Index first, const std::vector<Index>& kept) {
  Tokens result = tokens.slice(0, first);
  for (const Index position : kept) result.extend(tokens.slice(position, 1));
  return result;
}

std::vector<Index> draw_kept(Random& random, Index first, Index end) {
  std::vector<Index> kept;
  for (Index position = first; position < end; ++position) {
    if (random.between(0, 3) > 0) kept.push_back(position);
  }
  return kept;
}

/// Sequence 0 is edited, and sequence 1 has the same tokens.
template <class Cache>
void expect_edits_keep_bits(Cache& cache, Random& random) {
  const Tokens original = stored(cache, 1);
  Tokens expected = original;
  for (const Index count : {32, 1, 4, 19, 16, 0, 0}) {
    const Index first = count == 32 ? 32 : random.between(0, expected.size() - count - 20);
    if (count > 0) {
      cache.erase(0, first, first + count);
      expected = erased(expected, first, first + count);
    } else {
      const std::vector<Index> kept = draw_kept(random, first, expected.size());
      cache.keep(0, first, kept);
      expected = edited(expected, first, kept);
    }
    expect_same_bits(stored(cache, 0), expected);
  }
  expect_same_bits(stored(cache, 1), original);
}

TEST(Editing, PerTokenFormatsKeepTheirBitsInEveryLayout) {
  Random random(1);
  std::vector<StoreChoice> choices = stores(typical_layouts, 6);
  for (const Layout& layout : all_layouts()) choices.push_back({{Precision::u8, 18}, layout});
  const Tokens tokens = random.tokens(150, {2, 18, 36});
  for (const StoreChoice& store : choices) {
    SCOPED_TRACE(store.name());
    AnyDenseCache dense = make_cache(store, store, {2, 18, 36}, {2, 150});
    for (const Index sequence : {0, 1}) append(dense, sequence, tokens);
    expect_edits_keep_bits(dense, random);
    AnyPagedCache paged = paged_maker(store, store, 32)({2, 18, 36}, 1, 320);
    append(paged, 0, tokens);
    paged.fork(0, 1);
    expect_edits_keep_bits(paged, random);
  }
}

TEST(Editing, MovesKeysThatServeAsValuesOnce) {
  Random random(2);
  const StoreChoice keys{U8<16>::format, Order<0, 2, 1, 3>::layout};
  AnyDenseCache cache = make_cache(keys, {keys.format, keys.layout, true}, {1, 48, 24}, {2, 150});
  const Tensor tokens = random.tensor(150, 1, 48);
  for (const Index sequence : {0, 1}) cache.append(sequence, tokens);
  expect_edits_keep_bits(cache, random);
}

class StripedEditTest : public ::testing::TestWithParam<std::pair<Format, Format>> {
 protected:
  /// Calls `check(cache)` for a dense and a paged cache, in which sequence 0 has some tokens.
  template <class Check>
  void for_caches(Index length, Check check) {
    const StoreChoice keys{GetParam().first};
    const StoreChoice values{GetParam().second};
    AnyDenseCache dense = make_cache(keys, values, shape_, {2, 600, false});
    append(dense, 0, tokens_.slice(0, length));
    check(dense);
    AnyPagedCache paged = paged_maker(keys, values, length % 2 == 0 ? 64 : 128)(shape_, 2, 900);
    append(paged, 0, tokens_.slice(0, length));
    paged.fork(0, 2);
    const Tokens original = stored(paged, 2);
    check(paged);
    expect_same_bits(stored(paged, 2), original);
  }

  const Shape shape_{2, 16};
  Random random_{3};
  Tokens tokens_ = random_.tokens(600, shape_);
};

TEST_P(StripedEditTest, AnEditOfTheLast64TokensStoresWhatAppendingWould) {
  for (const Index length : {10, 64, 75, 128, 255, 256, 257, 300, 319}) {
    for (const Index reach : {Index{64}, random_.between(1, 63)}) {
      SCOPED_TRACE(::testing::Message() << "the last " << reach << " of " << length);
      const Index first = std::max<Index>(0, length - reach);
      const std::vector<Index> kept = draw_kept(random_, first, length);
      for_caches(length, [&](auto& cache) {
        cache.keep(0, first, kept);
        append(cache, 1, edited(tokens_, first, kept));
        expect_same_bits(stored(cache, 0), stored(cache, 1));
        for (const Index sequence : {0, 1}) append(cache, sequence, tokens_.slice(400, 200));
        expect_same_bits(stored(cache, 0), stored(cache, 1));
      });
    }
  }
}

TEST_P(StripedEditTest, ErasingWholeTilesKeepsTheOtherTilesCodes) {
  for (const Index length : {520, 521}) {
    for (const detail::Range range : {detail::Range{64, 128}, {128, 256}, {0, 64}, {0, 128}}) {
      for_caches(length, [&](auto& cache) {
        const Tokens expected = erased(stored(cache, 0), range.first, range.end);
        cache.erase(0, range.first, range.end);
        // New first tokens are rounded to f16, if the format has an exact head.
        const Index first = range.first == 0 ? 16 : 0;
        expect_same_bits(stored(cache.view(), 0, {first, expected.size()}),
                         expected.slice(first, expected.size() - first));
        detail::RelativeError error;
        const std::vector<float>& keys = expected.keys.data;
        error.add(stored(cache, 0).keys.data, std::vector<double>(keys.begin(), keys.end()));
        EXPECT_LT(error.value(), 0x1p-11);
      });
    }
  }
}

TEST_P(StripedEditTest, AnyOtherEditRoundsTheMovedTokensOnceMore) {
  for (const detail::Range range : {detail::Range{4, 77}, {100, 101}, {70, 198}, {130, 500}}) {
    for_caches(520 + range.end % 2, [&](auto& cache) {
      const Tokens before = stored(cache, 0);
      const auto error_of = [](const Tokens& got, const Tokens& original) {
        detail::RelativeError error;
        for (const auto side : {&Tokens::keys, &Tokens::values}) {
          const std::vector<float>& expected = (original.*side).data;
          error.add((got.*side).data, std::vector<double>(expected.begin(), expected.end()));
        }
        return error.value();
      };
      const Tokens original = tokens_.slice(0, before.size());
      cache.erase(0, range.first, range.end);
      EXPECT_LT(error_of(stored(cache, 0), erased(original, range.first, range.end)),
                1.6 * error_of(before, original));
      const Index untouched = std::min<Index>(detail::round_down(range.first, 64), 64);
      expect_same_bits(stored(cache.view(), 0, {0, untouched}), before.slice(0, untouched));
    });
  }
}

TEST_P(StripedEditTest, TheLargestValuesStayFinite) {
  for (Tensor* const tensor : {&tokens_.keys, &tokens_.values}) {
    for (float& x : tensor->data) x = x > 0 ? 65504 : -65504;
  }
  for_caches(400, [&](auto& cache) {
    cache.erase(0, 3, 40);
    const Tokens tokens = stored(cache, 0);
    for (const float x : tokens.keys.data) ASSERT_LT(std::abs(x), 3e5);
    for (const float x : tokens.values.data) ASSERT_LT(std::abs(x), 3e5);
  });
}

INSTANTIATE_TEST_SUITE_P(Formats, StripedEditTest,
                         ::testing::Values(std::pair{U4<ByChannel>::format, U8<16>::format},
                                           std::pair{Compact4::format, Compact3::format},
                                           std::pair{Compact3::format, F16::format},
                                           std::pair{U8<ByChannel>::format, Compact4::format}));

class PagedEditTest : public ::testing::Test {
 protected:
  void start(const PagedSize& size, Index length) {
    cache_ = make_paged_cache({.kv_cache_precision = Precision::f32}, {1, 4}, size);
    cache_.create(0);
    append(cache_, 0, tokens_.slice(0, length));
  }

  Tokens tokens_ = Random(4).tokens(200, {1, 4});
  AnyPagedCache cache_ = make_paged_cache({}, {1, 4}, {.pages = 1});
};

TEST_F(PagedEditTest, ErasingWholePagesOnlyChangesTheTable) {
  start({.pages = 7, .page_size = 16}, 100);
  cache_.fork(0, 1);
  cache_.erase(0, 16, 48);
  expect_same_bits(stored(cache_, 0), erased(tokens_.slice(0, 100), 16, 48));
  EXPECT_EQ(cache_.shared_pages(), 5);
  EXPECT_EQ(cache_.pages_held(0), 0);
  EXPECT_EQ(cache_.pages_held(1), 2);
}

TEST_F(PagedEditTest, NeedsFreePagesOnlyInPlaceOfSharedOnes) {
  start({.pages = 8, .page_size = 16}, 100);
  cache_.fork(0, 1);
  EXPECT_FALSE(cache_.can_erase(0, 70, 71));
  expect_refused<CapacityError>("needs 3 more pages", [&] { cache_.erase(0, 70, 71); });
  expect_same_bits(stored(cache_, 0), tokens_.slice(0, 100));
  EXPECT_TRUE(cache_.can_keep(0, 96, {97, 99}));
  cache_.keep(0, 96, {97, 99});
  EXPECT_EQ(cache_.free_pages(), 0);
  cache_.release(1);
  cache_.create(1);
  append(cache_, 1, tokens_.slice(0, 1));
  cache_.erase(0, 3, 10);
  expect_same_bits(stored(cache_, 0), erased(edited(tokens_, 96, {97, 99}), 3, 10));
  EXPECT_EQ(cache_.free_pages(), 1);
}

TEST_F(PagedEditTest, FreedTokensCannotBecomeTheFirstOnes) {
  start({.pages = 20, .page_size = 16, .window = 30, .keep_first = 16}, 200);
  cache_.trim(0);
  expect_refused("keep_first", [&] { cache_.erase(0, 10, 11); });
}

TEST_F(PagedEditTest, WholePagesAreErasedFromAFullPool) {
  start({.pages = 8, .page_size = 16}, 128);
  cache_.fork(0, 1);
  cache_.truncate(1, 20);
  EXPECT_FALSE(cache_.can_erase(0, 10, 74));
  cache_.erase(0, 16, 80);
  expect_same_bits(stored(cache_, 0), erased(tokens_.slice(0, 128), 16, 80));
  EXPECT_EQ(cache_.free_pages(), 3);
}

TEST_F(PagedEditTest, ADraftInAWindowNeedsSlack) {
  for (const Index slack : {1, 40}) {
    start({.pages = 20, .page_size = 16, .window = 30, .slack = slack}, 200);
    cache_.trim(0);
    EXPECT_EQ(cache_.can_keep(0, 160, {163}), slack > 1);
    if (slack == 1) expect_refused("slack", [&] { cache_.keep(0, 160, {163}); });
  }
  cache_.keep(0, 160, {163});
  expect_same_bits(stored(cache_.view(), 0, {131, 161}),
                   edited(tokens_, 160, {163}).slice(131, 30));
}

TEST_F(PagedEditTest, FreedTokensMoveUpAndCanBeErased) {
  start({.pages = 20, .page_size = 16, .window = 30, .keep_first = 4, .slack = 1}, 200);
  cache_.trim(0);  // frees 16 to 159
  EXPECT_FALSE(cache_.can_erase(0, 2, 20));
  cache_.erase(0, 20, 52);
  expect_refused("freed 16 to 127", [&] { stored(cache_, 0); });
  cache_.erase(0, 10, 130);
  expect_same_bits(stored(cache_, 0), erased(tokens_, 10, 162));
}

TEST_F(PagedEditTest, RefusesWrongPositionsAndChangesNothing) {
  start({.pages = 7, .page_size = 16}, 100);
  expect_refused("first token to erase is -1", [&] { cache_.erase(0, -1, 3); });
  expect_refused("erase is 101", [&] { cache_.erase(0, 5, 101); });
  expect_refused("erase is 4", [&] { cache_.can_erase(0, 5, 4); });
  expect_refused("is 101", [&] { cache_.keep(0, 101, {}); });
  expect_refused("keep token 49", [&] { cache_.keep(0, 50, {49}); });
  expect_refused("keep token 60", [&] { cache_.keep(0, 50, {60, 60}); });
  expect_refused("keep token 100", [&] { cache_.can_keep(0, 50, {60, 100}); });
  expect_refused("not live", [&] { cache_.erase(1, 0, 0); });
  cache_.erase(0, 7, 7);
  cache_.keep(0, 98, {98, 99});
  expect_same_bits(stored(cache_, 0), tokens_.slice(0, 100));
  cache_.keep(0, 90, {});
  expect_same_bits(stored(cache_, 0), tokens_.slice(0, 90));
}

TEST(Editing, ChangesNothingIfMemoryRunsOut) {
  AnyPagedCache cache = paged_maker({Compact4::format}, {F16::format}, 64)({1, 8}, 1, 300);
  append(cache, 0, Random(5).tokens(300, {1, 8}));
  const Tokens before = stored(cache, 0);
  std::thread([&] {  // which has no scratch memory yet
    fail_each_allocation(
        Shortage::once, [&] { cache.erase(0, 5, 50); },
        [&](const Error&) { expect_same_bits(stored(cache, 0), before); });
  })
      .join();
  EXPECT_EQ(cache.length(0), 255);
}

}  // namespace
}  // namespace kvattn::tests
