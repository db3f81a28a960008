#include "tune/advice.hpp"

#include "support.hpp"

namespace kvattn::bench {
namespace {

using ::testing::ElementsAre;

constexpr Layout plain = Order<0, 2, 1, 3>::layout;

/// Rounds that take `seconds`, off by `noise` to either side in turn.
Samples rounds_of(double seconds, double noise = 0) {
  Samples samples;
  for (int round = 0; round < 20; ++round) samples.add(seconds + (round % 2 == 0 ? noise : -noise));
  return samples;
}

Measurement finalist(const StoreChoice& store, double seconds, double error) {
  Measurement one;
  one.choice = {store, store};
  one.step = rounds_of(seconds);
  one.errors.total = error;
  return one;
}

TEST(Samples, AreSlowerOnlyByAMarginAndInMostRounds) {
  EXPECT_TRUE(rounds_of(1.1).slower_than(rounds_of(1)));
  EXPECT_FALSE(rounds_of(1).slower_than(rounds_of(1.1)));
  EXPECT_FALSE(rounds_of(1.02).slower_than(rounds_of(1)));
  EXPECT_FALSE(rounds_of(1.1, 0.3).slower_than(rounds_of(1)));
}

TEST(Advice, CallsATieATieAndThenPrefersTiled) {
  Results results;
  results.finalists = {finalist({F16::format, plain}, 1, 1e-4), finalist({F16::format}, 1.01, 1e-4),
                       finalist({F32::format}, 2, 1e-7)};
  const Advice advice = advise(results, 0.02);
  EXPECT_THAT(advice.ranks, ElementsAre(1, 1, 3));
  EXPECT_TRUE(advice.tied(0));
  EXPECT_FALSE(advice.tied(2));
  EXPECT_EQ(advice.best, 1);
  EXPECT_FALSE(advice.best_plain);
}

TEST(Advice, TakesTheFastestWithinTheErrorLimit) {
  Results results;
  results.finalists = {finalist({U4<32>::format}, 1, 0.1), finalist({U8<32>::format}, 2, 0.007)};
  results.packed = {finalist({U4<32>::format, plain}, 1.5, 0.1),
                    finalist({U8<32>::format, plain}, 3, 0.007)};
  EXPECT_EQ(advise(results, 0.2).best, 0);
  EXPECT_EQ(advise(results, 0.02).best, 1);
  EXPECT_EQ(advise(results, 0.02).best_plain, 1);
  EXPECT_TRUE(advise(results, 0.02).within_limit);
  EXPECT_EQ(advise(results, 0).best, 1);
  EXPECT_FALSE(advise(results, 0).within_limit);
}

TEST(Advice, LeavesTheDefaultPrefetchUnlessAnotherIsClearlyFaster) {
  const std::vector<PrefetchTrial> trials = {{Prefetch::l1, rounds_of(1.5)},
                                             {Prefetch::l2, rounds_of(1)},
                                             {Prefetch::none, rounds_of(1.01)}};
  EXPECT_EQ(advise_prefetch(trials, Prefetch::l1), Prefetch::l2);
  EXPECT_EQ(advise_prefetch(trials, Prefetch::l2), Prefetch::l2);
  EXPECT_EQ(advise_prefetch(trials, Prefetch::none), Prefetch::none);
}

}  // namespace
}  // namespace kvattn::bench
