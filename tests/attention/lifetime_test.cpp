// The library works in destructors that run after those of the memory that it keeps for a thread.
#include <cstdlib>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// Uses both things that a thread keeps: a plan, and room to sort a batch. The answer is 3.
float append_and_attend() {
  constexpr Index sequences = 100;
  AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {1, 32}, {sequences, 1});
  std::vector<Request> falling;
  for (Index i = sequences; i-- > 0;) falling.push_back({i});
  const Tensor threes(sequences, 1, 32, 3);
  cache.append(falling, threes, threes);
  Tensor outputs(sequences, 1, 32);
  attend(cache, falling, threes, outputs);
  return outputs.data.back();
}

struct AttendsAtItsEnd {
  void (*report)(float answer);
  ~AttendsAtItsEnd() {  // NOLINT(bugprone-exception-escape): that would fail the test
    report(append_and_attend() + append_and_attend());
  }
};

TEST(Lifetime, AThreadLocalsDestructorMayAttend) {
  static float answer = 0;
  for (const bool attended_before : {true, false}) {
    answer = 0;
    std::thread([&] {
      thread_local const AttendsAtItsEnd last{[](float got) { answer = got; }};
      if (attended_before) append_and_attend();
    }).join();
    EXPECT_EQ(answer, 6);
  }
}

TEST(Lifetime, AGlobalsDestructorMayAttend) {
  const auto program = [] {
    static const AttendsAtItsEnd last{[](float got) { std::_Exit(static_cast<int>(got)); }};
    append_and_attend();
    std::exit(0);
  };
  ::testing::GTEST_FLAG(death_test_style) = "threadsafe";  // earlier tests leave threads behind
  EXPECT_EXIT(program(), ::testing::ExitedWithCode(6), "");
}

}  // namespace
}  // namespace kvattn::tests
