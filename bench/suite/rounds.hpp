// How the attention benchmarks run. An iteration is a round in which every side runs once; the time
// shown is kvattn's mean, and the counters come from medians.
#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <string>

#include "common/candidate.hpp"

namespace kvattn::bench {

inline constexpr Precision measured_precisions[] = {Precision::f16, Precision::u8, Precision::u4};

/// What one benchmark times.
struct Setup {
  Workload workload;
  Precision precision;
  Layout layout = Tiled::layout;
  Index page_size = 0;
  bool by_channel = false;  // the keys

  CacheChoice choice() const;
  Index bytes() const { return choice().bytes_read(workload); }
};

/// Appends to sequence 0 until it has so many tokens.
template <class Cache>
void fill_sequence(Cache& cache, const Inputs& inputs, Index tokens) {
  for (Index t = cache.length(0); t < tokens; t = cache.length(0)) {
    const Index count = std::min(Inputs::chunk, tokens - t);
    const ConstRows values = inputs.workload().latent ? ConstRows{} : inputs.values(0, t, count);
    cache.append(0, inputs.keys(0, t, count), values);
  }
}

/// A dense cache with one sequence of so many tokens, and no more room.
inline AnyDenseCache filled_cache(const Setup& setup, const Inputs& inputs, Index tokens) {
  const CacheChoice choice = setup.choice();
  AnyDenseCache cache = make_cache(choice.keys, choice.values, setup.workload.shape, {1, tokens});
  fill_sequence(cache, inputs, tokens);
  return cache;
}

/// Times `ours` and the read limit by turns with `others`, and reports on the first two.
void run_rounds(benchmark::State& state, const Setup& setup, Candidate& ours, int threads,
                const std::function<void()>& others);

/// The benchmarks that are added after this have at most so many rounds.
void limit_rounds(int rounds);

/// Registers a benchmark as "name/format". By default it has 31 rounds, or 7 for a long prompt.
void add_benchmark(const std::string& name, const Setup& setup,
                   const std::function<void(benchmark::State&)>& run, int rounds = 0);

/// Registers one that reports, as `counter`, the time per byte over that of `base`.
void add_comparison(const std::string& name, const Setup& setup, const Setup& base,
                    const std::string& counter, int threads);

}  // namespace kvattn::bench
