// A `ModelCache`'s prompt files.
//
// version4.kv was written on x86, and has states and a mark. It must never change: every later
// release has to load it.
#include "support/files.hpp"
#include "model/plain_model.hpp"

namespace kvattn::tests {
namespace {

class ModelFile : public EachModel {
 protected:
  const Folder folder;
  const std::string path = folder / "prompt";
  const Ids prompt = ids_from(0, 400);
  ModelCache cache = model.cache();
  Text text;
};

TEST_P(ModelFile, ALoadedPromptIsAPrefixLikeAnyOther) {
  text.marks = {{20, 90, 5}};
  model.start(cache, 0, text, prompt);
  save_prompt(path, cache, 0, {.model = "plain"});

  cache = model.cache();
  const PromptInfo info = load_prompt(path, cache, 7, {.model = "plain"});
  EXPECT_EQ(info.length, 400);
  EXPECT_EQ(info.tokens, prompt);
  cache.fork(7, 8);
  cache.release(7);
  EXPECT_LE(cache.reusable(prompt), 20);
  EXPECT_EQ(model.serve(cache, prompt + Ids{1}, {}, {.marks = text.marks}), 400);
  model.feed(cache, 8, text, ids_from(0, 100));
}

TEST_P(ModelFile, ALiveSequenceKeepsItsScopeAndMayBeEmpty) {
  cache.create(0);
  save_prompt(folder / "empty", cache, 0);
  model.feed(cache, 0, text, prompt);
  save_prompt(path, cache, 0);
  cache = model.cache();
  cache.create(0, {}, {.scope = 3});
  load_prompt(path, cache, 0);
  EXPECT_EQ(cache.reusable(prompt + Ids{1}), 0);
  EXPECT_EQ(cache.reusable(prompt + Ids{1}, {.scope = 3}), 400);
  EXPECT_EQ(load_prompt(folder / "empty", cache, 0).length, 0);
  EXPECT_EQ(cache.length(0), 0);
}

TEST_P(ModelFile, AMatchLoadsOnlyTheCommonPrefix) {
  model.start(cache, 0, text, prompt);
  save_prompt(path, cache, 0);
  const Ids other = part_of(prompt, 0, 390) + ids_from(900, 50);
  cache = model.cache();
  EXPECT_EQ(load_prompt(path, cache, 0, {.match = prompt}).length, 400);
  const Index length = load_prompt(path, cache, 0, {.match = other}).length;
  EXPECT_EQ(length, model.has_states() ? 0 : 390);
  text.keep(length, {});
  model.feed(cache, 0, text, part_of(other, length, 440));
}

TEST_P(ModelFile, ALoadHeedsTheMarksOfTheNewPrompt) {
  text.marks = {{20, 90, 5}};
  model.start(cache, 0, text, prompt);
  save_prompt(path, cache, 0);
  const Ids longer = ids_from(0, 500);
  text.marks.push_back({420, 450, 0});
  cache = model.cache();
  cache.create(0, longer, text.options());
  EXPECT_EQ(load_prompt(path, cache, 0, {.match = longer}).length, 400);
  model.feed(cache, 0, text, part_of(longer, 400, 500));
  EXPECT_LE(cache.reusable(longer, {.marks = std::span(text.marks).first(1)}), 420);

  const TokenMark other[] = {{20, 90, 6}};
  cache.create(1, longer, {.marks = other});
  EXPECT_LE(load_prompt(path, cache, 1, {.match = longer}).length, 20);
}

TEST_P(ModelFile, ARefusalChangesNothing) {
  text.marks = {{20, 90, 5}};
  model.start(cache, 0, text, prompt);
  expect_refused("options.tokens are not the 400 ids",
                 [&] { save_prompt(path, cache, 0, {.tokens = ids_from(1, 400)}); });
  save_prompt(path, cache, 0, {.tokens = prompt + Ids{1}});
  const std::string file = read_file(path);
  const Index used = cache.bytes_used();
  const auto expect_damaged = [&](const std::string& bytes) {
    write_file(folder / "bad", bytes);
    EXPECT_FALSE(can_load_prompt(folder / "bad", cache, 0));
    EXPECT_THROW(load_prompt(folder / "bad", cache, 0), FileError);
  };
  expect_damaged(file + '\0');
  for (std::size_t back = 1; back < 5300; back += back < 80 || back > 4000 ? 7 : 997) {
    expect_damaged(file.substr(0, file.size() - back));
    std::string flipped = file;
    flipped[file.size() - back] ^= 1;
    expect_damaged(flipped);
  }
  EXPECT_EQ(cache.bytes_used(), used);
  model.feed(cache, 0, text, {1});

  ModelCache small = model.cache(8000);
  EXPECT_FALSE(can_load_prompt(path, small, 0));
  expect_refused<CapacityError>("a prompt of 400 tokens", [&] { load_prompt(path, small, 0); });
  EXPECT_EQ(small.sequences(), 0);
}

INSTANTIATE_TEST_SUITE_P(, ModelFile, ::testing::ValuesIn(all_models),
                         ::testing::PrintToStringParamName());

TEST(ModelFiles, GoToAndFromSingleLayers) {
  const Folder folder;
  const PlainModel model{{"compact4"}, {.owner = 0}};
  ModelCache cache = model.cache();
  Text text{.marks = {{200, 210, 1}}};
  model.start(cache, 0, text, ids_from(0, 256));
  save_prompt(folder / "a", cache, 0);
  DenseCache<Store<Compact4>> dense({1, 32}, {.capacity = 256});
  EXPECT_EQ(load_prompt(folder / "a", {dense}, 0, {.match = text.ids}).length, 200);
  EXPECT_EQ(load_prompt(folder / "a", {dense}, 0).length, 256);

  const Tokens loaded = stored(dense, 0);
  dense.truncate(0, 0);
  cache.copy_to(/*layer=*/1, 0, dense, 0);
  expect_same_bits(stored(dense, 0), loaded);

  dense.erase(0, 64, 128);
  const Ids left = ids_from(0, 64) + ids_from(128, 128);
  save_prompt(folder / "a", {dense}, 0, {.tokens = left});
  cache = model.cache();
  EXPECT_EQ(load_prompt(folder / "a", cache, 0).length, 192);
  EXPECT_LE(cache.reusable(left + Ids{1}), 64);
}

TEST(ModelFiles, RefuseOtherLayers) {
  const Folder folder;
  const PlainModel model{{"f16", {1, 32}, {.window = 16}}, {.state_bytes = 8}};
  ModelCache cache = model.cache();
  Text text;
  model.start(cache, 0, text, ids_from(0, 300));
  save_prompt(folder / "a", cache, 0);
  const auto expect_unloadable = [&](const char* words, const PlainModel& other) {
    ModelCache target = other.cache();
    expect_refused<FileError>(words, [&] { load_prompt(folder / "a", target, 0); });
  };
  expect_unloadable("1 recurrent states, and the cache 0", {{"f16", {1, 32}, {.window = 16}}});
  expect_unloadable("state 0 has 8 bytes", {{"f16", {1, 32}, {.window = 16}}, {.state_bytes = 9}});
  expect_unloadable("had a window", {{"f16"}, {.state_bytes = 8}});
  expect_unloadable("too narrow", {{"f16", {1, 32}, {.window = 200}}, {.state_bytes = 8}});
  DenseCache<Store<F16>> dense({1, 32}, {.capacity = 300});
  expect_refused<FileError>("recurrent states", [&] { load_prompt(folder / "a", {dense}, 0); });
}

TEST(ModelFiles, Version4StaysAsItIs) {
  const Folder folder;
  const std::string sample = KVATTN_FIXTURES "/version4.kv";
  const PlainModel model{{.state_bytes = 5}, {"f16"}, {.state_bytes = 70}};
  ModelCache cache = model.cache();
  Text text{.marks = {{3, 9, 0x1122334455667788}}};
  model.start(cache, 0, text, ids_from(0, 20));
  save_prompt(folder / "a", cache, 0, {.model = "sample"});
  EXPECT_TRUE(read_file(folder / "a") == read_file(sample));

  cache = model.cache();
  load_prompt(sample, cache, 0);
  EXPECT_EQ(model.serve(cache, ids_from(0, 21), {}, {.marks = text.marks}), 20);
}

}  // namespace
}  // namespace kvattn::tests
