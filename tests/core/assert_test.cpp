// Assertions abort where KVATTN_ASSERTIONS is defined, and elsewhere evaluate nothing.
#include <gtest/gtest.h>

#include <kvattn/core/compiler.hpp>

#include <set>

namespace {

constexpr int half_of_even(int number) noexcept {
  KVATTN_ASSERT(number % 2 == 0);
  return number / 2;
}
static_assert(half_of_even(6) == 3);

#ifdef KVATTN_ASSERTIONS

TEST(AssertDeathTest, AFalseConditionAbortsAndNamesItsPlace) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(half_of_even(7), "assert_test.cpp:[0-9]+: assertion failed: number % 2 == 0");
  EXPECT_DEATH(kvattn::detail::assume(half_of_even(6) == 4), "assertion failed");
}

#else

TEST(Assert, EvaluatesNothingByDefault) {
  std::set<int> seen;
  KVATTN_ASSERT(!seen.insert(1).second);
  EXPECT_TRUE(seen.empty());
}

#endif

}  // namespace
