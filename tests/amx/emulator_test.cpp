// The emulator itself, on answers that were worked out from Intel's description.
#include <gtest/gtest.h>
#include <xmmintrin.h>

#include <bit>
#include <thread>

#include "by_hand.hpp"

namespace kvattn::tests::amx {
namespace {

class AmxEmulator : public ::testing::Test {
 protected:
  AmxEmulator() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_TRUE(ask_for_tiles());
  }
  ~AmxEmulator() override { release(); }

  /// Tile 0 gets one sum, and tiles 1 and 2 its factors, two steps of each.
  static void load_product(std::uint32_t sum, std::array<std::uint32_t, 2> left,
                           std::array<std::uint32_t, 2> right) {
    configure({.palette = 1, .bytes = {4, 8, 4}, .rows = {1, 1, 2}});
    load_tile<0>({{{sum}}});
    load_tile<1>({{{left[0], left[1]}}});
    load_tile<2>({{{right[0]}, {right[1]}}});
  }

  static float bf16_sum(float sum, std::array<float, 4> left, std::array<float, 4> right) {
    const auto bits = [](float x) { return std::bit_cast<std::uint32_t>(x); };
    const auto pairs = [&](const std::array<float, 4>& x) {
      return std::array{bits(x[0]) >> 16 | bits(x[1]), bits(x[2]) >> 16 | bits(x[3])};
    };
    load_product(bits(sum), pairs(left), pairs(right));
    asm volatile("tdpbf16ps %tmm2, %tmm1, %tmm0");
    return std::bit_cast<float>(stored_tile<0>()[0][0]);
  }
};

TEST_F(AmxEmulator, RoundsBFloatsToEvenWhateverTheFloatMode) {
  constexpr unsigned upwards = 0x5f80;
  const unsigned usual = _mm_getcsr();
  for (const unsigned mode : {usual, upwards}) {
    _mm_setcsr(mode);
    const float sums[] = {bf16_sum(1, {2, 3, 4, 5}, {6, -7, 8, 9}),
                          bf16_sum(0x1p24F, {1}, {1}),
                          bf16_sum(0x1p24F, {3}, {1}),
                          bf16_sum(0x1p24F, {1, 0, 1}, {1, 0, 1}),        // the sum is added last
                          bf16_sum(0, {0x1p24F, 1, 0, 1}, {1, 1, 0, 1}),  // the seconds are apart
                          bf16_sum(0, {0x1p24F, 0, 1, 1}, {1, 0, 1, 1})};
    const unsigned after = _mm_getcsr();
    _mm_setcsr(usual);
    EXPECT_EQ(after, mode);
    EXPECT_EQ(std::to_array(sums),
              (std::array{69.0F, 0x1p24F, 0x1p24F + 4, 0x1p24F + 2, 0x1p24F + 2, 0x1p24F}));
  }
}

TEST_F(AmxEmulator, TakesSubnormalsAsZeros) {
  EXPECT_EQ(bf16_sum(0, {0x1p-127F}, {0x1p100F}), 0);
  EXPECT_EQ(bf16_sum(0, {0x1p-64F}, {0x1p-63F}), 0);
  EXPECT_EQ(bf16_sum(0x1p-127F, {0x1p-63F}, {0x1p-63F}), 0x1p-126F);
}

TEST_F(AmxEmulator, MultipliesBytesWithEitherSign) {
  const auto load = [] { load_product(7, {0x010000ff, 0x0200}, {0x030000fe, 0x0500}); };
  const auto sum = [] { return static_cast<std::int32_t>(stored_tile<0>()[0][0]) - (7 + 3 + 10); };
  load();
  asm volatile("tdpbssd %tmm2, %tmm1, %tmm0");
  EXPECT_EQ(sum(), -1 * -2);
  load();
  asm volatile("tdpbsud %tmm2, %tmm1, %tmm0");
  EXPECT_EQ(sum(), -1 * 254);
  load();
  asm volatile("tdpbusd %tmm2, %tmm1, %tmm0");
  EXPECT_EQ(sum(), 255 * -2);
  load();
  asm volatile("tdpbuud %tmm2, %tmm1, %tmm0");
  EXPECT_EQ(sum(), 255 * 254);
}

TEST_F(AmxEmulator, MovesOnlyATilesShapeFromAnyAddress) {
  const Config config{.palette = 1, .bytes = {8}, .rows = {2}};
  const Tile from = numbered(0);
  configure(config);
  asm volatile("mov %0, %%r13; mov $-32, %%r12; tileloadd 260(%%r13,%%r12,4), %%tmm0"
               :
               : "r"(&from)
               : "r12", "r13", "memory");
  EXPECT_EQ(stored_tile<0>(), (Tile{{{65, 66}, {33, 34}}}));
  asm volatile("tilezero %tmm0");
  EXPECT_EQ(stored_tile<0>(), Tile{});
  load_tile<0>(from);
  configure(config);
  EXPECT_EQ(stored_tile<0>(), Tile{});
}

TEST_F(AmxEmulator, EachThreadHasItsOwnTiles) {
  const Config config{.palette = 1, .bytes = {4}, .rows = {1}};
  configure(config);
  load_tile<0>(numbered(5));
  std::thread([] { configure({.palette = 1, .bytes = {8}, .rows = {3}}); }).join();
  EXPECT_EQ(current_config(), config);
  EXPECT_EQ(stored_tile<0>()[0][0], 5);
  release();
  EXPECT_EQ(current_config(), Config{});
}

TEST_F(AmxEmulator, AnswersTheSameOnceItTakesShortcuts) {
  const auto repeat = [] {
    for (int i = 0; i < 1000; ++i) {
      const auto x = static_cast<float>(i % 256);
      ASSERT_EQ(bf16_sum(x, {x, 0, 0, 2}, {3, 0, 0, x}), 6 * x);
    }
  };
  std::thread other(repeat);
  repeat();
  other.join();
}

TEST_F(AmxEmulator, AbortsWhereACpuWouldFault) {
  EXPECT_DEATH(stored_tile<0>(), "not configured");
  EXPECT_DEATH(configure({.palette = 2}), "palette");
  EXPECT_DEATH(configure({.palette = 1, .reserved = {0, 1}}), "reserved");
  EXPECT_DEATH(configure({.palette = 1, .bytes = {68}, .rows = {1}}), "too large");
  EXPECT_DEATH(configure({.palette = 1, .bytes = {4}}), "only bytes");
  configure({.palette = 1, .bytes = {4, 8, 4, 6}, .rows = {1, 1, 3, 1}});
  EXPECT_DEATH(stored_tile<3>(), "multiple of 4");
  EXPECT_DEATH(stored_tile<4>(), "not configured");
  EXPECT_DEATH(asm volatile("tdpbf16ps %tmm2, %tmm1, %tmm0"), "do not match");
  EXPECT_DEATH(asm volatile(".byte 0xc4, 0xe2, 0x7a, 0x5c, 0xc1"), "twice");    // tmm0, tmm1, tmm0
  EXPECT_DEATH(asm volatile(".byte 0xc4, 0xe2, 0x7c, 0x49, 0xc0"), "illegal");  // VEX.L is set
}

// The style starts the program anew, so that no other test has asked.
TEST(AmxPermission, IsNeededForTheData) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  configure({.palette = 1, .bytes = {4}, .rows = {1}});
  EXPECT_DEATH(stored_tile<0>(), "no permission");
  release();
}

}  // namespace
}  // namespace kvattn::tests::amx
