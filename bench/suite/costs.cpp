// What the library costs apart from run time: resident memory, and compile time.
#include <benchmark/benchmark.h>

#include <cstdlib>

#include "common/candidate.hpp"
#include "common/machine.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

void full_cache_memory(benchmark::State& state, const Workload& workload,
                       const StoreChoice& store) {
  const Tensor tokens(Inputs::chunk, workload.shape.heads, workload.shape.key_dim, 1);
  for ([[maybe_unused]] auto round : state) {
    const Index before = resident_memory();
    AnyDenseCache cache = make_cache(store, store, workload.shape, {1, workload.tokens});
    const auto share = [&] {
      return static_cast<double>(resident_memory() - before) / static_cast<double>(cache.bytes());
    };
    state.counters["empty_over_query"] = share();
    while (cache.can_append(0, tokens.tokens)) cache.append(0, tokens, tokens);
    state.counters["full_over_query"] = share();
  }
}

void compile_example(benchmark::State& state) {
  for ([[maybe_unused]] auto round : state) {
    // NOLINTNEXTLINE(cert-env33-c): the command is fixed by the build
    if (std::system(KVATTN_COMPILE_EXAMPLE) != 0) state.SkipWithError("the compiler failed");
  }
}

}  // namespace

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns the benchmarks
void register_cost_benchmarks() {
  for (const Format format : {F16::format, U8<32>::format, U4<32>::format}) {
    const std::string name = "memory/llama3-8b/" + detail::to_text(format);
    benchmark::RegisterBenchmark(name.c_str(), full_cache_memory, find_workload("llama3-8b"),
                                 StoreChoice{format})
        ->Iterations(1)
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RegisterBenchmark("compile/decode_example", compile_example)
      ->Iterations(3)
      ->UseRealTime()
      ->Unit(benchmark::kSecond);
}
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)

}  // namespace kvattn::bench
