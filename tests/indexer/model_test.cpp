// Index keys as part of a `ModelCache`'s layers.
#include <kvattn/kvattn.hpp>

#include <map>

#include "indexer/support.hpp"
#include "support/files.hpp"

namespace kvattn::tests {
namespace {

using TextIds = std::vector<std::int32_t>;

/// Two layers with an indexer and one with a window. A key follows from all ids up to its last
/// token, so that a wrong reuse shows.
class SparseModel {
 public:
  SparseModel(Index pool, bool has_state, Index bytes = Index{1} << 24)
      : pools_{1, pool}, has_state_(has_state), cache_(layers(), {bytes, 128}) {}

  ModelCache& cache() { return cache_; }

  std::vector<LayerSpec> layers() const {
    std::vector<LayerSpec> all = {
        layer_spec<Store<F16>>({1, 8}).with_index<Store<F16>>(8),
        layer_spec<Store<F16>>({1, 8}).with_index(CacheConfig::parse("f32"), 8, pools_[1]),
        layer_spec<Store<F16>>({1, 8}, {.window = 70})};
    if (has_state_) all.push_back(state_spec(8));
    return all;
  }

  /// Whole numbers, which every format here holds.
  Tensor keys_of(const TextIds& ids, Index layer) const {
    const Index pool = pools_[layer];
    Tensor keys(std::ssize(ids) / pool, 1, 8);
    std::uint64_t hash = 0;
    for (Index token = 0; token < keys.tokens * pool; ++token) {
      hash = (hash + static_cast<std::uint64_t>(ids[to_size(token)]) + 1) * 0x9e3779b97f4a7c15U;
      for (Index d = 0; d < 8; ++d) {
        keys.at(token / pool, 0, d) = static_cast<float>(hash >> (8 * d) & 255) - 128;
      }
    }
    return keys;
  }

  /// Takes a sequence to the end of its `ids`, and checks each layer's choice for the new tokens.
  void feed(Index id, const TextIds& ids, bool commits = true) {
    const Index start = cache_.length(id);
    const Index count = std::ssize(ids) - start;
    Step step = cache_.begin(id, std::span(ids).subspan(to_size(start)));
    const Tensor tokens = random_.tensor(count, 1, 8);
    for (Index layer = 0; layer < 2; ++layer) {
      const Tensor keys = keys_of(ids, layer);
      const Index had = start / pools_[layer];
      if (keys.tokens > had) step.append_index(layer, keys.slice(had, keys.tokens - had));
      IndexerCall call = random_call(random_, count, 2, 8);
      call.top = {.count = 6, .unfinished = pools_[layer] > 1};
      call.request.sequence = id;
      const std::vector<std::int32_t> top = call.select(step.index(layer));
      call.request = {.position = start};
      call.options.pool = pools_[layer];
      const StoreChoice store{layer == 0 ? F16::format : F32::format};
      EXPECT_EQ(top, call.select(index_cache(store, keys).view()));
      Tensor outputs = tokens;
      step.attend_with({{.sequence = id, .queries = count, .selection = {top, 6, pools_[layer]}}},
                       layer, tokens, tokens, tokens, outputs);
    }
    step.append(2, tokens, tokens);
    if (has_state_) step.state(3, id);
    if (commits) step.commit();
  }

  void expect_holds(Index id, const TextIds& ids) const {
    ASSERT_EQ(cache_.length(id), std::ssize(ids));
    for (Index layer = 0; layer < 2; ++layer) {
      const Tensor expected = keys_of(ids, layer);
      Tensor keys(expected.tokens, 1, 8);
      cache_.read_index(layer, id, 0, keys);
      ASSERT_EQ(keys.data, expected.data) << "layer " << layer;
    }
  }

 private:
  Index pools_[2];
  bool has_state_;
  Random random_{1};
  ModelCache cache_;
};

TextIds with_more(TextIds ids, Random& random, Index count) {
  while (count-- > 0) ids.push_back(static_cast<std::int32_t>(random.between(0, 999)));
  return ids;
}

/// Requests that continue each other's texts, in a budget that forces evictions.
struct SparseServer {
  SparseModel model;
  Random random{2};
  Folder folder = {};
  std::map<Index, TextIds> live = {};
  std::vector<TextIds> past = {{}};
  Index reused = 0;

  void start(Index id) {
    TextIds ids = past[past.size() - 1 - to_size(random.between(0, 3)) % past.size()];
    if (random.between(0, 1) == 0) ids.resize(to_size(random.between(0, std::ssize(ids))));
    ids = with_more(ids.size() > 900 ? TextIds{} : ids, random, random.between(1, 200));
    reused += model.cache().create(id, ids);
    model.feed(id, live[id] = ids);
  }

  void reload(Index id, TextIds& ids) {
    save_prompt(folder / "prompt", model.cache(), id);
    TextIds wanted = ids;
    wanted.resize(to_size(std::max<Index>(0, std::ssize(ids) - 9 * random.between(0, 3))));
    ids.resize(
        to_size(load_prompt(folder / "prompt", model.cache(), id, {.match = wanted}).length));
  }

