#include <cstdlib>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

TEST(Prefetch, ChangesNoBit) {
  std::vector<StoreChoice> all = stores();
  all.insert(all.end(), {{U4<ByChannel>::format}, {Compact3::format}});
  for (const StoreChoice& keys : all) {
    for (const Index page_size : {0, 64}) {
      SCOPED_TRACE(keys.name());
      const StoreChoice values{{keys.format.precision, 32}, keys.layout};
      Subject subject(any_maker(keys, values, page_size), {{2, 64}, 4}, {});
      subject.reset(1, 700);  // enough that it is worth prefetching
      subject.append(0, subject.new_tokens(700));
      const Tensor queries = subject.new_queries(2);
      const Tensor expected = subject.attend(0, queries);
      for (const Prefetch choice : {Prefetch::l1, Prefetch::l2, Prefetch::none}) {
        expect_same_bits(subject.attend(0, queries, {.prefetch = choice}), expected);
      }
    }
  }
}

TEST(Prefetch, ThePlanFollowsTheChoice) {
  const AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {8, 128}, {1, 4096});
  const auto planned = [&](Prefetch choice) {
    detail::Recipes recipes;
    recipes.reset(cache.view(), Arithmetic::fast, 256);
    detail::PrefetchPlan plan;
    plan.reset(recipes, 4096, /*rows=*/4, choice);
    if (plan.empty()) return Prefetch::none;
    return plan.into_l1() ? Prefetch::l1 : Prefetch::l2;
  };
  for (const Prefetch choice : {Prefetch::l1, Prefetch::l2, Prefetch::none}) {
    EXPECT_EQ(planned(choice), choice);
  }
  EXPECT_EQ(planned(Prefetch::automatic), default_prefetch());
}

TEST(Prefetch, OnlyZen5GetsL1) {
  EXPECT_EQ(detail::prefetch_for(0x1a), Prefetch::l1);
  for (const unsigned family : {0U, 0x17U, 0x19U, 0x1bU}) {
    EXPECT_EQ(detail::prefetch_for(family), Prefetch::l2) << family;
  }
}

TEST(Prefetch, TheEnvironmentOverridesTheCpu) {
  EXPECT_EQ(detail::choose_prefetch("l1"), Prefetch::l1);
  EXPECT_EQ(detail::choose_prefetch("L2"), Prefetch::l2);
  EXPECT_EQ(detail::choose_prefetch("none "), Prefetch::none);
  EXPECT_EQ(detail::choose_prefetch(""), detail::choose_prefetch(nullptr));
  expect_refused("KVATTN_PREFETCH is 'l3'; it must be one of automatic, l1, l2, none",
                 [] { detail::choose_prefetch("l3"); });
}

// Whoever starts the tests on an emulated CPU says what must come of that.
TEST(Dispatch, ChoosesTheExpectedPrefetch) {
  const char* const expected = std::getenv("KVATTN_EXPECTED_PREFETCH");
  if (expected == nullptr) GTEST_SKIP() << "KVATTN_EXPECTED_PREFETCH is not set";
  EXPECT_EQ(default_prefetch(), detail::choose_prefetch(expected));
}

}  // namespace
}  // namespace kvattn::tests
