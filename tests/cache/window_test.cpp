// Paged caches that free what a sliding window has passed.
#include <numeric>

#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// One sequence, whose values are their positions unless a test says otherwise.
struct Windowed {
  AnyPagedCache cache;

  explicit Windowed(const PagedSize& size, const StoreChoice& store = {F32::format})
      : cache(make_paged_cache(to_config(store, store), {1, 32}, size)) {
    cache.create(0);
  }

  void add(const std::vector<float>& values) {
    append(cache, 0, {Tensor(std::ssize(values), 1, 32), filled(values)});
  }
  void count_on(Index tokens) {
    std::vector<float> values(to_size(tokens));
    std::iota(values.begin(), values.end(), static_cast<float>(cache.length(0)));
    add(values);
  }
  float mean(Index queries = 1, Index row = 0, const Options& options = {}) const {
    Tensor outputs(queries, 1, 32);
    attend(cache, 0, Tensor(queries, 1, 32), outputs, options);
    return outputs.at(row, 0, 0);
  }
  Index pages_used() const { return cache.pages() - cache.free_pages(); }
};

TEST(KnownFaults, RollbackPastAWindow) {
  for (const StoreChoice& store : stores()) {
    Windowed layer({.pages = 1, .page_size = 16, .window = 4}, store);
    for (int i = 0; i < 6; ++i) layer.count_on(1);
    layer.cache.truncate(0, 4);
    layer.add({10});
    EXPECT_NEAR(layer.mean(), 4, 8e-3) << store.name();
  }
}

TEST(KnownFaults, ChunkLongerThanTheSlack) {
  for (const StoreChoice& store : stores()) {
    // Wherever the ends of pages fall.
    for (const Index earlier : {0, 12, 13, 14, 15, 28}) {
      Windowed layer({.pages = 3, .page_size = 16, .window = 4}, store);
      layer.add(std::vector<float>(to_size(earlier), 99));
      layer.add({0, 1, 2, 3});
      layer.add({4, 5, 6});
      for (const Index row : {0, 1, 2}) {
        EXPECT_NEAR(layer.mean(3, row), 2.5 + static_cast<double>(row), 9e-3) << store.name();
      }
    }
  }
}

TEST(Window, DecodesForeverInBoundedMemory) {
  // The documented bound: 1 page of kept tokens, and ceil((40 + 3) / 16) + 1 for the rest.
  Windowed layer({.pages = 5, .page_size = 16, .window = 40, .keep_first = 2, .slack = 3});
  layer.count_on(50);
  const Tensor token(1, 1, 32);
  const long before = allocation_count();
  for (int i = 0; i < 100000; ++i) layer.cache.append(0, token, token);
  // When the pool is all but full, the exact count of pages needs no memory either.
  EXPECT_EQ(allocation_count(), before);
  layer.add(std::vector<float>(1, 41));
  EXPECT_FLOAT_EQ(layer.mean(), 1) << "(0 + 1 + 41) / 42";
  EXPECT_TRUE(layer.cache.can_truncate(0, layer.cache.length(0) - 3));
}

TEST(Window, AnAppendCanBeUndoneUntilItIsTrimmed) {
  Windowed layer({.pages = 40, .page_size = 16, .window = 20, .slack = 5});
  layer.count_on(100);
  layer.count_on(400);
  EXPECT_EQ(layer.pages_used(), 32 - 5);
  EXPECT_FLOAT_EQ(layer.mean(400), 90.5);
  EXPECT_TRUE(layer.cache.can_truncate(0, 100));
  layer.cache.trim(0);
  EXPECT_EQ(layer.pages_used(), 3);
  EXPECT_FALSE(layer.cache.can_truncate(0, 100));
  layer.cache.truncate(0, 495);
  EXPECT_FLOAT_EQ(layer.mean(), 484.5);
}

TEST(Window, TrimmingLetsTheLastTokenBeComputedAgain) {
  Windowed layer({.pages = 8, .page_size = 16, .window = 64});
  layer.count_on(128);
  layer.cache.trim(0);
  EXPECT_TRUE(layer.cache.can_truncate(0, 127));
}

TEST(Window, ByDefaultTheLast64TokensCanBeTakenBack) {
  for (const auto& [page_size, window] : {std::pair<Index, Index>{64, 256}, {16, 100}, {128, 63}}) {
    for (const Index draft : {4, 64}) {
      Windowed layer({.pages = 40, .page_size = page_size, .window = window});
      for (int step = 0; step < 400; ++step) {
        for (Index i = 0; i < draft; ++i) layer.count_on(1);
        if (step % 3 == 0) layer.cache.trim(0);
        if (step % 7 == 0) {
          layer.cache.fork(0, 1);
          copy_sequence(layer.cache, 1, layer.cache, 0);
          layer.cache.release(1);
        }
        ASSERT_TRUE(layer.cache.can_truncate(0, step + 1)) << window << ", in step " << step;
        layer.cache.truncate(0, step + 1);
      }
    }
  }
}