  void act(Index id, Index other) {
    ModelCache& cache = model.cache();
    if (!live.contains(id)) return start(id);
    TextIds& ids = live[id];
    const Index action = random.between(0, 9);
    const Index shorter = std::max<Index>(0, std::ssize(ids) - random.between(1, 60));
    if (action == 0 && !live.contains(other)) {
      cache.fork(id, other);
      live[other] = ids;
    } else if (action == 1 && cache.can_truncate(id, shorter)) {
      cache.truncate(id, shorter);
      ids.resize(to_size(shorter));
    } else if (action == 2) {
      model.feed(id, with_more(ids, random, 20), /*commits=*/false);
    } else if (action == 3) {
      reload(id, ids);
    } else if (action < 7 || ids.size() > 1100) {
      cache.release(id);
      past.push_back(ids);
      live.erase(id);
    } else {
      model.feed(id, ids = with_more(ids, random, random.between(1, 9)));
    }
  }
};

TEST(ModelIndex, FollowsItsTokensThroughALongHistory) {
  for (const auto& [pool, has_state] : {std::pair(1, false), {4, true}, {3, false}, {16, false}}) {
    SCOPED_TRACE(pool);
    SparseServer server{{pool, has_state, Index{3} << 19}};
    for (int i = 0; i < 400 && !HasFailure(); ++i) {
      server.act(server.random.between(0, 2), server.random.between(0, 2));
      for (const auto& [id, ids] : server.live) server.model.expect_holds(id, ids);
      ASSERT_LE(server.model.cache().bytes_used(), server.model.cache().bytes());
    }
    EXPECT_GT(server.reused, 2000);
  }
}

TEST(ModelIndex, APrefixEndsWithAPoolUnlessAStateHasTheRest) {
  Random random(3);
  const TextIds ids = with_more({}, random, 103);
  for (const bool has_state : {false, true}) {
    SparseModel model(4, has_state);
    model.cache().create(0, ids);
    model.feed(0, ids);
    model.cache().release(0);
    EXPECT_EQ(model.cache().reusable(with_more(ids, random, 5)), has_state ? 103 : 100);
  }
}

TEST(ModelIndex, MovesWithItsTokensUnlessItIsPooled) {
  Random random(4);
  const TextIds ids = with_more({}, random, 60);
  SparseModel plain(1, false);
  plain.cache().create(0);
  plain.feed(0, ids);
  plain.cache().erase(0, 10, 20);
  Tensor keys(40, 1, 8);
  plain.cache().read_index(1, 0, 10, keys);
  EXPECT_EQ(keys.data, plain.keys_of(ids, 1).slice(20, 40).data);

  SparseModel pooled(4, false);
  pooled.cache().create(0);
  pooled.feed(0, ids);
  EXPECT_FALSE(pooled.cache().can_erase(0, 10, 20));
  expect_refused("pooled index keys", [&] { pooled.cache().erase(0, 10, 20); });
  Step step = pooled.cache().begin(0, {1, 2, 3});
  expect_refused("pooled index keys", [&] { step.keep(0, 60, {61}); });
}

TEST(ModelIndex, RefusesWhatIsWrong) {
  const Folder folder;
  SparseModel model(4, false);
  ModelCache& cache = model.cache();
  EXPECT_EQ(cache.layers(), 3);
  cache.create(0);
  const Tensor four(4, 1, 8);
  Step step = cache.begin(0, {1, 2, 3, 4});
  for (Index layer = 0; layer < 3; ++layer) step.append(layer, four, four);
  expect_refused("layer is 3", [&] { step.append(3, four); });
  expect_refused("layer 2 has no index keys", [&] { step.append_index(2, four); });
  expect_refused("call append_index first", [&] { step.index(0); });
  step.append_index(0, four);
  expect_refused("already", [&] { step.append_index(0, four); });
  expect_refused("layer 1 has not stored the new index keys", [&] { step.commit(); });
  expect_refused("they must be 1 x 1 x 8", [&] { step.append_index(1, four); });
  step.append_index(1, four.slice(0, 1));
  const IndexerCall call{.queries = four, .options = {.pool = 2}};
  expect_refused("the layer's is 4", [&] { call.scores(step.index(1), 1); });
  step.commit();

  save_prompt(folder / "prompt", cache, 0);
  for (const Index pool : {1, 2}) {
    SparseModel other(pool, false);
    expect_refused<FileError>("its index keys are",
                              [&] { load_prompt(folder / "prompt", other.cache(), 0); });
  }
  expect_refused("only one from layer_spec",
                 [] { ModelCache({state_spec(8).with_index<Store<F16>>(8)}, {1 << 20}); });
  expect_refused("pool", [] { (void)layer_spec<Store<F16>>({1, 8}).with_index<Store<F16>>(8, 0); });
}

TEST(ModelIndex, FitsTheBudgetThatIsWorkedOutForIt) {
  Random random(5);
  const Index bytes = ModelCache::bytes_for(SparseModel(16, true).layers(), 3000, 100);
  SparseModel model(16, true, bytes);
  model.cache().create(0);
  TextIds ids;
  while (ids.size() < 3000) model.feed(0, ids = with_more(ids, random, 100));
  model.expect_holds(0, ids);
}

}  // namespace
}  // namespace kvattn::tests
