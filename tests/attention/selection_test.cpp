// Selected keys: long lists, MLA, the caller's memory, and what is refused.
#include <algorithm>

#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

std::vector<std::int32_t> draw_entries(Random& random, Index count, Index blocks) {
  std::vector<std::int32_t> entries(to_size(count));
  for (std::int32_t& entry : entries) {
    entry = static_cast<std::int32_t>(random.between(-1, blocks - 1));
  }
  return entries;
}

TEST(Selection, IsSortedWithEachEntryOnce) {
  Random random(1);
  for (const Index most : {Index{1}, Index{200}, Index{70000}, Index{INT32_MAX}}) {
    const std::vector<std::int32_t> entries = draw_entries(random, 500, most);
    std::vector<std::int32_t> sorted(1000);
    detail::sort_entries(entries, sorted.data());
    std::vector<std::int32_t> expected = entries;
    std::erase(expected, -1);
    std::sort(expected.begin(), expected.end());
    expected.erase(std::unique(expected.begin(), expected.end()), expected.end());
    expected.resize(500, -1);
    sorted.resize(500);
    EXPECT_EQ(sorted, expected);
  }
}

TEST(Selection, LongListsAreSplitAmongThreadsWithTheSameBits) {
  const Threads threads{3};
  const StoreChoice shared_keys{U8<16>::format, Order<0, 2, 1, 3>::layout};
  const StoreChoice shared_values{shared_keys.format, shared_keys.layout, true};
  for (Subject subject : {make_subject({F16::format}, {U8<16>::format}, {{2, 16}, 4}, threads),
                          make_subject(compact_stores[1], compact_stores[0], {{2, 16}, 2}, threads),
                          make_subject(shared_keys, shared_values, {{1, 48, 24}, 70}, threads)}) {
    subject.reset(1, 1500);
    subject.append(0, subject.new_tokens(1500));
    for (const Index block : {1, 16, 40}) {
      const Index count = 1200 / block;
      const bool per_head = block != 16;
      const Index lists = per_head ? subject.shape.heads : 1;
      const auto entries =
          draw_entries(subject.random, 2 * lists * count, detail::ceil_div(1500, block));
      const Index heads[] = {1};
      std::vector<float> weights(3000);
      const Request request{.queries = 2,
                            .weights = {weights, heads, 1500},
                            .selection = {entries, count, block, per_head}};
      const Tensor queries = subject.new_queries(2);
      const Options options = subject.completed();
      const Tensor outputs = subject.attend({request}, queries);
      detail::FeatureAccuracy accuracy;
      accuracy.add(outputs, {}, weights,
                   detail::Reference(queries, subject.appended(0), options, request),
                   detail::Reference(queries, subject.stored(0), options, request));
      subject.expect_accurate(accuracy.outputs);
      subject.expect_accurate(accuracy.weights);
      Tensor alone = subject.new_outputs(2);
      attend(subject.cache().view(), {request}, queries, alone, options);
      expect_same_bits(alone, outputs);
    }
  }
}

TEST(Selection, SingleKeysAreReadInPlaceWhereTheDimIsInnermost) {
  const auto kernels_for = [](const StoreChoice& keys, const StoreChoice& values, Index block) {
    AnyDenseCache cache = make_cache(keys, values, {1, 64}, {1, 64});
    const Tensor tokens(64, 1, 64);
    cache.append(0, tokens, tokens);
    const std::int32_t entries[] = {3};
    Tensor outputs(1, 1, 64);
    Plan plan;
    plan.prepare(cache.view(), {{.selection = {entries, 1, block}}}, tokens.slice(0, 1), outputs);
    return plan.key_kernels() + " " + plan.value_kernels();
  };
  const Layout by_token = Order<0, 2, 1, 3>::layout;
  for (const StoreChoice& store : stores(std::array{by_token})) {
    EXPECT_EQ(kernels_for(store, store, 1), kernels_for(store, store, 16)) << store.name();
    EXPECT_EQ(kernels_for(store, store, 1).find("decoded"), std::string::npos) << store.name();
  }
  EXPECT_EQ(kernels_for({U4<ByChannel>::format, by_token}, {U8<32>::format, by_token}, 1),
            "dim-innermost/f32 dim-innermost/i16");
  EXPECT_EQ(kernels_for({F16::format}, {F16::format}, 1), "decoded/f32 tiled/f32");
}

