// A step that fails has changed nothing, and one that succeeded is undone by one `truncate`.
#include <stdexcept>

#include "support/allocations.hpp"
#include "support/decoding.hpp"

namespace kvattn::tests {
namespace {

class StepUndo : public DecodingTest {
 protected:
  void step(const Options& options = {}, detail::ExecutorRef executor = {}) {
    append_and_attend(cache_, 0, added_.keys, added_.values, own_queries_, outputs_, options,
                      executor);
  }

  /// Also what a rollback and later appends would find.
  void expect_unchanged() {
    ASSERT_EQ(cache_.length(0), first);
    AnyPagedCache copy = cache_.clone();
    AnyPagedCache expected = start(first, cache_.window());
    for (const Index length : {first, first - 64}) {
      for (AnyPagedCache* const cache : {&copy, &expected}) cache->truncate(0, length);
      expect_same_bits(stored(copy.view(), 0, {length - window, length}),
                       stored(expected.view(), 0, {length - window, length}));
    }
  }

  static constexpr Index first = 500;
  static constexpr Index window = 256;
  AnyPagedCache cache_ = start(first, window);
  Tokens added_ = tokens_.slice(first, 400);
  Tensor own_queries_ = queries_.slice(first, 400);
  Tensor outputs_ = own_queries_;
};

TEST_P(StepUndo, OneTruncateGoesBackThroughAWindow) {
  for (int turn = 0; turn < 3; ++turn) {
    step();
    cache_.truncate(0, first);
  }
  const Tokens held = stored(cache_.view(), 0, {first - window, first});
  const Tokens expected = tokens_.slice(first - window, window);
  EXPECT_LT(relative_error(held.keys, expected.keys),
            1.2 * one_rounding(GetParam(), shape_, &Tokens::keys));
}

TEST_P(StepUndo, BadArgumentsChangeNothing) {
  const Index free = cache_.free_pages();
  expect_refused("options.softcap", [&] { step({.softcap = -1}); });
  expect_refused("keeps only 256", [&] { step({.window = 300}); });
  expect_refused("has freed", [&] {
    append_and_attend(cache_, {{.queries = 400, .position = 100}}, added_.keys, added_.values,
                      own_queries_, outputs_, {.causal = false});
  });
  added_.values.data.back() = -90000;
  expect_refused("values hold -90000", [&] { step(); });
  added_ = tokens_.slice(first, 399);
  expect_refused("queries are 400", [&] { step(); });
  const Tokens many = random_.tokens(2600, shape_);
  Tensor queries(2600, query_heads, 32);
  Tensor outputs = queries;
  expect_refused<CapacityError>(
      "pages", [&] { append_and_attend(cache_, 0, many.keys, many.values, queries, outputs); });
  EXPECT_EQ(cache_.free_pages(), free);
  expect_unchanged();
}

/// Throws in place of its run with that number.
struct Faltering {
  int* runs_left;

  static int threads() { return 2; }
  void run(int shares, Task task) const {
    if ((*runs_left)-- == 0) throw std::runtime_error("no threads");
    Serial::run(shares, task);
  }
};

TEST_P(StepUndo, AnExecutorThatThrowsInAnyRoundChangesNothing) {
  cache_ = start(first);
  int failures = 0;
  for (int runs_left = 0; cache_.length(0) == first; runs_left = ++failures) {
    try {
      step({}, Faltering{&runs_left});
    } catch (const std::runtime_error&) {
      expect_unchanged();
    }
  }
  EXPECT_GT(failures, 4);
}

TEST_P(StepUndo, RunningOutOfMemoryChangesNothing) {
  cache_ = start(first);
  std::thread([&] {  // which has no scratch memory yet
    fail_each_allocation(
        Shortage::once, [&] { step(); }, [&](const Error&) { expect_unchanged(); });
  })
      .join();
  EXPECT_EQ(cache_.length(0), first + 400);
}

INSTANTIATE_TEST_SUITE_P(Tails, StepUndo, ::testing::ValuesIn(stores_with_tails),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace kvattn::tests
