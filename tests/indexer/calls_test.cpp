// The indexer's calls: batches, trees, windows, plans, and what is refused.
#include <kvattn/kvattn.hpp>

#include "indexer/support.hpp"
#include "support/allocations.hpp"

namespace kvattn::tests {
namespace {

TEST(Indexer, ABatchsSelectionServesAttention) {
  Random random(1);
  const Index lengths[] = {900, 3, 200, 40};
  std::vector<Request> batch = {{0, 2}, {1, 3}, {2, 0}, {3, 1}};
  PagedCache<Store<F16>, NoValues> index({1, 16}, {.pages = 100, .page_size = 16});
  DenseCache<Store<F32>> cache({2, 8}, {4, 900});
  for (Index id = 0; id < 4; ++id) {
    index.create(id);
    index.append(id, random.tensor(lengths[id], 1, 16));
    append(cache, id, random.tokens(lengths[id], {2, 8}));
  }
  IndexerCall all = random_call(random, 6, 4, 16);
  all.options.lists = 2;
  all.top = {.count = 5, .block = 16};
  std::vector<std::int32_t> entries(60);
  const TopKeys top{entries, 5, 16};
  const Tensor queries = random.tensor(6, 4, 8);
  Tensor outputs(6, 4, 8);
  for (int layer = 0; layer < 2; ++layer) {  // the second's batch has a selection already
    assign_selection(
        batch, select_keys(index, batch, all.queries, all.weights, top, all.options, Threads{3}));
    attend(cache, batch, queries, outputs);
  }
  for (Index row = 0; const Request& request : batch) {
    IndexerCall one = all;
    one.queries = all.queries.slice(row, request.queries);
    one.weights.assign(all.weights.begin() + 4 * row,
                       all.weights.begin() + 4 * (row + request.queries));
    one.request.sequence = request.sequence;
    const std::vector<std::int32_t> own = one.select(index.view());
    Tensor expected(request.queries, 4, 8);
    attend(cache,
           {{request.sequence, request.queries, {}, {}, 0, {}, {}, {}, {}, {own, 5, 16, true}}},
           queries.slice(row, request.queries), expected);
    EXPECT_EQ(outputs.slice(row, request.queries).bits(), expected.bits());
    row += request.queries;
  }
  expect_refused("in lists of 7", [&] { assign_selection(batch, {entries, 7}); });
  expect_refused("as many for each",
                 [&] { assign_selection(batch, {std::span(entries).first(7)}); });
}

TEST(Indexer, PadsFewKeysAndPrefersEarlierOnes) {
  const AnyDenseCache cache = index_cache({F32::format}, filled({1, 2, 2, -1, 2, 0}));
  IndexerCall call{filled({1, 1, 1, 1, 1, 1})};
  call.top.count = 2;
  EXPECT_EQ(call.select(cache.view()),
            (std::vector<std::int32_t>{0, -1, 0, 1, 1, 2, 1, 2, 1, 2, 1, 2}));

  call = {.queries = filled({1, 1, 1, 1, 1}),
          .request = {.position = 0},
          .options = {.pool = 2},
          .top = {.count = 2, .unfinished = true}};
  EXPECT_EQ(call.select(cache.view()),
            (std::vector<std::int32_t>{0, -1, 0, -1, 0, 1, 1, -1, 1, 2}));
  const AnyDenseCache empty = index_cache({F32::format}, filled({}));
  call.queries = filled({1});
  EXPECT_EQ(call.select(empty.view()), (std::vector<std::int32_t>{0, -1}));
}

TEST(Indexer, ANodeSeesOnlyItsAncestors) {
  const AnyDenseCache cache = index_cache({F16::format}, filled({1, 5, 4, 3, 2}));
  const Index parents[] = {-1, -1, 0, 1};
  IndexerCall call{
      .queries = filled({1, 1, 1, 1}), .request = {.parents = parents}, .top = {.count = 2}};
  EXPECT_EQ(call.select(cache.view()), (std::vector<std::int32_t>{0, 1, 0, 2, 1, 3, 2, 4}));

  const Index roots[] = {-1, -1, -1};
  call = {.queries = filled({1, 1, 1}),
          .request = {.parents = roots},
          .top = {.count = 2, .keep_last = 2}};
  const AnyDenseCache falling = index_cache({F16::format}, filled({5, 4, 3, 2, 1}));
  EXPECT_EQ(call.select(falling.view()), (std::vector<std::int32_t>{1, 2, 1, 3, 1, 4}));
}

TEST(Indexer, KeepsToItsCachesWindow) {
  Random random(2);
  PagedCache<Store<F32>, NoValues> cache({1, 8}, {.pages = 40, .window = 100, .keep_first = 4});
  cache.create(0);
  Tensor keys(0, 1, 8);
  for (int i = 0; i < 10; ++i) {
    keys.extend(random.tensor(70, 1, 8));
    cache.append(0, keys.slice(keys.tokens - 70, 70));
  }
  IndexerCall call = random_call(random, 3, 2, 8);
  call.top.count = 20;
  const Tensor scores = call.scores(cache.view(), 700);
  for (Index query = 0; query < 3; ++query) {
    const std::vector<double> all = call.reference(keys, query);
    for (Index key = 0; key < 700; ++key) {
      if (key < 4 || (key > 597 + query && key <= 697 + query)) {
        EXPECT_NEAR(scores.at(query, 0, key), all[to_size(key)], 1e-4);
      } else {
        EXPECT_EQ(scores.at(query, 0, key), hidden_key);
      }
    }
  }
  EXPECT_EQ(call.select(cache.view()), call.best_of(scores));
}

TEST(Indexer, WritesScoresOfAnyTypeAndStride) {
  Random random(3);
  const AnyDenseCache cache = index_cache({F16::format}, random.tensor(100, 1, 8));
  const IndexerCall call = random_call(random, 3, 2, 8);
  const Tensor expected = call.scores(cache.view(), 101);
  std::vector<Half> halves(303);
  score_keys(cache, 0, call.queries, call.weights, rows(halves.data(), 3, 1, 101, {1, 0, 3}));
  for (Index i = 0; i < 303; ++i) {
    EXPECT_EQ(halves[to_size(i)].bits, Half(expected.at(i % 3, 0, i / 3)).bits);
  }
}

TEST(IndexerPlan, WorksInBoundedMemoryThatItKeeps) {
  Random random(4);
  const Tensor keys = random.tensor(20000, 1, 4);
  AnyDenseCache cache = index_cache({F16::format}, keys);
  for (const Index queries : {1, 300}) {
    const IndexerCall call = random_call(random, queries, 1, 4);
    std::vector<std::int32_t> entries(to_size(queries * 2048));
    IndexerPlan plan;
    const auto run = [&](Index length) {
      plan.prepare(cache.view(), {{0, queries, length - queries}}, call.queries, call.weights,
                   TopKeys{entries, 2048}, {}, 4);
      for (int thread = 4; thread-- > 0;) plan.work(thread, 4);
    };
    run(300);
    const long before = allocation_count();
    run(20000);
    EXPECT_EQ(allocation_count(), before);
    EXPECT_LE(plan.workspace_bytes(), Index{4} * 8 << 20);
    IndexerCall same = call;
    same.top.count = 2048;
    EXPECT_TRUE(std::ranges::equal(plan.selection().entries, same.select(cache.view())));
  }
  expect_refused("has no selection", [] { IndexerPlan().selection(); });
}

TEST(IndexerPlan, TakesNoMemoryForKeysThatCannotExist) {
  const AnyDenseCache cache = index_cache({F16::format}, filled({1, 2, 3}));
  std::vector<std::int32_t> entries(1 << 20);
  const Tensor query = filled({1});
  IndexerPlan plan;
  plan.prepare(cache.view(), {{}}, query, {}, TopKeys{entries, 1 << 20}, {}, 16);
  EXPECT_LT(plan.workspace_bytes(), 1 << 21);
  plan.work(0, 1);
  EXPECT_EQ(std::ranges::count(plan.selection().entries, -1), (1 << 20) - 3);
}

TEST(Indexer, RefusesWhatIsWrong) {
  Random random(5);
  const AnyDenseCache cache = index_cache({F16::format}, random.tensor(100, 1, 8));
  const float zeros[200] = {};
  const Index parents[] = {-1, -1};
  const auto expect_wrong = [&](const char* words, auto change) {
    IndexerCall call = random_call(random, 2, 2, 8);
    call.top.count = 4;
    change(call);
    expect_refused(words, [&] { call.select(cache.view()); });
  };
  expect_wrong("top.count", [](IndexerCall& c) { c.top.count = 0; });
  expect_wrong("top.block", [](IndexerCall& c) { c.top.block = 0; });
  expect_wrong("top.keep_first", [](IndexerCall& c) { c.top.keep_first = 5; });
  expect_wrong("top.keep_last", [](IndexerCall& c) { c.top.keep_first = c.top.keep_last = 3; });
  expect_wrong("needs a pool", [](IndexerCall& c) { c.top.unfinished = true; });
  expect_wrong("options.lists", [](IndexerCall& c) { c.options.lists = 3; });
  expect_wrong("options.scale", [](IndexerCall& c) { c.options.scale = detail::spoiled_score; });
  expect_wrong("options.pool", [](IndexerCall& c) { c.options.pool = 0; });
  expect_wrong("has no position", [](IndexerCall& c) { c.options.pool = 4; });
  expect_wrong("3 head weights", [](IndexerCall& c) { c.weights.pop_back(); });
  expect_wrong("queries are", [&](IndexerCall& c) { c.queries = random.tensor(2, 2, 9); });
  expect_wrong("sequence is 1", [](IndexerCall& c) { c.request.sequence = 1; });
  expect_wrong("must be for 1", [&](IndexerCall& c) { c.request.bias = bias(zeros, 1, 2, 100); });
  expect_wrong("cannot be a tree", [&](IndexerCall& c) {
    c.options.pool = 4;
    c.request.parents = parents;
  });

  expect_wrong("cannot be a tree", [&](IndexerCall& c) {
    c.top.block = 4;
    c.request.parents = parents;
  });
  expect_wrong("needs causal", [](IndexerCall& c) {
    c.options = {.causal = false, .pool = 4};
    c.top.unfinished = true;
  });

  const IndexerCall call = random_call(random, 2, 2, 8);
  std::int32_t entries[7];
  expect_refused("size of top.entries", [&] {
    select_keys(cache, 0, call.queries, {}, {entries, 4});
  });
  expect_refused("they must have 100", [&] { call.scores(cache.view(), 99); });
  const DenseCache<Store<F16>> two_heads({2, 8}, {1, 10});
  expect_refused("must have one", [&] { call.scores(two_heads.view(), 99); });
  const DenseCache<Store<U8<ByChannel>>, Store<F16>> by_channel({1, 8}, {1, 10});
  expect_refused("cannot be by channel", [&] { call.scores(by_channel.view(), 99); });
  expect_refused("has no keys", [&] { call.scores({}, 99); });
}

}  // namespace
}  // namespace kvattn::tests
