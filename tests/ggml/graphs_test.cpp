// What the preloaded library does to its caller: graphs, threads and memory.
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "flash_graph.hpp"

#ifdef KVATTN_COUNTS_ALLOCATIONS
// The library has its own operator new, so this counts a level lower.
namespace {
std::atomic<int> allocations = 0;
}  // namespace

// NOLINTBEGIN(clang-diagnostic-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(std::size_t bytes);
void* __libc_memalign(std::size_t alignment, std::size_t bytes);

void* malloc(std::size_t bytes) noexcept {
  ++allocations;
  return __libc_malloc(bytes);
}

void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  ++allocations;
  return __libc_memalign(alignment, bytes);
}
}
// NOLINTEND(clang-diagnostic-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
#endif

namespace kvattn::tests {
namespace {

std::string bytes_of(const ggml_tensor& tensor) {
  return {reinterpret_cast<const char*>(&tensor), sizeof tensor};
}

TEST(Graphs, AreAsTheyWereAfterEachCallEvenAnAbortedOne) {
  FlashGraph flash({.queries = 3, .mask = causal(400), .casts_mask = true, .has_sinks = true});
  const std::string before = bytes_of(*flash.node);
  const std::vector<float> output = flash.output(Side::preloaded);
  EXPECT_TRUE(flash.was_taken);
  EXPECT_EQ(bytes_of(*flash.node), before);

  flash.aborts = true;
  EXPECT_EQ(flash.compute(Side::preloaded), GGML_STATUS_ABORTED);
  EXPECT_TRUE(flash.was_taken);
  EXPECT_EQ(bytes_of(*flash.node), before);
  flash.aborts = false;
  EXPECT_EQ(flash.output(Side::preloaded), output);
}

TEST(Graphs, GiveTheSameBitsOnAnyNumberOfThreads) {
  const NodeSpec spec{.queries = 2, .tokens = 2048, .mask = causal(2000)};
  const std::vector<float> alone = FlashGraph(spec, 1).output(Side::preloaded);
  for (const int threads : {2, 7}) {
    EXPECT_EQ(FlashGraph(spec, threads).output(Side::preloaded), alone);
  }
}

TEST(Graphs, MayFeedOneNodeToAnother) {
  FlashGraph flash({.queries = 5, .mask = causal(400)});
  ggml_tensor* const first = flash.node;
  flash.node =
      ggml_flash_attn_ext(flash.context(), ggml_permute(flash.context(), first, 0, 2, 1, 3),
                          first->src[2], first->src[1], nullptr, 1, 0, 0);
  ggml_build_forward_expand(flash.graph, flash.node);
  const std::vector<float> ours = flash.output(Side::preloaded);
  EXPECT_TRUE(flash.was_taken);
  const std::vector<float> stock = flash.output(Side::stock);
  detail::RelativeError difference;
  difference.add(ours, std::vector<double>(stock.begin(), stock.end()));
  EXPECT_LE(difference.value(), 1e-2);
}

TEST(Graphs, OfSeveralContextsRunAtOnce) {
  std::vector<std::jthread> callers;
  for (const Index queries : {1, 2, 9, 20}) {
    callers.emplace_back([queries] {
      FlashGraph flash(
          {.keys = GGML_TYPE_Q8_0, .queries = queries, .mask = causal(20 * queries + 99)}, 2);
      const std::vector<float> first = flash.output(Side::preloaded);
      EXPECT_TRUE(flash.was_taken);
      for (int i = 0; i < 30; ++i) EXPECT_EQ(flash.output(Side::preloaded), first);
    });
  }
}

#ifdef KVATTN_COUNTS_ALLOCATIONS
TEST(Graphs, NeedNoMoreAllocationsThanStockOnceTheFirstHasRun) {
  FlashGraph flash({.tokens = 1024, .mask = causal(500)}, 2);
  const auto count = [&](Side side) {
    const int before = allocations;
    flash.compute(side);
    EXPECT_EQ(flash.was_taken, side == Side::preloaded);
    return allocations - before;
  };
  count(Side::preloaded);
  count(Side::stock);
  const int stock = count(Side::stock);
  for (std::size_t tokens = 502; tokens < 1024; tokens += 29) {
    std::memset(flash.node->src[3]->data, 0, tokens * sizeof(Half));
    EXPECT_EQ(count(Side::preloaded), stock);
  }
}
#endif

}  // namespace
}  // namespace kvattn::tests
