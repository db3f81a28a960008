// Many sequences, whose ids come in no order.
#include <algorithm>
#include <numeric>
#include <random>

#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

std::vector<Index> shuffled_ids(Index count) {
  std::vector<Index> ids(to_size(count));
  std::iota(ids.begin(), ids.end(), 0);
  std::shuffle(ids.begin(), ids.end(), std::minstd_rand(ids.size()));
  return ids;
}

std::vector<Request> one_token_each(const std::vector<Index>& ids) {
  std::vector<Request> batch;
  batch.reserve(ids.size());
  for (const Index id : ids) batch.push_back({id});
  return batch;
}

TEST(ManySequences, ARepeatIsFoundWithoutComparingAllPairs) {
  for (const Index count : {2, 64, 65, 50000}) {
    std::vector<Index> ids = shuffled_ids(count);
    ids.front() = INT64_MAX;
    ids.back() = INT64_MIN;
    Index reads = 0;
    const auto repeat = [&] {
      return detail::find_repeat(count, [&](Index i) { return ++reads, ids[to_size(i)]; });
    };
    EXPECT_EQ(repeat(), std::nullopt);
    EXPECT_LT(reads, 10000 + 4 * count);
    ids.back() = INT64_MAX;
    EXPECT_EQ(repeat(), INT64_MAX);
  }
}

TEST(ManySequences, AreCreatedAppendedToReorderedAndReleased) {
  constexpr Index count = 20000;
  const std::vector<Index> ids = shuffled_ids(count);
  AnyPagedCache cache =
      make_paged_cache({.kv_cache_precision = Precision::f32}, {1, 1}, {count, 16});
  Tensor tokens(count, 1, 1);
  for (Index i = 0; i < count; ++i) {
    cache.create(ids[to_size(i)]);
    tokens.at(i, 0, 0) = static_cast<float>(ids[to_size(i)]);
  }
  std::vector<Request> batch = one_token_each(ids);
  cache.append(batch, tokens, tokens);
  batch.back() = batch.front();
  expect_refused("twice", [&] { cache.append(batch, tokens, tokens); });

  // Long chains and cycles, and some sequences that two others copy.
  std::vector<Index> parents(ids.size());
  std::iota(parents.begin(), parents.end(), 0);
  for (std::size_t i = 0; i < parents.size(); i += 5000) parents[i] = parents[i + 1];
  cache.reorder(ids, parents);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ASSERT_EQ(stored(cache.view(), ids[i], {0, 1}).keys.data[0], static_cast<float>(parents[i]));
    cache.release(ids[i]);
    ASSERT_FALSE(cache.contains(ids[i]));
  }
  EXPECT_EQ(cache.free_pages(), count);
}

TEST(ManySequences, MayNotShareTheirWeights) {
  constexpr Index count = 1000;
  AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {1, 1}, {.capacity = 2});
  cache.append(0, Tensor(2, 1, 1), Tensor(2, 1, 1));
  const Index head = 0;
  std::vector<float> room(2 * count);
  std::vector<Request> batch;
  for (const Index place : shuffled_ids(count)) {
    batch.push_back({.weights = {std::span(room).subspan(to_size(2 * place)), {&head, 1}, 2}});
  }
  Tensor outputs(count, 1, 1);
  attend(cache, batch, Tensor(count, 1, 1), outputs);
  EXPECT_EQ(std::ranges::count(room, 0.5F), 2 * count);
  batch[900].weights = batch[7].weights;
  expect_refused("requests 7 and 900 overlap",
                 [&] { attend(cache, batch, Tensor(count, 1, 1), outputs); });
}

TEST(ManySequences, ASteadyStepAllocatesNothing) {
  const std::vector<Index> ids = shuffled_ids(300);
  const std::vector<Index> parents(ids.rbegin(), ids.rend());
  const std::vector<Request> batch = one_token_each(ids);
  AnyPagedCache cache = make_paged_cache({}, {1, 8}, {.pages = 1000});
  for (const Index id : ids) cache.create(id);
  const Tensor tokens(300, 1, 8);
  cache.append(batch, tokens, tokens);
  const long before = allocation_count();
  cache.reorder(ids, parents);
  cache.append(batch, tokens, tokens);
  EXPECT_EQ(allocation_count(), before);
}

}  // namespace
}  // namespace kvattn::tests
