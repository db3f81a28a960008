// Attention against what it is measured by. An iteration is a round in which every side runs once;
// the time shown is kvattn's mean, and the counters come from medians.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "common/candidate.hpp"
#include "common/read_limit.hpp"
#include "suite/eigen_baseline.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// What one benchmark times.
struct Setup {
  Workload workload;
  Precision precision;
  Layout layout = Tiled::layout;
  Index page_size = 0;

  CacheChoice choice() const {
    const StoreChoice store{{precision, detail::default_group(precision, workload.shape.key_dim)},
                            layout};
    return {store, store, false, page_size};
  }
  Index bytes() const { return choice().bytes_read(workload); }
};

/// Times `ours` and the read limit by turns with `others`, and reports on the first two.
void run_rounds(benchmark::State& state, const Setup& setup, Candidate& ours, int threads,
                const std::function<void()>& others) {
  ReadLimit limit(setup.bytes(), setup.workload.cold, threads);
  for ([[maybe_unused]] auto round : state) {
    limit.finish_round(0);
    ours.sample();
    limit.sample(setup.bytes());
    others();
    state.SetIterationTime(ours.measurement().attention.last());
  }
  const double seconds = ours.measurement().attention.median();
  state.counters["median_us"] = seconds * 1e6;
  state.counters["append_us"] = ours.measurement().append.median() * 1e6;
  state.SetLabel(ours.measurement().key_kernels + " " + ours.measurement().value_kernels);
  if (setup.workload.queries > 1) return;  // which is not bound by memory
  state.counters["GB/s"] = ours.measurement().gigabytes_per_second(setup.workload);
  state.counters["of_read_limit"] = limit.seconds(setup.bytes()) / seconds;
}

void against_eigen(benchmark::State& state, const Setup& setup, int threads) {
  Inputs inputs(setup.workload);
  Candidate ours(setup.choice(), inputs, threads);
  EigenBaseline baseline(inputs, threads);
  ReadLimit evictor(0, setup.workload.cold, threads);
  Samples gemm;
  Samples copying;
  const auto sample = [&](Samples& samples, bool transpose_values) {
    const bool cold = setup.workload.cold;
    Samples tries;
    evictor.finish_round(0);
    tries.take(cold, [&] { baseline.attend(transpose_values, threads); });
    // kvattn runs small calls inline, so the baseline may too.
    if (tries.last() < 1e-3) tries.take(cold, [&] { baseline.attend(transpose_values, 1); });
    samples.add(tries.least());
  };
  run_rounds(state, setup, ours, threads, [&] {
    sample(gemm, false);
    sample(copying, true);
  });
  state.counters["gemm_over_ours"] = gemm.over(ours.measurement().attention);
  state.counters["copying_over_ours"] = copying.over(ours.measurement().attention);
}

/// Reports the time per byte over that of `base`, as `counter`. A smaller base is run in several
/// layers, one after another, so that both sides read about as much from a cold start.
void against_base(benchmark::State& state, const Setup& setup, const Setup& base,
                  const std::string& counter, int threads) {
  Inputs inputs(setup.workload);
  Inputs base_inputs(base.workload);
  Candidate ours(setup.choice(), inputs, threads);
  std::vector<Candidate> layers;
  do {
    layers.emplace_back(base.choice(), base_inputs, threads);
  } while (std::ssize(layers) < setup.bytes() / base.bytes());
  ReadLimit evictor(0, base.workload.cold, threads);
  Samples theirs;
  run_rounds(state, setup, ours, threads, [&] {
    evictor.finish_round(0);
    double seconds = 0;
    for (Candidate& layer : layers) {
      layer.sample();
      seconds += layer.measurement().attention.last();
    }
    theirs.add(seconds / static_cast<double>(layers.size()));
  });
  state.counters[counter] = ours.measurement().attention.over(theirs) *
                            static_cast<double>(base.bytes()) / static_cast<double>(setup.bytes());
}

/// A cache from a run-time configuration, against its twin of type `Typed`.
template <class Typed>
void against_twin(benchmark::State& state, const Setup& setup, int threads) {
  const Workload& workload = setup.workload;
  Inputs inputs(workload);
  Candidate ours(setup.choice(), inputs, threads);
  Candidate twin(setup.choice(), inputs, threads,
                 Typed(workload.shape, {workload.batch, workload.room()}));
  ReadLimit evictor(0, workload.cold, threads);
  run_rounds(state, setup, ours, threads, [&] {
    evictor.finish_round(0);
    twin.sample();
  });
  state.counters["step_over_typed"] = ours.measurement().step.over(twin.measurement().step);
}

void add(const std::string& name, const Setup& setup,
         const std::function<void(benchmark::State&)>& run) {
  const std::string format = detail::to_text(setup.choice().keys.format);
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns the benchmark
  benchmark::RegisterBenchmark(fmt::format("{}/{}", name, format).c_str(), run)
      ->Iterations(setup.workload.queries == 1 ? 31 : 3)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

constexpr Precision measured[] = {Precision::f16, Precision::u8, Precision::u4};

}  // namespace

void register_decode_benchmarks(int threads) {
  const auto compare = [threads](const std::string& name, const Setup& setup, const Setup& base,
                                 const std::string& counter) {
    add(name, setup,
        [=](benchmark::State& state) { against_base(state, setup, base, counter, threads); });
  };
  for (const Workload& workload : workloads()) {
    // F32 is what the baselines read.
    for (const Precision precision :
         {Precision::f32, Precision::f16, Precision::u8, Precision::u4}) {
      const Setup setup{workload, precision};
      add("workload/" + workload.name, setup,
          [=](benchmark::State& state) { against_eigen(state, setup, threads); });
    }
  }
  for (const char* model : {"llama3-8b", "llama2-7b"}) {
    for (const Precision precision : measured) {
      const Setup base{find_workload(model), precision};
      for (const Index dim : {80, 96}) {
        Setup setup = base;
        setup.workload.shape = {base.workload.shape.heads, dim, dim};
        compare(fmt::format("head_size/{}/{}", model, dim), setup, base, "per_byte_over_128");
      }
    }
  }
  for (const Precision precision : {Precision::f16, Precision::u8, Precision::s8}) {
    const Setup base{find_workload("llama2-7b"), precision};
    for (const Layout& layout : {Order<1, 2, 0, 3>::layout, Order<0, 2, 3, 1>::layout}) {
      compare("order/llama2-7b/" + detail::to_text(layout), {base.workload, precision, layout},
              base, "over_tiled");
    }
  }
  for (const char* model : {"llama3-8b", "llama2-7b", "whisper-cross"}) {
    for (const Precision precision : measured) {
      const Setup base{find_workload(model), precision};
      compare(fmt::format("paged/{}", model), {base.workload, precision, Tiled{}, 64}, base,
              "over_dense");
    }
  }
  for (const char* model : {"llama3-8b", "whisper-self"}) {
    const Setup setup{find_workload(model), Precision::u8};
    add(fmt::format("run_time/{}", model), setup, [=](benchmark::State& state) {
      against_twin<DenseCache<Store<U8<32>>>>(state, setup, threads);
    });
  }
  for (const Precision precision : measured) {
    Setup base{find_workload("llama3-8b"), precision};
    base.workload.tokens = 8192;
    for (const Index tokens : {32768, 131072}) {
      Setup setup = base;
      setup.workload.tokens = tokens;
      compare(fmt::format("context/llama3-8b/{}", tokens), setup, base, "per_token_over_8k");
    }
  }
}

}  // namespace kvattn::bench
