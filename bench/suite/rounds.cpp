#include "suite/rounds.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "common/read_limit.hpp"

namespace kvattn::bench {
namespace {

int& most_rounds() {
  static int rounds = std::numeric_limits<int>::max();
  return rounds;
}

/// A smaller base is run in several layers, one after another, so that both sides read about as
/// much from a cold start.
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
  // Where only the formats differ, the times are compared as they are.
  const bool same_shape = setup.by_channel || setup.precision != base.precision;
  const double sizes =
      same_shape ? 1 : static_cast<double>(base.bytes()) / static_cast<double>(setup.bytes());
  state.counters[counter] = ours.measurement().attention.over(theirs) * sizes;
}

}  // namespace

CacheChoice Setup::choice() const {
  const Format format{precision, detail::default_group(precision, workload.shape.key_dim)};
  const Format keys{precision, by_channel ? ByChannel : format.group};
  return {{keys, layout}, {format, layout, workload.latent}, false, page_size};
}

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
  if (setup.workload.queries > 1) return;  // a prompt is not bound by memory bandwidth
  state.counters["GB/s"] = ours.measurement().gigabytes_per_second(setup.workload);
  state.counters["of_read_limit"] = limit.seconds(setup.bytes()) / seconds;
}

void limit_rounds(int rounds) { most_rounds() = rounds; }

void add_benchmark(const std::string& name, const Setup& setup,
                   const std::function<void(benchmark::State&)>& run, int rounds) {
  if (rounds == 0) rounds = setup.workload.queries < 100 ? 31 : 7;
  const std::string format = detail::to_text(setup.choice().keys.format);
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns the benchmark
  benchmark::RegisterBenchmark(fmt::format("{}/{}", name, format).c_str(), run)
      ->Iterations(std::min(rounds, most_rounds()))
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

void add_comparison(const std::string& name, const Setup& setup, const Setup& base,
                    const std::string& counter, int threads) {
  add_benchmark(name, setup, [=](benchmark::State& state) {
    against_base(state, setup, base, counter, threads);
  });
}

}  // namespace kvattn::bench
