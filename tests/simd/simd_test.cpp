#include <kvattn/core/half.hpp>
#include <kvattn/simd/simd.hpp>

#include <gtest/gtest.h>

#include <cmath>

namespace kvattn::tests {
namespace {

namespace simd = detail::simd;

float first_lane(simd::Floats x) {
  float lanes[simd::lanes];
  simd::store_floats(lanes, x);
  return lanes[0];
}

std::uint16_t first_word(simd::Words x) {
  std::uint16_t words[simd::lanes];
  simd::store_words(words, x);
  return words[0];
}

TEST(Simd, TheFlagsChoseTheKernels) { EXPECT_STREQ(simd::isa_name, KVATTN_EXPECTED_ISA); }

TEST(Simd, Exp2IsAccurate) {
  for (int i = 0; i < 100000; ++i) {
    const float x = 16 - static_cast<float>(i) * 0.0014F;
    ASSERT_NEAR(first_lane(simd::exp2(x)) / std::exp2(static_cast<double>(x)), 1, 3e-7) << x;
  }
  EXPECT_EQ(first_lane(simd::exp2(0.0F)), 1);
  EXPECT_EQ(first_lane(simd::exp2(-127.0F)), 0);
  EXPECT_EQ(first_lane(simd::exp2(-1e38F)), 0);
  EXPECT_TRUE(std::isnan(first_lane(simd::exp2(std::nanf("")))));
}

TEST(Simd, AnyLessSeesEveryLane) {
  EXPECT_FALSE(simd::any_less(simd::zero(), simd::zero()));
  for (int lane = 0; lane < simd::lanes; ++lane) {
    float numbers[simd::lanes] = {};
    numbers[lane] = 1;
    EXPECT_TRUE(simd::any_less(simd::zero(), simd::load_floats(numbers))) << lane;
    EXPECT_FALSE(simd::any_less(simd::load_floats(numbers), simd::zero())) << lane;
  }
}

template <int Distance>
void expect_swaps_from() {
  if constexpr (Distance < simd::lanes) {
    float numbers[simd::lanes];
    for (int i = 0; i < simd::lanes; ++i) numbers[i] = static_cast<float>(i);
    simd::store_floats(numbers, simd::swap_lanes<Distance>(simd::load_floats(numbers)));
    for (int i = 0; i < simd::lanes; ++i) EXPECT_EQ(numbers[i], i ^ Distance) << Distance;
    expect_swaps_from<2 * Distance>();
  }
}

TEST(Simd, SwapsLanesAtEveryDistance) { expect_swaps_from<1>(); }

TEST(Simd, TanhIsAccurate) {
  for (int i = -40000; i < 40000; ++i) {
    const float x = std::exp(static_cast<float>(i) / 1000);
    ASSERT_NEAR(first_lane(simd::tanh(simd::splat(-x))) / std::tanh(static_cast<double>(x)), -1,
                5e-7)
        << x;
  }
}

TEST(Simd, ConversionsAgreeWithTheScalarOnes) {
  for (std::uint64_t bits = 0; bits <= UINT32_MAX; bits += 0x1001) {
    const auto x = __builtin_bit_cast(float, static_cast<std::uint32_t>(bits));
    const simd::Words halves = simd::to_halves(simd::splat(x));
    const simd::Words bfloats = simd::to_bfloats(simd::splat(x));
    if (std::isnan(x)) {
      ASSERT_TRUE(std::isnan(first_lane(simd::from_halves(halves))));
      ASSERT_TRUE(std::isnan(first_lane(simd::from_bfloats(bfloats))));
    } else {
      ASSERT_EQ(first_word(halves), Half(x).bits);
      ASSERT_EQ(first_word(bfloats), BFloat16(x).bits);
      ASSERT_EQ(first_lane(simd::from_halves(halves)), static_cast<float>(Half(x)));
    }
  }
}

TEST(Simd, BFloatDotsPairTheirLanesAndRoundToNearest) {
  float low[simd::lanes];
  float high[simd::lanes];
  for (int i = 0; i < simd::lanes; ++i) {
    low[i] = static_cast<float>(i + 1) * 0.999F;
    high[i] = static_cast<float>(i + 1) * 4.004F;
  }
  const auto pairs = [](simd::Floats a, simd::Floats b) {
    return simd::pair_bfloats(simd::round_factors(a), simd::round_factors(b));
  };
  float sums[simd::lanes];
  simd::store_floats(
      sums, simd::dot_bfloats(pairs(simd::load_floats(low), simd::load_floats(high)),
                              pairs(simd::splat(1.0F), simd::splat(-8.0F)), simd::splat(0.5F)));
  for (int i = 0; i < simd::lanes; ++i) EXPECT_EQ(sums[i], 0.5 - 31 * (i + 1)) << i;
}

}  // namespace
}  // namespace kvattn::tests
