// version2.kv was written on x86, and holds the compact formats. It must never change: every
// instruction set and every later release must load it whole.
#include "support/files.hpp"
#include "support/forgery.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr const char* version2_path = KVATTN_FIXTURES "/version2.kv";

/// Long enough that each layer has an exact head, codes that its tail lacks, and a partial tile.
class CompactLayers {
 public:
  static constexpr Index length = 260;

  CompactLayers() {
    add({Compact4::format}, {Compact3::format}, {1, 32, 24}, 0);
    add({Compact3::format}, {Compact4::format}, {1, 20, 16}, 0);
    add({U8<8>::format}, {Compact3::format}, {1, 8, 128}, 3);
  }

  void append_fixture_tokens() {
    Random random(12);  // whole numbers, because libraries differ in their logarithms
    for (AnyPagedCache& cache : caches_) {
      Tokens tokens{{length, 1, cache.shape().key_dim}, {length, 1, cache.shape().value_dim}};
      for (Tensor* const side : {&tokens.keys, &tokens.values}) {
        for (float& x : side->data) x = static_cast<float>(random.between(-99999, 99999)) / 8192;
      }
      append(cache, 0, tokens);
      cache.trim(0);
    }
  }

  std::vector<CacheRef> layers() { return {caches_.begin(), caches_.end()}; }

  /// Of all the tokens that each layer holds.
  std::vector<std::vector<std::uint32_t>> bits() const {
    std::vector<std::vector<std::uint32_t>> all;
    for (const AnyPagedCache& cache : caches_) {
      for (const detail::Range range : detail::find_sequence(cache.view(), 0).extent.held()) {
        const Tokens held = stored(cache.view(), 0, range);
        all.insert(all.end(), {held.keys.bits(), held.values.bits()});
      }
    }
    return all;
  }

 private:
  void add(const StoreChoice& keys, const StoreChoice& values, const Shape& shape, Index window) {
    const PagedSize size{.pages = 5, .window = window, .keep_first = 4, .slack = 1};
    caches_.push_back(make_paged_cache(to_config(keys, values), shape, size));
    caches_.back().create(0);
  }

  std::vector<AnyPagedCache> caches_;
};

TEST(CompactFixture, EveryInstructionSetStoresTheSameBytes) {
  const Folder folder;
  CompactLayers caches;
  caches.append_fixture_tokens();
  save_prompt(folder / "a", caches.layers(), 0, {.model = "fixture"});
  EXPECT_TRUE(body_of(read_file(folder / "a")) == body_of(read_file(version2_path)));
}

TEST(CompactFixture, LoadsWhole) {
  CompactLayers appended;
  appended.append_fixture_tokens();
  CompactLayers loaded;
  EXPECT_EQ(load_prompt(version2_path, loaded.layers(), 0).length, CompactLayers::length);
  EXPECT_TRUE(loaded.bits() == appended.bits());
}

}  // namespace
}  // namespace kvattn::tests
