// kvattn-bench: takes Google Benchmark's flags, and its number of threads from OMP_NUM_THREADS.
// --rounds=N limits the rounds of each comparison.
#include <kvattn/view/kernels.hpp>

#include <benchmark/benchmark.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <string_view>

#include "common/machine.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace {

/// Removes --rounds=N from the arguments that Google Benchmark has left, and applies it.
void take_rounds(int& argc, char** argv) {
  constexpr std::string_view flag = "--rounds=";
  if (argc < 2 || !std::string_view(argv[argc - 1]).starts_with(flag)) return;
  const std::string_view text = std::string_view(argv[--argc]).substr(flag.size());
  int rounds = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, rounds).ptr != end || rounds < 1) {
    throw kvattn::ArgumentError("--rounds is '" + std::string(text) + "'; it must be 1 or more");
  }
  kvattn::bench::limit_rounds(rounds);
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace kvattn::bench;
  benchmark::Initialize(&argc, argv);
  take_rounds(argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  const int threads = std::getenv("OMP_NUM_THREADS") == nullptr ? 2 : default_threads();
  benchmark::AddCustomContext("cpu", processor().name);
  benchmark::AddCustomContext("kernels", kvattn::isa());
  benchmark::AddCustomContext("threads", std::to_string(threads));
  register_decode_benchmarks(threads);
  register_compact_benchmarks(threads);
  register_feature_benchmarks(threads);
  register_sparse_benchmarks(threads);
  register_indexer_benchmarks(threads);
  register_editing_benchmarks(threads);
  register_model_benchmarks(threads);
  register_prefetch_benchmarks(threads);
  register_sampling_benchmarks(threads);
  register_dispatch_benchmarks(threads);
#ifdef KVATTN_HAS_GGML
  register_ggml_benchmarks(threads);
#endif
  register_plain_benchmarks();
  register_prompt_benchmarks();
  register_cost_benchmarks();
  register_c_benchmarks();
  return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kvattn-bench: %s\n", error.what());
  return 1;
}
