#include <cmath>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

template <class T>
float from_bits(int bits) {
  T x;
  x.bits = static_cast<std::uint16_t>(bits);
  return static_cast<float>(x);
}

TEST(Half, EveryFiniteValueIsWhatTheStandardSays) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const auto significand = static_cast<float>((bits & 0x3ff) + (exponent == 0 ? 0 : 0x400));
    const float value = std::ldexp(significand, std::max(exponent, 1) - 25);
    ASSERT_EQ(from_bits<Half>(bits), value);
    ASSERT_EQ(from_bits<Half>(bits | 0x8000), -value);
    ASSERT_EQ(Half(value).bits, bits);
  }
}

template <class T>
void expect_ties_to_even(int largest) {
  for (int bits = 0; bits < largest; ++bits) {
    const float low = from_bits<T>(bits);
    const float tie = low + (from_bits<T>(bits + 1) - low) / 2;
    ASSERT_EQ(T(tie).bits, bits + (bits & 1));
    ASSERT_EQ(T(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(T(-std::nextafter(tie, detail::infinity)).bits, (bits + 1) | 0x8000);
  }
}

TEST(Half, RoundsToNearestWithTiesToEven) { expect_ties_to_even<Half>(0x7bff); }
TEST(BFloat16, RoundsToNearestWithTiesToEven) { expect_ties_to_even<BFloat16>(0x7f7f); }

TEST(Half, KeepsInfinityAndNan) {
  EXPECT_EQ(Half(65519.0F).bits, 0x7bff);
  EXPECT_EQ(Half(65520.0F).bits, 0x7c00);
  EXPECT_EQ(from_bits<Half>(0xfc00), -detail::infinity);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(detail::not_a_number))));
  EXPECT_TRUE(std::isnan(static_cast<float>(BFloat16(__builtin_bit_cast(float, 0x7f800001)))));
}

}  // namespace
}  // namespace kvattn::tests