TEST(Window, SpareTokensGiveWayInAPoolOfTheStatedSize) {
  // ceil((40 + 1) / 16) + 1 pages.
  Windowed layer({.pages = 4, .page_size = 16, .window = 40});
  for (int i = 0; i < 300; ++i) {
    ASSERT_LE(layer.cache.pages_needed(0, 1), layer.cache.free_pages());
    layer.count_on(1);
  }
  EXPECT_FLOAT_EQ(layer.mean(), 279.5);
}

TEST(Window, IdleSequencesGiveUpTheirSpareTokens) {
  // Four times ceil((256 + 1) / 16) + 1 pages.
  Windowed layer({.pages = 72, .page_size = 16, .window = 256});
  const Tensor token(1, 1, 32);
  for (Index id = 0; id < 3; ++id) {
    if (id > 0) layer.cache.create(id);
    for (int i = 0; i < 500; ++i) layer.cache.append(id, token, token);
  }
  AnyPagedCache other = layer.cache.clone();
  AnyPagedCache edited = layer.cache.clone();
  layer.cache.create(3);
  for (int i = 0; i < 500; ++i) layer.cache.append(3, token, token);
  other.create(3);
  ASSERT_LT(other.free_pages(), 16);
  copy_sequence(other, 0, other, 3);
  EXPECT_EQ(stored(other.view(), 3, {244, 500}).size(), 256);
  edited.fork(0, 3);
  edited.erase(3, 300, 301);
  EXPECT_EQ(edited.length(3), 499);
}

TEST(Window, StepsThatMerelyStartWhereARoundEndsAreNotOne) {
  Windowed layer({.pages = 100, .window = 256}, {Compact4::format});
  layer.count_on(63);
  for (int chunk = 0; chunk < 40; ++chunk) {
    const Index start = layer.cache.length(0);
    for (Index left = 256; left > 0; left = start + 256 - layer.cache.length(0)) {
      layer.count_on(chunk < 20 ? layer.cache.chunk_size(0, left) : 64);
    }
    if (chunk < 20) {
      ASSERT_TRUE(layer.cache.can_truncate(0, start));
    }
    ASSERT_LE(layer.pages_used(), chunk < 20 ? 9 : 6);
  }
}

TEST(Window, AChunkInRoundsIsUndoneAsOne) {
  for (const Index pages : {20, 6}) {  // the second has room for rounds, and not for the chunk
    for (const Index start : {500, 511, 512}) {
      Windowed layer({.pages = pages, .window = 256}, {Compact4::format});
      while (layer.cache.length(0) < start) layer.count_on(1);
      while (layer.cache.length(0) < start + 256) {
        layer.count_on(layer.cache.chunk_size(0, start + 256 - layer.cache.length(0)));
      }
      EXPECT_EQ(layer.cache.can_truncate(0, start), pages == 20) << start;
    }
  }
}

TEST(Window, WhatWasFreedIsAnErrorToAskFor) {
  Windowed layer({.pages = 20, .page_size = 16, .window = 19, .keep_first = 4, .slack = 1});
  layer.count_on(10);
  expect_refused("keeps only 19 and 4", [&] { layer.mean(1, 0, {.window = 21}); });
  expect_refused("keeps only 19 and 4", [&] { layer.mean(1, 0, {.keep_first = 5}); });
  expect_refused("options.window is 0", [&] { layer.mean(1, 0, {.window = 0}); });
  layer.count_on(90);
  layer.cache.trim(0);
  expect_refused("has freed 16 to 79", [&] { stored(layer.cache.view(), 0, {15, 17}); });
  expect_refused("has freed 16 to 79", [&] { layer.mean(3); });
  expect_refused("at most 16 or at least 99", [&] { layer.cache.truncate(0, 98); });
  EXPECT_FLOAT_EQ(layer.mean(2, 0, {.window = 3, .keep_first = 0}), 97);
  EXPECT_EQ(stored(layer.cache.view(), 0, {80, 81}).values.data[0], 80);
  layer.cache.truncate(0, 16);
  layer.count_on(1);
  EXPECT_FLOAT_EQ(layer.mean(), 8);
}

}  // namespace
}  // namespace kvattn::tests
