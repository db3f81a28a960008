// Sampled values against dense attention: the gain on peaked scores, and the cost on others.
#include <fmt/format.h>

#include "common/sampling_trial.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

void against_sampling(benchmark::State& state, const Setup& setup, int threads) {
  Inputs inputs(setup.workload);
  Candidate ours(setup.choice(), inputs, threads);
  ReadLimit evictor(0, setup.workload.cold, threads);
  SamplingTrial trial;
  run_rounds(state, setup, ours, threads, [&] { trial.add_round(ours, evictor); });
  state.counters["sampled_us"] = trial.sampled.median() * 1e6;
  state.counters["dense_over_sampled"] = trial.gain();
}

}  // namespace

void register_sampling_benchmarks(int threads) {
  for (const auto& [name, scores] :
       {std::pair("peaked", Spread::peaked), {"flat", Spread::flat}, {"normal", Spread::normal}}) {
    for (const Precision precision : {Precision::f16, Precision::u8}) {
      Setup setup{find_workload("llama3-8b"), precision};
      setup.workload.scores = scores;
      add_benchmark(fmt::format("sampling/llama3-8b/{}", name), setup,
                    [=](benchmark::State& state) { against_sampling(state, setup, threads); });
    }
  }
}

}  // namespace kvattn::bench
