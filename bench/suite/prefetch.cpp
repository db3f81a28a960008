// Each prefetch choice against the default, on one cache.
#include <kvattn/attention/attend.hpp>

#include <fmt/format.h>

#include "common/read_limit.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

void against_choices(benchmark::State& state, const Setup& setup, int threads) {
  const Workload& workload = setup.workload;
  Inputs inputs(workload);
  Candidate ours(setup.choice(), inputs, threads);
  std::vector<Request> batch;
  for (Index sequence = 0; sequence < workload.batch; ++sequence) batch.push_back({sequence});
  Tensor outputs(workload.batch, workload.query_heads, workload.shape.value_dim);
  struct Side {
    const char* counter;
    Prefetch choice;
    Samples samples = {};
  };
  Side sides[] = {{"", Prefetch::automatic},
                  {"l1_over_default", Prefetch::l1},
                  {"l2_over_default", Prefetch::l2},
                  {"none_over_default", Prefetch::none}};
  ReadLimit evictor(0, workload.cold, threads);
  run_rounds(state, setup, ours, threads, [&] {
    for (Side& side : sides) {
      evictor.finish_round(0);
      side.samples.take(workload.cold, [&] {
        attend(ours.view(), batch, inputs.queries(), outputs, {.prefetch = side.choice},
               OpenMP{threads});
      });
    }
  });
  for (const Side& side : std::span(sides).subspan(1)) {
    state.counters[side.counter] = side.samples.over(sides[0].samples);
  }
}

}  // namespace

void register_prefetch_benchmarks(int threads) {
  for (const char* model : {"llama3-8b", "llama2-7b"}) {
    for (const Precision precision : measured_precisions) {
      const Setup setup{find_workload(model), precision};
      add_benchmark(fmt::format("prefetch/{}", model), setup,
                    [=](benchmark::State& state) { against_choices(state, setup, threads); });
    }
  }
}

}  // namespace kvattn::bench
