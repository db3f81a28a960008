#include <gtest/gtest-spi.h>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

#ifdef _OPENMP
using TwoThreads = OpenMP;
#else
using TwoThreads = Threads;  // cross compilers often lack OpenMP
#endif

bool register_stores() {
  for (const StoreChoice& store : stores()) {
    std::vector<testing::Layer> layers = {{{2, 64}, 8}};
    if (store.layout.tiled) layers.insert(layers.end(), {{{1, 128}, 1}, {{1, 96, 32}, 7}});
    testing::register_conformance("Conformance_" + identifier(store), maker(store, store), layers,
                                  Threads{3});
  }
  for (const StoreChoice& store : stores(std::array{Tiled::layout}, WholeHead)) {
    testing::register_conformance("Conformance_odd_" + identifier(store), maker(store, store),
                                  {{{1, 80}, 2}, {{2, 6}, 6}}, TwoThreads{2});
  }
  const StoreChoice latent{U8<16>::format, Order<0, 1, 2, 3>{}};
  testing::register_conformance("Conformance_latent",
                                maker(latent, {latent.format, latent.layout, true}),
                                {{{1, 80, 64}, 16}}, Threads{2});
  Index page_size = 16;
  for (const StoreChoice& store : stores(std::array{Tiled::layout, Order<1, 2, 0, 3>::layout})) {
    testing::register_conformance("Conformance_paged_" + identifier(store),
                                  paged_maker(store, store, page_size), {{{2, 32}, 6}}, Threads{2});
    page_size = page_size == 128 ? 16 : 2 * page_size;
  }
  return true;
}

bool register_channels() {
  for (const Format format : {U8<ByChannel>::format, U4<ByChannel>::format}) {
    const StoreChoice values{{format.precision, WholeHead}};
    for (const Layout& layout : typical_layouts) {
      const StoreChoice keys{format, layout};
      std::vector<testing::Layer> layers = {{{2, 64}, 8}};
      if (layout.tiled) layers.insert(layers.end(), {{{1, 80}, 1}, {{2, 6}, 6}});
      testing::register_conformance("Conformance_" + identifier(keys), maker(keys, values), layers,
                                    Threads{3});
    }
    testing::register_conformance("Conformance_paged_" + identifier({format}),
                                  paged_maker({format}, values, 64), {{{2, 32}, 6}}, Threads{2});
  }
  return true;
}

bool register_compact() {
  for (const StoreChoice& store : compact_stores) {
    testing::register_conformance("Conformance_" + identifier(store), maker(store, store),
                                  {{{2, 64}, 8}, {{1, 80, 96}, 3}, {{2, 6}, 6}}, Threads{3});
  }
  const auto [four, three] = compact_stores;
  testing::register_conformance("Conformance_paged_compact", paged_maker(four, three, 64),
                                {{{1, 192, 128}, 4}}, Threads{2});
  return true;
}

[[maybe_unused]] const bool registered =
    register_stores() && register_channels() && register_compact();

/// The names of the checks that fail with an executor.
std::vector<std::string> failing_checks(detail::ExecutorRef executor) {
  std::vector<std::string> names;
  for (const detail::Check& check : detail::conformance_checks) {
    ::testing::TestPartResultArray failures;
    {
      const ::testing::ScopedFakeTestPartResultReporter catcher(&failures);
      Subject subject = make_subject({F16::format}, {F16::format}, {{2, 64}, 8}, executor);
      try {
        check.run(subject);
      } catch (const Error& error) {
        ADD_FAILURE() << error.what();
      }
    }
    if (failures.size() > 0) names.emplace_back(check.name);
  }
  return names;
}

/// Runs share `share(i)` where it should run share i.
struct Broken {
  int (*share)(int i);

  static int threads() { return 3; }
  void run(int count, Task task) const {
    for (int i = 0; i < count; ++i) {
      if (share(i) >= 0) task(share(i));
    }
  }
};

TEST(Conformance, PassesASoundExecutor) {
  EXPECT_EQ(failing_checks(Broken{[](int i) { return i; }}), std::vector<std::string>{});
}

TEST(Conformance, FailsAnExecutorThatLosesAShare) {
  const std::vector<std::string> names = failing_checks(Broken{[](int i) { return i - 1; }});
  for (const char* name : {"ExecutorRunsEachShareOnce", "BatchAppendEqualsSingleAppends",
                           "AttendsAtAwkwardLengths", "SameBitsOnAnyThreads"}) {
    EXPECT_EQ(std::ranges::count(names, name), 1) << name;
  }
}

TEST(Conformance, FailsAnExecutorThatRepeatsAShare) {
  EXPECT_GE(failing_checks(Broken{[](int) { return 0; }}).size(), 4);
}

}  // namespace
}  // namespace kvattn::tests
