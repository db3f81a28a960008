// version1.kv was written on x86, and holds every format of its time. It must never change: every
// instruction set and every later release must load it whole.
#include <numeric>

#include "support/files.hpp"
#include "support/forgery.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr const char* fixture_path = KVATTN_FIXTURES "/version1.kv";
constexpr Shape fixture_shape{1, 32, 16};
constexpr Index fixture_length = 70;

struct FixtureLayer {
  const char* formats;
  Index window = 0;
};

constexpr FixtureLayer fixture_layers[] = {
    {"key_cache_precision=f32; value_cache_precision=f16"},
    {"key_cache_precision=f16; value_cache_precision=bf16"},
    {"key_cache_precision=bf16; value_cache_precision=f32", 20},
    {"key_cache_precision=u8; value_cache_precision=s8; key_cache_group_size=8"},
    {"key_cache_precision=s8; value_cache_precision=u8; value_cache_group_size=8"},
    {"key_cache_precision=u4; value_cache_precision=s4; key_cache_group_size=16"},
    {"key_cache_precision=s4; value_cache_precision=u4"},
    {"key_cache_precision=u8; value_cache_precision=u4; key_cache_group_size=channel"},
    {"key_cache_precision=u4; value_cache_precision=s4; key_cache_group_size=channel"}};

/// The fixture's layers, and last of all one whose values are shared with its keys.
class FixtureCaches {
 public:
  explicit FixtureCaches(const std::string& layout) {
    for (const auto& [formats, window] : fixture_layers) {
      add(formats + ("; kv_cache_layout=" + layout), window);
    }
    add("key_cache_precision=u8; key_cache_group_size=16; key_cache_layout=0,2,1,3; "
        "values_shared_with_keys=true",
        0);
  }

  void append_fixture_tokens() {
    Tokens tokens{{fixture_length, 1, 32}, {fixture_length, 1, 16}};
    Random random(11);  // whole numbers, because libraries differ in their logarithms
    for (Tensor* const side : {&tokens.keys, &tokens.values}) {
      for (float& x : side->data) x = static_cast<float>(random.between(-99999, 99999)) / 8192;
    }
    for (AnyPagedCache& cache : caches_) {
      cache.append(0, tokens.keys,
                   cache.view().values.is_shared_with_keys() ? ConstRows{} : tokens.values);
      cache.trim(0);
    }
  }

  std::vector<CacheRef> layers() { return {caches_.begin(), caches_.end()}; }

  /// Of each layer's keys and values, as far as its window goes.
  std::vector<std::vector<std::uint32_t>> bits() const {
    std::vector<std::vector<std::uint32_t>> all;
    for (const AnyPagedCache& cache : caches_) {
      const Index window = cache.view().owner.retention.window;
      const Tokens held =
          stored(cache.view(), 0, {window == 0 ? 0 : fixture_length - window, fixture_length});
      all.insert(all.end(), {held.keys.bits(), held.values.bits()});
    }
    return all;
  }

 private:
  void add(const std::string& text, Index window) {
    const PagedSize size{
        .pages = 8, .page_size = window == 0 ? 64 : 16, .window = window, .slack = 1};
    caches_.push_back(make_paged_cache(CacheConfig::parse(text), fixture_shape, size));
    caches_.back().create(0);
  }

  std::vector<AnyPagedCache> caches_;
};

std::vector<std::int32_t> fixture_ids() {
  std::vector<std::int32_t> ids(fixture_length);
  std::iota(ids.begin(), ids.end(), 1000);
  return ids;
}

TEST(PromptFixture, EveryInstructionSetStoresTheSameBytes) {
  const Folder folder;
  for (const char* layout : {"tiled", "0,2,1,3", "0,2,3,1"}) {
    FixtureCaches caches(layout);
    caches.append_fixture_tokens();
    save_prompt(folder / "a", caches.layers(), 0, {.model = "fixture", .tokens = fixture_ids()});
    EXPECT_TRUE(body_of(read_file(folder / "a")) == body_of(read_file(fixture_path))) << layout;
  }
}

TEST(PromptFixture, LoadsWholeIntoAnyLayout) {
  FixtureCaches appended("tiled");
  appended.append_fixture_tokens();
  for (const char* layout : {"tiled", "0,1,2,3", "0,2,3,1"}) {
    FixtureCaches loaded(layout);
    const PromptInfo info = load_prompt(fixture_path, loaded.layers(), 0, {.model = "fixture"});
    EXPECT_EQ(info.length, fixture_length);
    EXPECT_EQ(info.tokens, fixture_ids());
    EXPECT_TRUE(loaded.bits() == appended.bits()) << layout;
  }
}

}  // namespace
}  // namespace kvattn::tests
