// Cuts and edits, however many, leave a cache about as exact as one does.
#include "support/files.hpp"
#include "support/tails.hpp"

namespace kvattn::tests {
namespace {

class Wear : public ::testing::TestWithParam<StorePair> {
 protected:
  Wear() { cache_.create(0); }

  /// Drawing each anew would take most of the tests' time.
  Tokens draw(Index count) { return pool_.slice(random_.between(0, 1024), count); }

  void grow_to(Index length, float size = 1) {
    Tokens more = draw(length - tokens_.size());
    for (float& x : more.keys.data) x *= size;
    append(cache_, 0, more);
    tokens_.extend(more);
  }

  /// A request that is served, and then cut away.
  void serve(Index prefix, float size = 1) {
    grow_to(std::max(prefix, tokens_.size()));
    grow_to(tokens_.size() + 270, size);
    cache_.truncate(0, prefix);
    tokens_ = tokens_.slice(0, prefix);
  }

  void erase(Index first, Index end) {
    cache_.erase(0, first, end);
    tokens_ = erased(tokens_, first, end);
  }

  /// The errors of the keys and of the values, over those of a cache that took the tokens at once.
  void expect_error_within(double times) {
    AnyDenseCache fresh = make_cache(GetParam().keys, GetParam().values, shape_, {1, 1024, false});
    append(fresh, 0, tokens_);
    for (const auto side : {&Tokens::keys, &Tokens::values}) {
      ASSERT_LE(relative_error(stored(cache_, 0).*side, tokens_.*side),
                times * relative_error(stored(fresh, 0).*side, tokens_.*side));
    }
  }

  bool has_tiled_keys() const { return cache_.view().keys.has_pins; }

