// A thread's rounding mode changes nothing that the library stores or computes.
#include <cfenv>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr int directed_modes[] = {FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD};

/// Threads that are started meanwhile inherit the mode.
class RoundingMode {
 public:
  explicit RoundingMode(int mode) : mode_(mode) { std::fesetround(mode); }
  RoundingMode(const RoundingMode&) = delete;
  RoundingMode& operator=(const RoundingMode&) = delete;
  ~RoundingMode() {
    volatile float tiny = 0x1p-30F;
    const bool directed = 1 + tiny != 1 || 1 - tiny != 1;
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(directed, mode_ != FE_TONEAREST) << "the caller's mode must come back";
  }

 private:
  int mode_;
};

TEST(FloatMode, CodesAreRoundedToNearest) {
  Tensor row(1, 1, 4);
  row.data = {0, 255, 100.9F, 100.1F};
  for (const int mode : directed_modes) {
    AnyDenseCache cache = make_cache({U8<4>::format}, {U8<4>::format}, {1, 4}, {.capacity = 1});
    const RoundingMode rounding(mode);
    cache.append(0, row, row);
    EXPECT_EQ(stored(cache.view(), 0, {0, 1}).keys.data, (std::vector<float>{0, 255, 101, 100}));
  }
}

TEST(FloatMode, SubnormalHalvesAreRoundedToNearest) {
  for (const int mode : directed_modes) {
    const RoundingMode rounding(mode);
    volatile float above = 0x1.cp-24F;
    volatile float below = 0x1.4p-24F;
    EXPECT_EQ(Half(above).bits, 2);
    EXPECT_EQ(Half(below).bits, 1);
  }
}

/// The results of every call that computes.
std::vector<Tensor> results_in(int mode, const StoreChoice& keys, const StoreChoice& values) {
  const Shape shape{2, 64};
  Random random(5);
  const Tokens tokens = random.tokens(400, shape);
  const Tensor queries = random.tensor(2, 8, 64);
  AnyDenseCache cache = make_cache(keys, values, shape, {.capacity = 400});
  AnyDenseCache copy = make_cache({S8<32>::format}, {F16::format}, shape, {.capacity = 400});
  std::vector<Tensor> results(3, queries);
  std::vector<float> lse[2] = {std::vector<float>(16), std::vector<float>(16)};

  const RoundingMode rounding(mode);
  cache.append(0, tokens.keys, tokens.values, Threads{2});
  attend(cache, 0, queries, results[0], {.softcap = 5, .lse = lse[0]}, Threads{2});
  cache.truncate(0, 100);
  copy_sequence(cache, 0, copy, 0);
  attend(copy, 0, queries, results[1], {.lse = lse[1]});
  merge({{results[0], lse[0]}, {results[1], lse[1]}}, results[2]);
  for (const CacheView& view : {cache.view(), copy.view()}) {
    const Tokens held = stored(view, 0, {0, 100});
    results.insert(results.end(), {held.keys, held.values});
  }
  return results;
}

TEST(FloatMode, NoBitDependsOnIt) {
  std::vector<StoreChoice> all = stores(std::array{Tiled::layout});
  all.insert(all.end(), {{U4<ByChannel>::format}, {Compact3::format}});
  for (const StoreChoice& keys : all) {
    SCOPED_TRACE(keys.name());
    const StoreChoice values{{keys.format.precision, 32}};
    const std::vector<Tensor> usual = results_in(FE_TONEAREST, keys, values);
    for (const int mode : directed_modes) {
      const std::vector<Tensor> got = results_in(mode, keys, values);
      for (std::size_t i = 0; i < usual.size(); ++i) expect_same_bits(got[i], usual[i]);
    }
  }
}

}  // namespace
}  // namespace kvattn::tests
