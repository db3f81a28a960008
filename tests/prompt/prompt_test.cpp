#include <numeric>

#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

using Ids = std::vector<std::int32_t>;

Ids counting_ids(Index count) {
  Ids ids(to_size(count));
  std::iota(ids.begin(), ids.end(), 100);
  return ids;
}

TEST(Prompt, LoadsWithoutLossIntoAnyLayoutAndContainer) {
  const Folder folder;
  const Shape shape{3, 64, 32};
  const Tokens tokens = Random(12).tokens(230, shape);  // more than one chunk, as f32
  for (const StoreChoice& from : stores(std::array{Tiled::layout})) {
    AnyDenseCache source = make_cache(from, from, shape, {1, 300});
    append(source, 0, tokens);
    const Tokens expected = stored(source.view(), 0, {0, 230});
    save_prompt(folder / "a", {source}, 0);
    Index page_size = 16;
    for (const Layout& layout : all_layouts()) {
      const StoreChoice to{from.format, layout};
      SCOPED_TRACE(to.name());
      AnyPagedCache paged = paged_maker(to, to, page_size)(shape, 1, 230);
      page_size = page_size == 256 ? 16 : 2 * page_size;
      EXPECT_EQ(load_prompt(folder / "a", {paged}, 0).length, 230);
      expect_same_bits(stored(paged.view(), 0, {0, 230}), expected);
      if (!layout.tiled && layout.order[0] != 1) continue;
      save_prompt(folder / "b", {paged}, 0);
      EXPECT_TRUE(read_file(folder / "b") == read_file(folder / "a"));
      AnyDenseCache dense = make_cache(to, to, shape, {2, 230});
      load_prompt(folder / "b", {dense}, 1);
      expect_same_bits(stored(dense.view(), 1, {0, 230}), expected);
    }
  }
}

/// A full layer, a windowed one in another format, and an encoder's with another length.
struct Model {
  static constexpr Shape shape{1, 32};
  AnyDenseCache full = make_dense_cache({}, shape, {2, 210});
  AnyPagedCache windowed;
  AnyPagedCache encoder = paged_maker({F32::format}, {F32::format}, 16)(shape, 2, 16);
  std::vector<CacheRef> layers = {full, windowed, encoder};

  explicit Model(const PagedSize& size = {20, 16, 40, 4, 8})
      : windowed(detail::with_sequences(
            make_paged_cache(to_config({U8<32>::format}, {U4<32>::format}), shape, size), 2)) {}

  void compute(const Tokens& tokens) {
    append(full, 1, tokens);
    append(windowed, 1, tokens);
  }

  std::vector<std::uint32_t> answers() const {
    Tensor all(0, 1, 32);
    for (const CacheRef& layer : layers) {
      Tensor output(1, 1, 32);
      attend(layer, 1, Random(1).tensor(1, 1, 32), output, {.window = 40, .keep_first = 4});
      all.extend(output);
    }
    return all.bits();
  }
};

class SavedModel : public ::testing::Test {
 protected:
  SavedModel() {
    saved_.compute(tokens_);
    saved_.windowed.trim(1);  // which frees 16 to 143
    append(saved_.encoder, 1, tokens_.slice(0, 9));
    save_prompt(path_, saved_.layers, 1, {.model = "tiny", .tokens = ids_});
  }

  Folder folder_;
  std::string path_ = folder_ / "book.kv";
  Tokens tokens_ = Random(13).tokens(200, Model::shape);
  Ids ids_ = counting_ids(200);
  Model saved_;
};

TEST_F(SavedModel, LayersMayDifferInFormatContainerLengthAndWindow) {
  const std::string before = read_file(path_);
  for (const PagedSize& size : {PagedSize{5, 16, 40, 4}, {3, 64, 40, 4}, {1, 256}, {5, 32}}) {
    Model model(size);
    model.compute(tokens_.slice(50, 3));
    const PromptInfo info = load_prompt(path_, model.layers, 1, {.model = "tiny"});
    EXPECT_EQ(info.length, 200);
    EXPECT_EQ(info.model, "tiny");
    EXPECT_EQ(info.tokens, ids_);
    EXPECT_EQ(model.encoder.length(1), 9);
    EXPECT_EQ(model.answers(), saved_.answers());
    expect_refused("freed", [&] { stored(model.windowed.view(), 1, {143, 144}); });
  }
  EXPECT_TRUE(read_file(path_) == before);
}

