#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

#ifdef __linux__
Index resident_bytes(const AnyDenseCache& cache) {
  const Index page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(to_size(detail::ceil_div(cache.bytes(), page)));
  EXPECT_EQ(mincore(cache.view().keys.planes.codes, to_size(cache.bytes()), pages.data()), 0);
  return page * std::ranges::count_if(pages, [](unsigned char state) { return state & 1; });
}

TEST(Memory, BecomesResidentOnlyAsItIsFilled) {
  AnyDenseCache cache = make_cache({U8<32>::format}, {F16::format}, {2, 64}, {1, 4096, false});
  EXPECT_EQ(resident_bytes(cache), 0);
  const Tensor half(2048, 2, 64);
  cache.append(0, half, half);
  EXPECT_LT(resident_bytes(cache), cache.bytes() * 6 / 10);
  cache.append(0, half, half);
  EXPECT_GE(resident_bytes(cache), cache.bytes() * 99 / 100);
}

/// The kernel's flags for the mapping that holds a cache.
std::string mapping_flags(const AnyDenseCache& cache) {
  const auto address = reinterpret_cast<std::uintptr_t>(cache.view().keys.planes.codes);
  std::ifstream maps("/proc/self/smaps");
  bool inside = false;
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t first = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    if (std::istringstream(line) >> std::hex >> first >> dash >> end && dash == '-') {
      inside = first <= address && address < end;
    }
    if (inside && line.starts_with("VmFlags:")) return line;
  }
  return "";
}

TEST(Memory, AsksForHugePagesUnlessToldNotTo) {
  if (!std::filesystem::exists("/sys/kernel/mm/transparent_hugepage")) {
    GTEST_SKIP() << "this kernel has no transparent huge pages";
  }
  const auto flags = [](const DenseSize& size) {
    return mapping_flags(make_cache({F16::format}, {F16::format}, {8, 128}, size));
  };
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, " hg", flags({.capacity = 4096}));
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, " nh", flags({1, 4096, /*huge_pages=*/false}));
}
#endif

TEST(Memory, ASteadyDecodeStepAllocatesNothing) {
  const OpenMP threads{2};
  detail::ExecutorRef(threads).run(2, [](int) {});  // OpenMP allocates as it starts its threads
  for (const StoreChoice& store : stores()) {
    AnyDenseCache cache = make_cache(store, store, {2, 64}, {2, 2100});
    const Tensor tokens(2, 2, 64, 1);
    const Tensor queries(2, 8, 64);
    Tensor outputs(2, 8, 64);
    const Tensor chunk(198, 2, 64, 1);
    const auto step = [&] {
      cache.append({{0}, {1}}, tokens, tokens, threads);
      attend(cache, {{0}, {1}}, queries, outputs, threads);
    };
    step();
    const long before = allocation_count();
    for (int i = 0; i < 10; ++i) {
      cache.append(0, chunk, chunk, threads);  // across every length at which a plan changes
      step();
    }
    EXPECT_EQ(allocation_count(), before) << store.name();
  }
}

TEST(Memory, AWorkspaceDoesNotGrowWithTheSequence) {
  AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {1, 64}, {.capacity = 70000});
  const Tensor tokens(7000, 1, 64);
  Tensor outputs(1, 1, 64);
  Plan plan;
  const auto prepare = [&] {
    plan.prepare(cache.view(), {{0}}, tokens.slice(0, 1), outputs, {.causal = false}, 4);
    return plan.workspace_bytes();
  };
  const Index at_first = prepare();
  for (int i = 0; i < 10; ++i) {
    cache.append(0, tokens, tokens);
    EXPECT_EQ(prepare(), at_first);
  }
  EXPECT_LT(at_first, 200000);
}

}  // namespace
}  // namespace kvattn::tests
