// Decoding against Eigen, and from one shape, layout, container or length to another.
#include <fmt/format.h>

#include "common/machine.hpp"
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
  Samples same_threads;
  Samples copying;
  const auto sample = [&](Samples& samples, bool transpose_values) {
    const bool cold = setup.workload.cold;
    Samples tries;
    evictor.finish_round(0);
    tries.take(cold, [&] { baseline.attend(transpose_values, threads); });
    if (!transpose_values) same_threads.add(tries.last());
    // kvattn runs small calls inline, so the baseline may too.
    if (tries.last() < 1e-3) tries.take(cold, [&] { baseline.attend(transpose_values, 1); });
    samples.add(tries.least());
  };
  run_rounds(state, setup, ours, threads, [&] {
    sample(gemm, false);
    sample(copying, true);
  });
  state.counters["gemm_over_ours"] = gemm.over(ours.measurement().attention);
  state.counters["threaded_gemm_over_ours"] = same_threads.over(ours.measurement().attention);
  state.counters["copying_over_ours"] = copying.over(ours.measurement().attention);
}

/// A cache from a run-time configuration, against the same cache with the static type `Typed`.
template <class Typed>
void against_typed(benchmark::State& state, const Setup& setup, int threads) {
  const Workload& workload = setup.workload;
  Inputs inputs(workload);
  Candidate ours(setup.choice(), inputs, threads);
  Candidate typed(setup.choice(), inputs, threads,
                  Typed(workload.shape, {workload.batch, workload.room()}));
  ReadLimit evictor(0, workload.cold, threads);
  run_rounds(state, setup, ours, threads, [&] {
    evictor.finish_round(0);
    typed.sample();
  });
  state.counters["step_over_typed"] = ours.measurement().step.over(typed.measurement().step);
}

/// The speedup from threads with one KV head, beside the speedup with all KV heads.
void with_one_head(benchmark::State& state, const Setup& setup, int threads) {
  Workload narrow = setup.workload;
  narrow.query_heads /= std::exchange(narrow.shape.heads, 1);
  Inputs inputs[] = {Inputs(narrow), Inputs(setup.workload)};
  const CacheChoice choice = setup.choice();
  Candidate ours(choice, inputs[0], threads);
  Candidate others[] = {
      {choice, inputs[0], 1}, {choice, inputs[1], threads}, {choice, inputs[1], 1}};
  ReadLimit evictor(0, true, threads);
  run_rounds(state, {narrow, setup.precision}, ours, threads, [&] {
    for (Candidate& other : others) {
      evictor.finish_round(0);
      other.sample();
    }
  });
  const auto time = [](const Candidate& side) { return side.measurement().attention; };
  state.counters["one_head_gain"] = time(others[0]).over(time(ours));
  state.counters["all_heads_gain"] = time(others[2]).over(time(others[1]));
}

/// Appending against attending, over enough layers that their data is cold while the code is warm.
void append_share(benchmark::State& state, const Setup& setup, int threads) {
  Inputs inputs(setup.workload);
  std::vector<Candidate> layers;
  while (std::ssize(layers) * setup.bytes() < cold_bytes()) {
    layers.emplace_back(setup.choice(), inputs, threads);
  }
  Samples append;
  Samples attention;
  for ([[maybe_unused]] auto round : state) {
    for (Candidate& layer : layers) {
      layer.sample();
      append.add(layer.measurement().append.last());
      attention.add(layer.measurement().attention.last());
    }
    state.SetIterationTime(append.last());
  }
  state.counters["append_us"] = append.median() * 1e6;
  state.counters["append_over_attention"] = append.over(attention);
}

/// The speedup of all threads over one.
void against_one_thread(benchmark::State& state, const Setup& setup, int threads) {
  Inputs inputs(setup.workload);
  Candidate ours(setup.choice(), inputs, threads);
  Candidate alone(setup.choice(), inputs, 1);
  ReadLimit evictor(0, setup.workload.cold, threads);
  run_rounds(state, setup, ours, threads, [&] {
    evictor.finish_round(0);
    alone.sample();
  });
  state.counters["speedup"] = alone.measurement().attention.over(ours.measurement().attention);
}

void register_scaling(int threads) {
  for (const char* name : {"llama3-8b", "llama2-7b", "prefill"}) {
    const Setup setup{find_workload(name), Precision::f16};
    add_benchmark(fmt::format("scaling/{}", name), setup,
                  [=](benchmark::State& state) { against_one_thread(state, setup, threads); });
  }
  for (const Precision precision : measured_precisions) {
    Setup setup{find_workload("llama3-8b"), precision};
    setup.workload.tokens = 2048;
    add_benchmark("append/llama3-8b/2048", setup,
                  [=](benchmark::State& state) { append_share(state, setup, threads); });
    setup.workload.tokens = 131072;
    add_benchmark("one_head/llama3-8b/131072", setup,
                  [=](benchmark::State& state) { with_one_head(state, setup, threads); });
  }
}

void register_orders(int threads) {
  for (const char* model : {"llama3-8b", "llama2-7b", "prefill"}) {
    for (const Precision precision : {Precision::f16, Precision::u8}) {
      const Setup base{find_workload(model), precision};
      for (const Layout& layout : {Order<0, 1, 2, 3>::layout, Order<0, 2, 1, 3>::layout,
                                   Order<1, 2, 0, 3>::layout, Order<0, 2, 3, 1>::layout}) {
        add_comparison(fmt::format("order/{}/{}", model, detail::to_text(layout)),
                       {base.workload, precision, layout}, base, "over_tiled", threads);
      }
    }
  }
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
  register_orders(threads);
  register_scaling(threads);
  for (const char* model : {"llama3-8b", "llama2-7b", "whisper-cross"}) {
    for (const Precision precision : measured_precisions) {
      const Setup base{find_workload(model), precision};
      add_comparison(fmt::format("paged/{}", model), {base.workload, precision, Tiled{}, 64}, base,
                     "over_dense", threads);
    }
  }
  for (const Precision precision : {Precision::u8, Precision::u4}) {
    for (const char* name : {"llama3-8b", "llama2-7b", "prefill"}) {
      const Setup base{find_workload(name), precision};
      Setup setup = base;
      setup.by_channel = true;
      add_comparison(fmt::format("by_channel/{}", name), setup, base, "over_per_token", threads);
    }
  }
  for (const char* model : {"llama3-8b", "whisper-self"}) {
    const Setup setup{find_workload(model), Precision::u8};
    add_benchmark(fmt::format("run_time/{}", model), setup, [=](benchmark::State& state) {
      against_typed<DenseCache<Store<U8<32>>>>(state, setup, threads);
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
