// Many queries against the multiply-add peak, and what windows, softcaps and sinks cost.
#include <kvattn/kernel/panels.hpp>

#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// Does `count` float32 multiply-adds on the threads, in registers, in as many independent chains
/// as hide their latency.
void multiply_and_add(Index count, int threads) {
  namespace simd = detail::simd;
  constexpr int chains = simd::registers * 3 / 4;
  const Index steps = count / (Index{threads} * chains * simd::lanes);
  detail::ExecutorRef(OpenMP{threads})
      .run(
          threads, [steps](int) __attribute__((flatten)) {
            float seed = 0.5F;
            benchmark::DoNotOptimize(seed);
            const simd::Floats factor = simd::splat(seed);
            simd::Floats sums[2][chains / 2];
            detail::unroll<2, chains / 2>([&](int r, int n) KVATTN_LAMBDA {
              sums[r][n] = simd::splat(seed + static_cast<float>(r + 2 * n));
            });
            for (Index i = 0; i < steps; ++i) {
              detail::unroll<2, chains / 2>([&](int r, int n) KVATTN_LAMBDA {
                sums[r][n] = simd::fma(sums[r][n], factor, factor);
              });
            }
            simd::Floats total = simd::zero();
            detail::unroll<2, chains / 2>([&](int r, int n)
                                              KVATTN_LAMBDA { total = total + sums[r][n]; });
            benchmark::DoNotOptimize(simd::reduce(total, simd::add_floats));
          });
}

void against_peak(benchmark::State& state, const Setup& setup, int threads) {
  const Workload& workload = setup.workload;
  // Only the products of a query with a key that it sees count.
  const Index pairs = workload.queries * (2 * workload.tokens - workload.queries + 1) / 2;
  const Index products = workload.batch * workload.query_heads * pairs *
                         (workload.shape.key_dim + workload.shape.value_dim);
  Inputs inputs(workload);
  Candidate ours(setup.choice(), inputs, threads);
  Samples peak;
  run_rounds(state, setup, ours, threads,
             [&] { peak.take(true, [&] { multiply_and_add(products, threads); }); });
  state.counters["peak_G/s"] = static_cast<double>(products) / peak.median() / 1e9;
  state.counters["of_peak"] = peak.over(ours.measurement().attention);
}

}  // namespace

void register_feature_benchmarks(int threads) {
  const Workload prefill = find_workload("prefill");
  Workload chunk = prefill;
  chunk.name = "chunk";
  chunk.tokens = 8192;
  chunk.queries = 256;
  const Workload latent{
      .name = "mla", .query_heads = 128, .shape = {1, 576, 512}, .tokens = 8192, .latent = true};
  for (const Workload& workload : {prefill, chunk, latent}) {
    for (const Arithmetic arithmetic : {Arithmetic::fast, Arithmetic::relaxed}) {
      const std::string name =
          "peak/" + workload.name + (arithmetic == Arithmetic::fast ? "" : "/relaxed");
      for (const Precision precision : {Precision::f16, Precision::bf16, Precision::u8}) {
        Setup setup{workload, precision,
                    workload.latent ? Order<0, 2, 1, 3>::layout : Tiled::layout};
        setup.workload.arithmetic = arithmetic;
        add_benchmark(name, setup,
                      [=](benchmark::State& state) { against_peak(state, setup, threads); });
      }
    }
  }
  for (const Precision precision : measured_precisions) {
    const auto compare = [&](const char* name, const Workload& base, const char* counter,
                             auto change) {
      Workload changed = base;
      change(changed);
      add_comparison(name, {changed, precision}, {base, precision}, counter, threads);
    };
    Workload llama3 = find_workload("llama3-8b");
    compare("softcap/llama3-8b", llama3, "over_plain", [](Workload& w) { w.softcap = 50; });
    compare("sinks/llama3-8b", llama3, "over_plain", [](Workload& w) { w.sinks = true; });
    compare("speculative/llama2-7b", find_workload("llama2-7b"), "over_one_query",
            [](Workload& w) { w.queries = 4; });
    llama3.tokens = 4096;
    compare("window/llama3-8b", llama3, "over_short_cache", [](Workload& w) {
      w.window = w.tokens;
      w.tokens = 131072 - 21;  // so that the window starts within a block
    });
  }
}

}  // namespace kvattn::bench