/// MLA in the caller's pages of 16, of which only those with selected keys exist.
TEST(Selection, NothingButTheVisibleSelectedKeysCountsInTheCallersMemory) {
  Random random(2);
  const std::int32_t table[] = {1, -1, 0, -1, 2};
  const Index lengths[] = {70};
  for (const Index heads : {2, 64}) {
    for (const Index block : {1, 16}) {
      Tensor memory = random.tensor(48, 1, 24);
      const auto keys = store_view<F32, Order<0, 1, 2, 3>>(memory.data.data(), {3, 16, 1, 24});
      const CacheView view{
          keys, shared_with_keys(keys, 16), lengths, {.entries = table, .stride = 5}};
      const std::vector<std::int32_t> entries =
          block == 1 ? std::vector{69, 3, 33, 34} : std::vector{4, 0, 2, -1};
      bool mask[70];
      std::fill_n(mask, 70, true);
      mask[34] = false;
      Request request{.bias = bias(mask, 1, 1, 70), .selection = {entries, 4, block}};
      const Tensor queries = random.tensor(1, heads, 24);
      const auto outputs = [&] {
        Tensor result(1, heads, 16);
        attend(view, {request}, queries, result, {.scale = 0.2F});
        return result;
      };
      const Tensor clean = outputs();
      for (const Index slot_token : {Index{2}, Index{38}, block == 1 ? 20 : Index{47}}) {
        std::ranges::fill(memory.row(slot_token, 0), detail::not_a_number);
      }
      expect_same_bits(outputs(), clean);
      mask[34] = true;
      mask[33] = false;
      EXPECT_TRUE(std::isnan(outputs().data[0]));
      const std::int32_t missing[] = {static_cast<std::int32_t>(20 / block)};
      request.selection = {missing, 1, block};
      expect_refused("block table", outputs);
    }
  }
}

TEST(Selection, RefusesWhatLiesBeyondTheSequenceOrTheArray) {
  Subject subject = make_subject({F16::format}, {F16::format}, {{2, 8}});
  subject.reset(1, 100);
  subject.append(0, subject.new_tokens(33));
  const Tensor queries = subject.new_queries(1);
  const auto select = [&](const std::vector<std::int32_t>& entries, Selection selection) {
    selection.entries = entries;
    return subject.attend({{.selection = selection}}, queries);
  };
  expect_refused("entry 33", [&] { select({33}, {.count = 1}); });
  expect_refused("entry 3", [&] { select({0, 3}, {.count = 2, .block = 16}); });
  expect_refused("entry -2", [&] { select({-2}, {.count = 1}); });
  expect_refused("entry 1", [&] { select({1}, {.count = 1, .block = Index{1} << 50}); });
  expect_refused("selection.count is 0", [&] { select({1}, {}); });
  expect_refused("selection.block is 0", [&] { select({1}, {.count = 1, .block = 0}); });
  expect_refused("selection.entries is 1", [&] { select({1}, {.count = 1, .per_head = true}); });
  expect_refused("per_head is false", [&] { select({1, 2}, {.count = 1}); });
  expect_refused("selection.count is 0", [&] { select({}, {.block = 16}); });
  expect_refused("selection.entries is 0", [&] { select({}, {.count = 1}); });
  expect_same_bits(select({-1, -1}, {.count = 2}), Tensor(1, 2, 8));
  expect_same_bits(select({2, 0, 1, 2}, {.count = 4, .block = 16}), subject.attend(0, queries));
  expect_same_bits(select({0}, {.count = 1, .block = Index{1} << 50}), subject.attend(0, queries));
}

TEST(Selection, AGrowingSequenceCausesNoAllocation) {
  AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {1, 8}, {1, 3000});
  const Tensor tokens(100, 1, 8);
  const std::vector<std::int32_t> entries(2000, 5);
  const Index parents[] = {-1};
  Tensor outputs(1, 1, 8);
  const Tensor queries = outputs;
  Plan plan;
  long count = 0;
  for (Index step = 0; step < 30; ++step) {
    cache.append(0, tokens, tokens);
    plan.prepare(cache.view(), {{.parents = parents, .selection = {entries, 2000}}}, queries,
                 outputs, {}, 2);
    if (step == 0) count = allocation_count();
  }
  EXPECT_EQ(allocation_count(), count);
}

}  // namespace
}  // namespace kvattn::tests
