// What a `ModelCache` takes of its budget, and of the machine's memory.
#include "model/plain_model.hpp"
#include "support/residency.hpp"

namespace kvattn::tests {
namespace {

class ModelBudget : public EachModel {};

TEST_P(ModelBudget, BytesForHoldsOneSequenceWhateverCameBefore) {
  for (const Index step : {1, 50, 200}) {
    const Index tokens = step == 1 ? 140 : 600;
    ModelCache cache = model.cache(ModelCache::bytes_for(model.specs(), tokens, step), 128);
    for (const int common : {0, 70, 130}) {
      const Ids prompt = ids_from(0, common) + ids_from(1000 * common, tokens - common);
      Text text;
      text.add(part_of(prompt, 0, cache.create(0, prompt)));
      model.feed(cache, 0, text, part_of(prompt, text.length(), tokens), step);
      cache.release(0);
    }
  }
}

TEST_P(ModelBudget, AForkSharesAllUntilItWrites) {
  ModelCache cache = model.cache();
  Text text;
  model.start(cache, 0, text, ids_from(0, 300));
  const Index before = cache.bytes_used();
  cache.fork(0, 1);
  EXPECT_LT(cache.bytes_used() - before, 4096);
  Text forked = text;
  model.feed(cache, 1, forked, {1});
  EXPECT_GT(cache.bytes_used() - before, 4096);
  model.feed(cache, 0, text, {2});
}

TEST_P(ModelBudget, WhatCannotFitIsRefusedAndEvictsNothing) {
  ModelCache cache = model.cache(3 * ModelCache::bytes_for(model.specs(), 100, 100));
  model.serve(cache, ids_from(0, 100));
  cache.create(0);
  const Index used = cache.bytes_used();
  const Ids vast(1 << 20);
  EXPECT_FALSE(cache.can_begin(0, vast));
  expect_refused<CapacityError>("cannot begin a step", [&] { cache.begin(0, vast).undo(); });
  expect_refused<CapacityError>("a prompt of 1048576 tokens", [&] { cache.create(1, vast); });
  EXPECT_EQ(cache.bytes_used(), used);
  EXPECT_EQ(cache.reusable(ids_from(0, 101)), 100);
}

TEST_P(ModelBudget, EmptySequencesCountToo) {
  ModelCache cache = model.cache(100'000);
  expect_refused<CapacityError>("cannot start sequence", [&] {
    for (Index id = 0; id < 1000; ++id) cache.create(id, {}, {.scope = id});
  });
  EXPECT_LE(cache.bytes_used(), cache.bytes());
}

INSTANTIATE_TEST_SUITE_P(, ModelBudget, ::testing::ValuesIn(all_models),
                         ::testing::PrintToStringParamName());

TEST(ModelEviction, IdsOfEvictablePrefixesAndOfOutlivedForksTakeNoLiveRoom) {
  const PlainModel model{{.state_bytes = 1}};
  ModelCache cache = model.cache(ModelCache::bytes_for(model.specs(), 20'000, 1) + 20'000);
  Text text;
  model.serve(cache, Ids(15'000));
  model.start(cache, 0, text, {0});
  EXPECT_LT(cache.bytes_live(), ModelCache::bytes_for(model.specs(), 1));
  for (Index id = 0; id < 3000; ++id) {
    Text loser = text;
    cache.fork(id, id + 1);
    model.feed(cache, id, loser, {1});
    model.feed(cache, id + 1, text, {2});
    cache.release(id);
  }
  EXPECT_LT(cache.bytes_live(), ModelCache::bytes_for(model.specs(), 3001, 1));
}

TEST(ModelEviction, AnEditEvictsThePrefixWhosePagesItMustWrite) {
  const PlainModel model = full_model();
  ModelCache cache = model.cache(ModelCache::bytes_for(model.specs(), 1000, 1000));
  Text text;
  model.start(cache, 0, text, ids_from(0, 1000));
  cache.fork(0, 1);
  EXPECT_FALSE(cache.can_erase(0, 3, 4));
  cache.release(1);
  cache.erase(0, 3, 4);
  std::vector<Index> kept(996);
  std::iota(kept.begin(), kept.end(), 4);
  text.keep(3, kept);
  model.feed(cache, 0, text, {1});
}

#ifdef __linux__
Index resident_bytes(const ModelCache& cache) {
  const detail::ModelMemory& memory = detail::ModelFiles::of(cache).memory();
  Index bytes = 0;
  memory.bytes_of([&](const detail::PiecePool& pool, Index) {
    bytes += tests::resident_bytes(pool.at(0), pool.stride() * pool.counts().pages());
    return Index{0};
  });
  return bytes;
}

/// Long prompts fill it with the full layer's pages, short ones with tails, and steps with windows.
TEST(ModelResidency, StaysWithinTheBudgetAsItMovesBetweenKinds) {
  const Shape shape{4, 64};
  ModelCache cache({layer_spec<Store<F16>>(shape), layer_spec<Store<Compact4>>(shape, {64}),
                    layer_spec<Store<F32>>(shape, {64})},
                   {.bytes = 24 << 20, .checkpoint_every = 1 << 20});
  const Tensor rows(6000, shape.heads, shape.key_dim, 1);
  Index most = 0;
  for (int request = 0; request < 300; ++request) {
    const Index count = request % 100 < 6 ? 6000 : 20;
    cache.create(0);
    Step step = cache.begin(0, Ids(to_size(count), request));
    const ConstRows some = kvattn::rows(rows.data.data(), count, shape.heads, shape.key_dim);
    for (Index layer = 0; layer < 3; ++layer) step.append(layer, some, some);
    most = std::max(most, resident_bytes(cache));
    step.commit();
    cache.release(0);
  }
  EXPECT_LE(most, cache.bytes());
  EXPECT_GT(most, cache.bytes() * 3 / 4);
  cache.drop_prefixes();
  EXPECT_LE(resident_bytes(cache), 16 * detail::os::page_size());
}
#endif

}  // namespace
}  // namespace kvattn::tests