TEST_F(SavedModel, MatchLoadsThePrefixThatEveryLayerCanGoOnFrom) {
  for (const auto& [shared, loaded] :
       {std::pair{200, 200}, {190, 190}, {184, 184}, {183, 16}, {100, 16}, {11, 11}, {0, 0}}) {
    SCOPED_TRACE(shared);
    Ids ids = counting_ids(230);
    ids[to_size(shared)] = -1;
    Model model;
    EXPECT_EQ(load_prompt(path_, model.layers, 1, {.match = ids}).length, loaded);
    ASSERT_EQ(model.full.length(1), loaded);
    ASSERT_EQ(model.windowed.length(1), loaded);
    if (loaded == 0) continue;
    model.compute(tokens_.slice(loaded, 200 - loaded));
    EXPECT_EQ(model.answers(), saved_.answers());
  }
  EXPECT_EQ(load_prompt(path_, saved_.layers, 1, {.match = counting_ids(5)}).length, 5);
  EXPECT_EQ(load_prompt(path_, saved_.layers, 1, {.match = Ids{}}).length, 0);
}

TEST_F(SavedModel, MatchTakesNoRiskWithAWindowThatIsNoLongerKnown) {
  Model unbounded({20, 16});
  load_prompt(path_, unbounded.layers, 1);
  save_prompt(path_, unbounded.layers, 1, {.tokens = ids_});
  EXPECT_EQ(load_prompt(path_, unbounded.layers, 1, {.match = counting_ids(150)}).length, 16);
}

TEST_F(SavedModel, TheLengthIsWhatTheCachesHoldWhateverIdsWereSaved) {
  for (const auto& [ids, length] : {std::pair{9, 9}, {30, 200}, {201, 200}, {0, 200}}) {
    save_prompt(path_, saved_.layers, 1, {.tokens = counting_ids(ids)});
    EXPECT_EQ(load_prompt(path_, saved_.layers, 1).length, length) << ids;
  }
  expect_refused<FileError>("no ids",
                            [&] { load_prompt(path_, saved_.layers, 1, {.match = ids_}); });
}

TEST_F(SavedModel, LoadingLeavesAForkAlone) {
  const Tokens before = stored(saved_.windowed.view(), 1, {150, 200});
  saved_.windowed.fork(1, 5);
  load_prompt(path_, saved_.layers, 1, {.match = counting_ids(3)});
  saved_.compute(tokens_.slice(0, 200));
  expect_same_bits(stored(saved_.windowed.view(), 5, {150, 200}), before);
}

TEST_F(SavedModel, WhatDoesNotFitIsNamedAndNoLayerChanges) {
  Model model;
  model.compute(tokens_.slice(50, 3));
  append(model.encoder, 1, tokens_.slice(7, 1));
  const auto before = model.answers();
  const auto refused = [&](auto kind, const char* words, detail::List<CacheRef> layers,
                           const LoadOptions& options = {}) {
    EXPECT_FALSE(can_load_prompt(path_, layers, 1, options));
    expect_refused<decltype(kind)>(words, [&] { load_prompt(path_, layers, 1, options); });
    EXPECT_EQ(model.answers(), before);
  };
  const FileError file("");
  refused(file, "for the model 'tiny', not 'large'", model.layers, {.model = "large"});
  refused(file, "3 layers, and there are 2 caches", {model.full, model.windowed});
  AnyDenseCache other = make_dense_cache({}, {2, 32}, {2, 9});
  refused(file, "layer 2 has another shape: 1 heads", {model.full, model.windowed, other});
  other = make_dense_cache({}, Model::shape, {2, 9});
  refused(file, "layer 2 has another format: keys f32 and values f32, and the cache f16 and f16",
          {model.full, model.windowed, other});
  other = make_dense_cache({.kv_cache_precision = Precision::f32}, Model::shape, {2, 8});
  refused(CapacityError(""), "layer 2, 9 tokens do not fit", {model.full, model.windowed, other});
  Model cramped({3, 16, 40, 4});
  refused(CapacityError(""), "need 4 pages", {model.full, cramped.windowed, model.encoder});
  Model wide({20, 16, 57, 4});
  refused(file, "too narrow a window", {model.full, wide.windowed, model.encoder});

  expect_refused("same cache", [&] { load_prompt(path_, {model.full, model.full}, 1); });
  expect_refused("const", [&] { load_prompt(path_, {std::as_const(model.full)}, 1); });
  expect_refused("not live", [&] { load_prompt(path_, {model.windowed}, 2); });
  expect_refused("layers is 0", [&] { load_prompt(path_, {}, 1); });
  EXPECT_TRUE(can_load_prompt(path_, model.layers, 1));
  EXPECT_EQ(model.answers(), before);
}

}  // namespace
}  // namespace kvattn::tests
