// A `ModelCache`'s steps: what they take, what they refuse, and that they change all or nothing.
#include "model/plain_model.hpp"
#include "support/allocations.hpp"
#include "support/files.hpp"

namespace kvattn::tests {
namespace {

class ModelStep : public EachModel {
 protected:
  ModelCache cache = model.cache();
  Text text;
};

TEST_P(ModelStep, OneThatIsDroppedLeavesEvenLaterCutsAsTheyWere) {
  const Folder folder;
  model.start(cache, 0, text, ids_from(0, 250));
  save_prompt(folder / "before", cache, 0);
  for (const Index count : {1, 5, 6, 7, 64, 300}) {
    Text other = text;
    other.add(ids_from(9000, count));
    const std::vector<Feed> feeds{{0, &other, count}};
    Step step = PlainModel::begin(cache, feeds);
    model.run(step, feeds);
    if (count > 1 && count <= 64) step.keep(0, 250, {251, 253});
    EXPECT_EQ(cache.length(0), 250);
    step.undo();
    save_prompt(folder / "after", cache, 0);
    EXPECT_TRUE(read_file(folder / "after") == read_file(folder / "before")) << count;
    EXPECT_LE(cache.reusable(other.ids + Ids{1}), 250);
  }
}

TEST_P(ModelStep, OtherCallsAndStepsGoOnWhileOneIsOpen) {
  model.start(cache, 0, text, ids_from(0, 100));
  Text forked = text;
  text.add({7});
  const std::vector<Feed> feeds{{0, &text, 1}};
  Step step = PlainModel::begin(cache, feeds);
  model.run(step, feeds, 1);
  step.undo();
  step = PlainModel::begin(cache, feeds);
  EXPECT_FALSE(cache.can_truncate(0, 0));
  expect_refused("in an open step", [&] { cache.release(0); });
  expect_refused("in an open step", [&] { cache.truncate(0, 0); });
  expect_refused("in an open step", [&] { cache.begin(0, {1}).undo(); });
  model.run(step, feeds);
  cache.fork(0, 1);
  ModelCache moved = std::move(cache);
  model.feed(moved, 1, forked, {8, 9});
  step.commit();
  model.feed(moved, 0, text, {1});
  model.feed(moved, 1, forked, {1});
  expect_refused("has ended", [&] { step.commit(); });
}

TEST_P(ModelStep, ACommitNeedsEveryLayer) {
  cache.create(0);
  text.add({1, 2});
  const std::vector<Feed> feeds{{0, &text, 2}};
  Step step = PlainModel::begin(cache, feeds);
  model.run(step, feeds, 1);
  expect_refused("cannot commit the step", [&] { step.commit(); });
  EXPECT_TRUE(step.is_open());
  EXPECT_EQ(cache.length(0), 0);
}

/// Each allocation fails in turn. A call may do without one, but only an Error may escape.
TEST_P(ModelStep, ALackOfMemoryChangesNoSequence) {
  const Folder folder;
  const Ids prompt = ids_from(0, 200);
  model.start(cache, 0, text, prompt);
  save_prompt(folder / "prompt", cache, 0);
  const std::string path = folder / "prompt";
  const Ids other = part_of(prompt, 0, 190) + ids_from(900, 1200);
  const std::vector<std::uint32_t> before = model.stored_bits(cache, 0);
  for (long spared = 0, failed = 1; failed > 0; ++spared) {
    {
      const FailingAllocations failing(spared, Shortage::from_then_on);
      try {
        cache.begin(0, other).undo();
        cache.fork(0, 1);
        cache.checkpoint(1);
        if (cache.can_erase(1, 150, 160)) cache.erase(1, 150, 160);
        cache.create(2, other, {.scope = spared % 2});
        load_prompt(path, cache, 2);
      } catch (const Error&) {
        EXPECT_TRUE(failing.has_failed());
      }
      failed = failing.has_failed() ? 1 : 0;
      for (const Index id : {1, 2}) {
        if (cache.contains(id)) cache.release(id);
      }
    }
    ASSERT_TRUE(model.stored_bits(cache, 0) == before);
  }
  model.feed(cache, 0, text, {1});
  cache.release(0);
  cache.drop_prefixes();
  EXPECT_EQ(cache.bytes_used(), 0);
}

INSTANTIATE_TEST_SUITE_P(, ModelStep, ::testing::ValuesIn(all_models),
                         ::testing::PrintToStringParamName());

using Compact = Store<Compact4>;

TEST(ModelCalls, ALayerMayHaveItsOwnRequestsAndOptions) {
  const PlainModel model{{"compact4"}};
  Text text;
  text.add(ids_from(0, 400));
  const Tokens tokens = model.tokens(0, text, 0, 400);
  const Tensor bias_values = tokens.values.slice(0, 13);
  const std::int32_t last[] = {3, 399};
  const Request whole{.queries = 400, .bias = bias(bias_values.data.data(), 1, 1, 400)};
  const Request selected{.queries = 1, .selection = {last, 2}};
  const Options options{.window = 300, .softcap = 5};

  DenseCache<Compact> dense({1, 32}, {.capacity = 400});
  Tensor wanted(400, 1, 32);
  Tensor wanted_last(1, 1, 32);
  append_and_attend(dense, {whole}, tokens.keys, tokens.values, tokens.keys, wanted, options);
  attend(dense, {selected}, tokens.keys.slice(399, 1), wanted_last);

  ModelCache cache({layer_spec<Compact>({1, 32}), reader_spec(0), reader_spec(0)}, {1 << 24});
  cache.create(0);
  Step step = cache.begin(0, text.ids);
  Tensor found(400, 1, 32);
  Tensor found_last(1, 1, 32);
  expect_refused("must attend after layer 0", [&] { step.attend(1, {}, {}, tokens.keys, found); });
  step.append(0, tokens.keys, tokens.values, Threads{3});
  step.attend_with({whole}, 1, {}, {}, tokens.keys, found, options, Threads{3});
  step.attend_with({selected}, 2, {}, {}, tokens.keys.slice(399, 1), found_last);
  step.commit();
  EXPECT_TRUE(found.bits() == wanted.bits());
  EXPECT_TRUE(found_last.bits() == wanted_last.bits());
}

TEST(ModelCalls, ALayerThatFailedCanBeTriedAgain) {
  ModelCache cache({layer_spec<Compact>({1, 32}), state_spec(8)}, {1 << 24});
  cache.create(4);
  const Tensor good(3, 1, 32, 1);
  const Tensor bad(3, 1, 32, 90000);
  Tensor out(3, 1, 32);
  Step step = cache.begin(4, {1, 2, 3});
  expect_refused("values hold 90000", [&] { step.attend(0, good, bad, good, out); });
  expect_refused("they must be 3 x", [&] { step.append(0, good.slice(0, 2), good); });
  expect_refused("layer is 2", [&] { step.attend(2, good, good, good, out); });
  expect_refused("it has a state", [&] { step.attend(1, good, good, good, out); });
  expect_refused("has no state", [&] { step.state(0, 4); });
  expect_refused("must have the sequence", [&] {
    step.attend_with({{5, 3}}, 0, good, good, good, out);
  });
  step.attend(0, good, good, good, out, Threads{2});
  expect_refused("already", [&] { step.attend(0, good, good, good, out); });
  cache.create(5);
  expect_refused("sequence 5 is not in this step", [&] { step.state(1, 5); });
  step.state(1, 4);
  step.commit();
  EXPECT_EQ(out.data, good.data);
  expect_refused("no recurrent state is saved there; the nearest before is at 0",
                 [&] { cache.truncate(4, 2); });
  expect_refused("its recurrent states would not follow", [&] { cache.erase(4, 0, 1); });
  EXPECT_EQ(cache.length(4), 3);
}

TEST(ModelCalls, RefusesBadArguments) {
  const LayerSpec layer = layer_spec<Store<F16>>({1, 32});
  const auto make = [](const std::vector<LayerSpec>& layers, const ModelSize& size) {
    return ModelCache(layers, size);
  };
  expect_refused("number of layers is 0", [&] { make({}, {1 << 20}); });
  expect_refused("size.bytes is 0", [&] { make({layer}, {}); });
  expect_refused("layer 1 is empty", [&] { make({layer, {}}, {1 << 20}); });
  expect_refused("an earlier one with keys", [&] { make({reader_spec(1), layer}, {1 << 20}); });
  expect_refused("an earlier one with keys", [&] { make({state_spec(1), reader_spec(0)}, {99}); });
  expect_refused("options.window is -1", [] { layer_spec<Store<F16>>({1, 32}, {.window = -1}); });
  expect_refused("bytes of a state is 0", [] { state_spec(0); });

  ModelCache cache = make({layer}, {1 << 20});
  cache.create(1);
  const TokenMark crossed[] = {{0, 5, 1}, {4, 6, 1}};
  const Index parents[] = {0};
  expect_refused("live already", [&] { cache.create(1); });
  expect_refused("live already", [&] { cache.fork(1, 1); });
  expect_refused("sequence 2 is not live", [&] { cache.release(2); });
  expect_refused("not overlap", [&] { cache.create(2, {1}, {.marks = crossed}); });
  expect_refused("one for each of its 2", [&] { cache.begin({{1, 2}}, {1}).undo(); });
  expect_refused("twice", [&] { cache.can_begin({{1, 1}, {1, 1}}); });
  expect_refused("parent of query 0",
                 [&] { cache.can_begin({{.sequence = 1, .parents = parents}}); });
  EXPECT_FALSE(cache.can_begin({{1, Index{1} << 55}}));
  EXPECT_FALSE(cache.can_truncate(1, 1));
  EXPECT_EQ(cache.sequences(), 1);
}

}  // namespace
}  // namespace kvattn::tests