  const Shape shape_{2, 32};
  Random random_{1};
  const Tokens pool_ = random_.tokens(2048, shape_);
  Tokens tokens_ = pool_.slice(0, 0);
  AnyPagedCache cache_ =
      make_paged_cache(to_config(GetParam().keys, GetParam().values), shape_, {.pages = 16});
};

TEST_P(Wear, ManyCutsToOnePrefixAreAsOne) {
  serve(123);
  const Tokens first = stored(cache_, 0);
  // Some requests have keys so large that they leave the prefix no codes of its own.
  for (int i = 0; i < 200; ++i) serve(123, i % 10 == 0 ? 1000 : 1);
  expect_same_bits(stored(cache_, 0).keys, first.keys);
  EXPECT_LT(relative_error(stored(cache_, 0).values, first.values), 1e-3);
}

TEST_P(Wear, CutsToSeveralPrefixesByTurnsAreAsOneToEach) {
  // Two of them lie in one tile.
  constexpr Index prefixes[] = {100, 123, 251, 379, 443};
  for (const Index prefix : prefixes) serve(prefix);
  const Tensor first = stored(cache_.view(), 0, {0, 64}).keys;
  serve(100);
  const Tensor second = stored(cache_.view(), 0, {64, 100}).keys;
  for (int i = 0; i < 200; ++i) serve(prefixes[i < 100 ? i % 5 : random_.between(0, 4)]);
  serve(100);
  EXPECT_LT(relative_error(stored(cache_.view(), 0, {0, 64}).keys, first), 1e-3);
  expect_same_bits(stored(cache_.view(), 0, {64, 100}).keys, second);
}

TEST_P(Wear, ThreeNestedPrefixesAreAsOneCutToEach) {
  serve(100);
  serve(250);
  const Tensor first = stored(cache_.view(), 0, {192, 250}).keys;
  for (int i = 0; i < 30; ++i) {
    serve(400);
    serve(250, i == 5 ? 4 : 1);
  }
  expect_same_bits(stored(cache_.view(), 0, {192, 250}).keys, first);
}

TEST_P(Wear, NoCutsStandInTheWayOfOneDeepEdit) {
  for (Index prefix = 50; prefix < 700; prefix += 90) serve(prefix);
  grow_to(1000);
  erase(4, 101);
  expect_error_within(1.6);
}

TEST_P(Wear, ATileThatKeepsLosingItsPinStaysWithinThreeRoundings) {
  for (const float bias : {0.0F, 400.0F}) {
    cache_.truncate(0, 0);
    const auto grow = [&](Index length) {
      Tokens more = draw(length - cache_.length(0));
      detail::change_each(more.keys, [&](float& x, Index d) { x += d % 7 == 0 ? bias : 0; });
      append(cache_, 0, more);
      return more;
    };
    // The earliest tile that was cut keeps its pin, so let that be another.
    grow(700);
    cache_.truncate(0, 100);
    const Tensor keys = grow(700).keys.slice(92, 59);
    const double once = relative_error(stored(cache_.view(), 0, {192, 251}).keys, keys);
    for (int i = 0; i < 300; ++i) {
      grow(700);
      cache_.truncate(0, 251 + 128 * (i % 3));
    }
    EXPECT_LE(relative_error(stored(cache_.view(), 0, {192, 251}).keys, keys), 3 * once) << bias;
  }
}

TEST_P(Wear, ErasingOneTokenInEachStepIsRefusedBeforeItCosts) {
  grow_to(512);
  for (int step = 0; step < 100 && cache_.can_erase(0, 4, 5); ++step) {
    erase(4, 5);
    grow_to(512);
    expect_error_within(1.5);
  }
  ASSERT_EQ(cache_.can_erase(0, 4, 5), !has_tiled_keys());
  if (!has_tiled_keys()) return;
  const Tokens before = stored(cache_, 0);
  expect_refused("erase(0, 4, 68)", [&] { cache_.erase(0, 4, 5); });
  std::vector<Index> every_other;
  for (Index t = 5; t < 512; t += t < 200 ? 2 : 1) every_other.push_back(t);
  expect_refused("erase(0, 4, 132)", [&] { cache_.keep(0, 4, every_other); });
  expect_same_bits(stored(cache_, 0), before);
  for (int step = 0; step < 100; ++step) {
    erase(4, 68);
    grow_to(512);
    expect_error_within(1.5);
  }
}

TEST_P(Wear, AShortCacheCanEraseOneTokenInEachStep) {
  const Index length = GetParam().keys.format == U8<ByChannel>::format ? 250 : 310;
  grow_to(length);
  for (int step = 0; step < 400; ++step) {
    erase(20, 21);
    grow_to(length);
  }
  expect_error_within(1.5);
}

TEST_P(Wear, TheOlderHalfOfAChatCanBeErasedForEver) {
  for (int step = 0; step < 50; ++step) {
    grow_to(1000);
    erase(20, 510);
  }
  grow_to(1000);
  expect_error_within(1.5);
}

TEST_P(Wear, ACutNeedsNoPageAndLeavesAllTheRoom) {
  const Index bytes = cache_.bytes();
  for (const Index prefix : {123, 251, 379, 507}) {
    grow_to(1024);
    cache_.fork(0, 1);
    const Tokens other = stored(cache_, 1);
    ASSERT_EQ(cache_.free_pages(), 0);
    cache_.truncate(0, prefix);
    tokens_ = tokens_.slice(0, prefix);
    expect_same_bits(stored(cache_, 1), other);
    cache_.release(1);
  }
  grow_to(1024);
  EXPECT_EQ(cache_.bytes(), bytes);
}

TEST_P(Wear, APrefixThatIsSavedAndLoadedBetweenRequestsStaysAsItIs) {
  const Folder folder;
  serve(123);
  const Tensor first = stored(cache_, 0).keys;
  for (int i = 0; i < 20; ++i) {
    grow_to(400);
    save_prompt(folder / "a", {cache_}, 0);
    cache_.release(0);
    cache_.create(0);
    load_prompt(folder / "a", {cache_}, 0);
    serve(123);
  }
  expect_same_bits(stored(cache_, 0).keys, first);
}

INSTANTIATE_TEST_SUITE_P(Tails, Wear, ::testing::ValuesIn(stores_with_tails),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace kvattn::tests
