// version3.kv was written on x86, and holds sequences that were cut and edited. It must never
// change: every instruction set and every later release must load it whole.
#include "support/files.hpp"
#include "support/tails.hpp"

namespace kvattn::tests {
namespace {

constexpr const char* version3_path = KVATTN_FIXTURES "/version3.kv";

class UsedLayers {
 public:
  UsedLayers() {
    caches_.push_back(make_cache({Compact3::format}, {Compact4::format}, shape_, {1, 700, false}));
    caches_.push_back(
        make_cache({U4<ByChannel>::format}, {U8<8>::format}, shape_, {1, 700, false}));
  }

  /// It leaves three pins, and a worn tile among them that was encoded on nested grids.
  void use() {
    for (const Index prefix : {40, 100, 150, 200, 100, 170}) serve(prefix);
    for (AnyDenseCache& cache : caches_) cache.erase(0, 160, 162);
  }

  void serve(Index prefix) {
    Tokens tokens{{300, 1, 8}, {300, 1, 8}};
    Random random(to_size(prefix));  // whole numbers, because libraries differ in their logarithms
    for (Tensor* const side : {&tokens.keys, &tokens.values}) {
      for (float& x : side->data) x = static_cast<float>(random.between(-99999, 99999)) / 8192;
    }
    for (AnyDenseCache& cache : caches_) {
      append(cache, 0, tokens);
      cache.truncate(0, prefix);
    }
  }

  std::vector<CacheRef> layers() { return {caches_.begin(), caches_.end()}; }
  Tokens held(std::size_t layer) const { return stored(caches_[layer], 0); }

 private:
  Shape shape_{1, 8};
  std::vector<AnyDenseCache> caches_;
};

TEST(HistoryFixture, EveryInstructionSetStoresTheSameBytes) {
  const Folder folder;
  UsedLayers caches;
  caches.use();
  save_prompt(folder / "a", caches.layers(), 0, {.model = "fixture", .fingerprint = 3});
  EXPECT_TRUE(read_file(folder / "a") == read_file(version3_path));
}

TEST(HistoryFixture, LoadsWholeAndGoesOnAsItWould) {
  UsedLayers used;
  used.use();
  UsedLayers loaded;
  EXPECT_EQ(load_prompt(version3_path, loaded.layers(), 0, {.fingerprint = 3}).length, 168);
  for (const Index prefix : {168, 140, 90, 90, 30}) {
    for (const std::size_t layer : {0U, 1U}) expect_same_bits(loaded.held(layer), used.held(layer));
    used.serve(prefix);
    loaded.serve(prefix);
  }
}

}  // namespace
}  // namespace kvattn::tests
