// A file loads under the hint that it was saved with, in any cache.
//
// hints_version1.kv was written by release 0.2.0, from the layers and tokens below, with pages of
// 64 tokens. It must never change.
#include <numeric>

#include "support/files.hpp"
#include "support/forgery.hpp"
#include "support/tails.hpp"

namespace kvattn::tests {
namespace {

constexpr const char* hints_path = KVATTN_FIXTURES "/hints_version1.kv";

struct HintedLayer {
  const char* config;
  const char* saved;  // what that meant for the keys when the file was written
  Index window = 0;
};

constexpr HintedLayer hinted_layers[] = {
    {"kv_cache_precision=u8", "key_cache_precision=u8"},
    {"kv_cache_precision=u8", "key_cache_precision=u8", 70},
    {"kv_cache_precision=int8", "key_cache_precision=s8"},
    {"kv_cache_precision=u4", "key_cache_precision=u8"},
    {"kv_cache_precision=int4", "key_cache_precision=s4"},
    {"kv_cache_precision=int4; key_cache_group_size=8", "key_cache_precision=s4"},
    {"kv_cache_precision=u8; values_shared_with_keys=true", "key_cache_precision=u8"}};

class HintedLayers {
 public:
  static constexpr Index length = 270;
  static constexpr Shape shape{1, 16, 8};

  /// The last layer has 4-bit by-channel keys, whose tail was shorter then.
  HintedLayers(Index page_size, bool as_saved) {
    for (const auto& [config, saved, window] : hinted_layers) {
      add(std::string(config) + ";" + (as_saved ? saved : ""), {20, page_size, window});
    }
    add("key_cache_precision=u4; key_cache_group_size=channel", {.pages = 20});
  }

  static Tokens tokens() {
    Tokens all{{length, 1, 16}, {length, 1, 8}};
    Random random(13);  // whole numbers, because libraries differ in their logarithms
    for (Tensor* const side : {&all.keys, &all.values}) {
      for (float& x : side->data) x = static_cast<float>(random.between(-99999, 99999)) / 8192;
    }
    return all;
  }

  void append_tokens() {
    const Tokens all = tokens();
    for (AnyPagedCache& cache : caches) {
      cache.append(0, all.keys,
                   cache.view().values.is_shared_with_keys() ? ConstRows{} : all.values);
      cache.trim(0);
    }
  }

  std::vector<CacheRef> layers() { return {caches.begin(), caches.end()}; }

  Tokens held(std::size_t layer) const {
    const AnyPagedCache& cache = caches[layer];
    const Index end = cache.length(0);
    return stored(cache.view(), 0, {cache.window() > 0 ? end - cache.window() : 0, end});
  }

  std::vector<AnyPagedCache> caches;

 private:
  void add(const std::string& config, const PagedSize& size) {
    caches.push_back(make_paged_cache(CacheConfig::parse(config), shape, size));
    caches.back().create(0);
  }
};

/// Keys may have been rounded to 8 bits once more.
void expect_converted(const HintedLayers& loaded, const HintedLayers& saved) {
  for (std::size_t i = 0; i < saved.caches.size(); ++i) {
    SCOPED_TRACE(i);
    EXPECT_LT(relative_error(loaded.held(i).keys, saved.held(i).keys), 0.005);
    expect_same_bits(loaded.held(i).values, saved.held(i).values);
  }
}

TEST(HintedFile, OfAnEarlierReleaseLoadsAsItIsOrUnderItsHints) {
  HintedLayers expected(64, /*as_saved=*/true);
  expected.append_tokens();
  HintedLayers same(64, /*as_saved=*/true);
  load_prompt(hints_path, same.layers(), 0);
  for (std::size_t i = 0; i < same.caches.size(); ++i) {
    expect_same_bits(same.held(i), expected.held(i));
  }

  for (const Index page_size : {64, 16}) {
    HintedLayers loaded(page_size, /*as_saved=*/false);
    EXPECT_TRUE(can_load_prompt(hints_path, loaded.layers(), 0));
    EXPECT_EQ(load_prompt(hints_path, loaded.layers(), 0).length, HintedLayers::length);
    expect_converted(loaded, expected);
  }
}

TEST(HintedFile, AShorterTailIsFilledFromTheCodes) {
  HintedLayers loaded(64, /*as_saved=*/false);
  load_prompt(hints_path, loaded.layers(), 0);
  const Tensor coded = stored(loaded.caches.back().view(), 0, {128, 192}).keys;
  loaded.caches.back().truncate(0, 200);
  EXPECT_LT(relative_error(stored(loaded.caches.back().view(), 0, {128, 192}).keys, coded),
            0x1p-11);
}

TEST(HintedFile, MatchesAPrefixWhileItIsConverted) {
  std::vector<std::int32_t> ids(265);
  std::iota(ids.begin(), ids.end(), 0);
  HintedLayers loaded(64, /*as_saved=*/false);
  EXPECT_EQ(load_prompt(hints_path, loaded.layers(), 0, {.match = ids}).length, 265);
  EXPECT_LT(relative_error(loaded.held(0).keys, HintedLayers::tokens().keys.slice(0, 265)), 0.006);
}

TEST(HintedFile, WithIdsThatMayBeFromBeforeAnEditMatchesNothing) {
  // The sample, with two more ids than it has tokens.
  std::string file = read_file(hints_path);
  const std::size_t end = description_end(file);
  file.insert(end, 8, '\0');
  set_number(file, 32, HintedLayers::length + 2);
  const Folder folder;
  write_file(folder / "a", with_checksums(file));
  HintedLayers loaded(64, /*as_saved=*/true);
  EXPECT_EQ(load_prompt(folder / "a", loaded.layers(), 0, {.match = std::array{0, 1, 2}}).length,
            0);
  EXPECT_EQ(load_prompt(folder / "a", loaded.layers(), 0).length, HintedLayers::length);
}

TEST(HintedFile, ConvertsTheLargestKeysBesideAnyValues) {
  const Folder folder;
  Tensor keys(128, 1, 4, 65504);
  for (Index t = 0; t < 128; t += 3) keys.at(t, 0, 0) = -65504;
  const CacheConfig config = CacheConfig::parse("u8; value_cache_precision=bf16");
  AnyDenseCache dense = make_dense_cache(config, {1, 4}, {1, 128});
  dense.append(0, keys, keys);
  save_prompt(folder / "a", {dense}, 0);
  AnyPagedCache paged = detail::with_sequences(make_paged_cache(config, {1, 4}, {8, 16}), 1);
  load_prompt(folder / "a", {paged}, 0);
  EXPECT_LT(relative_error(stored(paged, 0).keys, keys), 0.002);
}

TEST(HintedFile, MovesBetweenSmallPagesAndLargeOnes) {
  const Folder folder;
  for (const auto& [from, to] : {std::pair{16, 64}, {64, 16}}) {
    HintedLayers saved(from, /*as_saved=*/false);
    saved.append_tokens();
    save_prompt(folder / "a", saved.layers(), 0);
    HintedLayers loaded(to, /*as_saved=*/false);
    load_prompt(folder / "a", loaded.layers(), 0);
    expect_converted(loaded, saved);
  }
}

}  // namespace
}  // namespace kvattn::tests
