#include <cstdlib>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

// Whoever starts the tests under an emulator, or with KVATTN_ISA, says what must come of that.
TEST(Dispatch, ChoosesTheExpectedKernels) {
  const char* const expected = std::getenv("KVATTN_EXPECTED_ISA");
  if (expected == nullptr) GTEST_SKIP() << "KVATTN_EXPECTED_ISA is not set";
  EXPECT_STREQ(isa(), expected);
}

}  // namespace
}  // namespace kvattn::tests
