// What a step of a whole model costs through the C library, over the same step from C++. Like that
// library, this file is built for any CPU, with kernels that are chosen at run time.
#include <kvattn/kvattn.h>
#include <kvattn/kvattn.hpp>

#include <benchmark/benchmark.h>

#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "common/timing.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

// The layers are tiny, so that the noise in attention's time does not hide the difference.
constexpr Index c_step_dim = 64;
constexpr int c_step_tokens = 16;

void check_status(kvattn_status* status) {
  const std::unique_ptr<kvattn_status, void (*)(kvattn_status*)> own(status, kvattn_status_free);
  if (own) throw Error(kvattn_status_message(status));
}

/// One token's keys, values and queries, and its outputs.
struct StepMemory {
  std::int32_t id = 0;
  alignas(64) float in[c_step_dim] = {1, 2, 3};
  alignas(64) float out[c_step_dim] = {};
};

class CppSide {
 public:
  explicit CppSide(std::size_t layers)
      : cache_(std::vector(layers, layer_spec(CacheConfig{}, {1, c_step_dim})),
               {.bytes = 64 << 20}) {
    cache_.create(0);
  }

  void restart() { cache_.truncate(0, 1); }

  void step(StepMemory& memory) {
    Step step = cache_.begin(0, {memory.id});
    for (Index layer = 0; layer < cache_.layers(); ++layer) {
      const ConstRows in = rows(memory.in, 1, 1, c_step_dim);
      step.attend(layer, in, in, in, rows(memory.out, 1, 1, c_step_dim));
    }
    step.commit();
  }

 private:
  ModelCache cache_;
};

class CSide {
 public:
  explicit CSide(std::size_t layers) : layers_(static_cast<Index>(layers)) {
    const std::vector all(layers, kvattn_layer{sizeof(kvattn_layer), KVATTN_LAYER_KEYS, nullptr, 1,
                                               c_step_dim, 0, 0, 0, 0, 0, 0});
    const kvattn_budget budget{sizeof budget, 0, 64 << 20, 0};
    const kvattn_prompt prompt{sizeof prompt, 0, nullptr, 0, 0, nullptr, 0};
    kvattn_cache* cache = nullptr;
    Index reused = 0;
    check_status(kvattn_cache_new(all.data(), layers_, &budget, &cache));
    cache_.reset(cache);
    check_status(kvattn_sequence_create(cache, 0, &prompt, &reused));
  }

  void restart() { check_status(kvattn_sequence_truncate(cache_.get(), 0, 1)); }

  void step(StepMemory& memory) {
    const kvattn_request request{sizeof request, 0, 0, 1, 0, nullptr, 0, nullptr};
    kvattn_options options{};
    options.struct_size = sizeof options;
    kvattn_step* step = nullptr;
    check_status(kvattn_step_begin(cache_.get(), &request, 1, &memory.id, 1, &step));
    for (Index layer = 0; layer < layers_; ++layer) {
      const kvattn_tensor in = kvattn_rows(memory.in, KVATTN_F32, 1, 1, c_step_dim);
      const kvattn_tensor out = kvattn_rows(memory.out, KVATTN_F32, 1, 1, c_step_dim);
      check_status(kvattn_step_attend(step, layer, &in, &in, &in, &out, &options, nullptr));
    }
    check_status(kvattn_step_commit(step));
    kvattn_step_free(step);
  }

 private:
  Index layers_;
  std::unique_ptr<kvattn_cache, void (*)(kvattn_cache*)> cache_{nullptr, kvattn_cache_free};
};

/// The seconds of a step, as the mean of a few.
template <class Side>
double time_steps(Side& side, StepMemory& memory) {
  side.step(memory);
  const double seconds = seconds_for(c_step_tokens, [&] { side.step(memory); });
  side.restart();
  return seconds / c_step_tokens;
}

/// Where a thread's workspace lies can change a step's time by more than the interface does. So
/// each round has a new thread, and shifts the heap.
template <class Side>
double time_in_new_place(std::size_t layers, std::minstd_rand& random) {
  double time = 0;
  std::thread([&] {
    std::vector<std::vector<char>> shifts(16);
    for (auto& shift : shifts) shift.resize(random() % 4096);
    Side side(layers);
    StepMemory memory;
    time_steps(side, memory);
    time = time_steps(side, memory);
  }).join();
  return time;
}

void c_against_cpp(benchmark::State& state) {
  const auto layers = static_cast<std::size_t>(state.range(0));
  std::minstd_rand random(std::random_device{}());
  Samples cpp_times;
  Samples extra_times;
  while (state.KeepRunning()) {
    cpp_times.add(time_in_new_place<CppSide>(layers, random));
    extra_times.add(time_in_new_place<CSide>(layers, random) - cpp_times.last());
  }
  state.counters["cpp_us"] = 1e6 * cpp_times.median();
  state.counters["c_extra_us"] = 1e6 * extra_times.median();
}

}  // namespace

void register_c_benchmarks() {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns the benchmark
  benchmark::RegisterBenchmark("c_step", c_against_cpp)
      ->ArgName("layers")
      ->Arg(1)
      ->Arg(32)
      ->Iterations(501);
}

}  // namespace kvattn::bench
