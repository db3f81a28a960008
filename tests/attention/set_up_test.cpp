// A kernel's `ThreadSetUp` encloses all of its calls, on every thread.
#include <atomic>
#include <chrono>

#include "support/subjects.hpp"

namespace kvattn::tests::set_ups {
namespace {

using detail::Geometry;
using detail::Panel;
using detail::PanelKernel;
using detail::Side;
using detail::TileKernel;

constexpr int workers = 3;

/// Counts the set-ups, and passes them on to the real kernels'.
struct CountedThread {
  static inline const detail::ThreadSetUp* real = nullptr;
  static inline std::atomic<int> set_ups;
  static inline std::atomic<int> tear_downs;
  static inline thread_local int depth = 0;

  static void set_up(detail::SavedState& saved) {
    if (real != nullptr) real->set_up(saved);
    ++depth;
    ++set_ups;
  }
  static void tear_down(const detail::SavedState& saved) {
    EXPECT_GT(depth--, 0);
    ++tear_downs;
    if (real != nullptr) real->tear_down(saved);
  }
  static constexpr detail::ThreadSetUp calls = {set_up, tear_down};
};

/// Stands in for the direct or the matrix kernel of a side, and counts the calls that it passes on.
template <Side S, bool IsMatrix>
struct Counted {
  static inline const TileKernel* real = nullptr;
  static inline TileKernel kernel;
  static inline std::atomic<int> callers;  // threads
  static inline thread_local bool was_called = false;

  /// Each thread waits for the others in its first call, or it might take all of their work.
  static void count_call() {
    EXPECT_GT(CountedThread::depth, 0);
    if (std::exchange(was_called, true)) return;
    ++callers;
    const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    while (callers < workers && std::chrono::steady_clock::now() < limit) std::this_thread::yield();
  }

  static void multiply(const Geometry& geometry, const detail::Tile& tile, const Panel& all) {
    count_call();
    real->for_panels(all, [&](const PanelKernel& one, const Panel& panel) {
      one.multiply(geometry, tile, panel);
    });
  }
  static constexpr PanelKernel panels[] = {{INT64_MAX, multiply}};

  static void pack_queries(const Geometry& geometry, const Panel& all) {
    count_call();
    real->for_panels(
        all, [&](const PanelKernel&, const Panel& panel) { real->pack_queries(geometry, panel); });
  }

  static void install(detail::Kernels& table) {
    detail::SideKernels& own =
        table.tiles[static_cast<int>(S)][static_cast<int>(detail::Arrangement::tiled)];
    if (own.on_unit != nullptr && isa_fallback().empty()) own = *own.on_unit;
    real = std::exchange(IsMatrix ? own.matrix : own.direct, &kernel);
    kernel = *real;
    kernel.panels = panels;
    if (kernel.pack_queries != nullptr) kernel.pack_queries = pack_queries;
    CountedThread::real = std::exchange(kernel.thread, &CountedThread::calls);
    CountedThread::set_ups = CountedThread::tear_downs = callers = 0;
  }

  static void expect_each_thread_once() {
    EXPECT_EQ(callers, workers);
    EXPECT_EQ(CountedThread::set_ups, workers);
    EXPECT_EQ(CountedThread::tear_downs, workers);
  }
};

template <bool IsMatrix>
void check_set_up(const StoreChoice& store, Index query_heads) {
  Random random(1);
  constexpr Shape shape{workers, 64};
  AnyDenseCache cache = make_cache(store, store, shape, {1, 4096, /*huge_pages=*/false});
  const Tokens tokens = random.tokens(256, shape);
  for (int i = 0; i < 16; ++i) append(cache, 0, tokens);
  const Tensor queries = random.tensor(1, workers * query_heads, 64);
  const auto attend_to = [&](const CacheView& view) {
    Tensor outputs(1, queries.heads, 64);
    Plan plan;
    plan.prepare(view, {{0}}, queries, outputs, {}, workers);
    EXPECT_EQ(plan.threads(), workers);
    std::vector<std::thread> running;
    running.reserve(workers);
    for (int i = 0; i < workers; ++i) running.emplace_back([&, i] { plan.work(i, workers); });
    for (std::thread& thread : running) thread.join();
    return outputs.bits();
  };

  CacheView counted = cache.view();
  detail::Kernels table = *counted.keys.kernels;
  Counted<Side::keys, IsMatrix>::install(table);
  Counted<Side::values, IsMatrix>::install(table);
  counted.keys.kernels = counted.values.kernels = &table;
  EXPECT_EQ(attend_to(counted), attend_to(cache.view()));
  Counted<Side::keys, IsMatrix>::expect_each_thread_once();
  Counted<Side::values, IsMatrix>::expect_each_thread_once();
}

TEST(KernelSetUp, EnclosesTheCallsOfDirectKernels) { check_set_up<false>({U8<32>::format}, 8); }
TEST(KernelSetUp, EnclosesTheCallsOfMatrixKernels) { check_set_up<true>({BF16::format}, 192); }

}  // namespace
}  // namespace kvattn::tests::set_ups
