#include "common/set_trial.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <optional>
#include <tuple>
#include <vector>

#include "common/candidate.hpp"
#include "common/machine.hpp"

namespace kvattn::bench {
namespace {

void tell_parent(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

/// KVATTN_ISA is only a cap: it may leave a lower set, or none.
bool switch_to_set(const std::string& name) try {
  set_environment("KVATTN_ISA", name);
  return name == detail::kernels().isa;
} catch (const ArgumentError&) {
  return false;
}

/// Making `inputs` takes longer than timing, so those of the task before serve again if they can.
double seconds_of_task(const SetTask& task, int threads, std::optional<Inputs>& inputs) {
  Workload workload = task.workload;
  workload.batch = threads;
  const auto kind_of = [](const Workload& one) {
    return std::tuple(one.queries, one.arithmetic, one.latent);
  };
  if (!inputs || kind_of(inputs->workload()) != kind_of(workload)) inputs.emplace(workload);
  const Layout layout = workload.latent ? Order<0, 1, 2, 3>::layout : Tiled::layout;
  Candidate candidate({{task.keys, layout}, {task.values, layout, workload.latent}}, *inputs,
                      threads);
  Samples samples;
  constexpr double enough_seconds = 2e-3;
  while (samples.size() < 3 && samples.total() < enough_seconds) {
    candidate.sample_attention(Prefetch::automatic, samples);
  }
  return samples.median();
}

void time_tasks(int threads) try {
  std::optional<Inputs> inputs;
  for (const SetTask& task : set_tasks()) {
    tell_parent(fmt::format("time {}", seconds_of_task(task, threads, inputs)));
  }
} catch (const std::exception& error) {
  tell_parent(fmt::format("failed {}", error.what()));
}

}  // namespace

std::span<const SetTask> set_tasks() {
  const auto grouped = [](const char* name, Index queries, Arithmetic arithmetic) {
    Workload workload{name, 1, 8, {2, 128, 128}, 1024, 0, /*cold=*/false, queries};
    workload.arithmetic = arithmetic;
    return workload;
  };
  constexpr Format bf16 = BF16::format;
  constexpr Format u8_keys = U8<ByChannel>::format;
  constexpr Format u8_values = U8<32>::format;
  static const std::vector<SetTask> all = {
      {grouped("decode bf16", 1, Arithmetic::fast), bf16, bf16},
      {grouped("decode u8", 1, Arithmetic::fast), u8_keys, u8_values},
      {grouped("prompt bf16", 128, Arithmetic::fast), bf16, bf16},
      {grouped("prompt u8", 128, Arithmetic::fast), u8_keys, u8_values},
      {grouped("prompt relaxed", 128, Arithmetic::relaxed), bf16, bf16},
      {{"MLA bf16", 1, 64, {1, 576, 512}, 512, 0, /*cold=*/false, 1, /*latent=*/true}, bf16, bf16}};
  return all;
}

void take_set_turn(std::span<const std::string> arguments) {
  const Index threads = arguments.size() == 3 ? detail::parse_count(arguments[2]) : 0;
  if (threads < 1 || threads > 1024 || arguments[0] != set_turn_flag) {
    throw ArgumentError(
        fmt::format("{} takes an instruction set and a number of threads; it is "
                    "for the tuner's own use, so try kvattn-tune --report",
                    set_turn_flag));
  }
  if (!switch_to_set(arguments[1])) return tell_parent("absent");
  tell_parent(fmt::format("fallback {}", isa_fallback()));
  const double waited_before = seconds_waited_for_cores();
  const double seconds = seconds_for(1, [&] { time_tasks(static_cast<int>(threads)); });
  tell_parent(fmt::format("waited {}", (seconds_waited_for_cores() - waited_before) / seconds));
}

}  // namespace kvattn::bench
