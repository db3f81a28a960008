// Decoding against Eigen, and from one shape, layout, container or length to another.
#include <fmt/format.h>

#include "common/read_limit.hpp"
#include "suite/eigen_baseline.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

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

}  // namespace

void register_decode_benchmarks(int threads) {
  for (const Workload& workload : workloads()) {
    // F32 is what the baselines read.
    for (const Precision precision :
         {Precision::f32, Precision::f16, Precision::u8, Precision::u4}) {
      const Setup setup{workload, precision};
      add_benchmark("workload/" + workload.name, setup,
                    [=](benchmark::State& state) { against_eigen(state, setup, threads); });
    }
  }
  for (const char* model : {"llama3-8b", "llama2-7b"}) {
    for (const Precision precision : measured_precisions) {
      const Setup base{find_workload(model), precision};
      for (const Index dim : {80, 96}) {
        Setup setup = base;
        setup.workload.shape = {base.workload.shape.heads, dim, dim};
        add_comparison(fmt::format("head_size/{}/{}", model, dim), setup, base, "per_byte_over_128",
                       threads);
      }
    }
  }
  for (const Precision precision : {Precision::f16, Precision::u8, Precision::s8}) {
    const Setup base{find_workload("llama2-7b"), precision};
    for (const Layout& layout : {Order<1, 2, 0, 3>::layout, Order<0, 2, 3, 1>::layout}) {
      add_comparison("order/llama2-7b/" + detail::to_text(layout),
                     {base.workload, precision, layout}, base, "over_tiled", threads);
    }
  }
  for (const char* model : {"llama3-8b", "llama2-7b", "whisper-cross"}) {
    for (const Precision precision : measured_precisions) {
      const Setup base{find_workload(model), precision};
      add_comparison(fmt::format("paged/{}", model), {base.workload, precision, Tiled{}, 64}, base,
                     "over_dense", threads);
    }
  }
  for (const Precision precision : {Precision::u8, Precision::u4}) {
    const Setup base{find_workload("llama3-8b"), precision};
    Setup setup = base;
    setup.by_channel = true;
    add_comparison("by_channel/llama3-8b", setup, base, "over_per_token", threads);
  }
  for (const char* model : {"llama3-8b", "whisper-self"}) {
    const Setup setup{find_workload(model), Precision::u8};
    add_benchmark(fmt::format("run_time/{}", model), setup, [=](benchmark::State& state) {
      against_twin<DenseCache<Store<U8<32>>>>(state, setup, threads);
    });
  }
  for (const Precision precision : measured_precisions) {
    Setup base{find_workload("llama3-8b"), precision};
    base.workload.tokens = 8192;
    for (const Index tokens : {32768, 131072}) {
      Setup setup = base;
      setup.workload.tokens = tokens;
      add_comparison(fmt::format("context/llama3-8b/{}", tokens), setup, base, "per_token_over_8k",
                     threads);
    }
  }
}

}  // namespace kvattn::bench
