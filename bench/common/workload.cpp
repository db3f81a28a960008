#include "common/workload.hpp"

#include <kvattn/core/text.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

namespace kvattn::bench {

std::span<const Workload> workloads() {
  const auto of = [](Index layers, Workload layer) {
    layer.layers = layers;
    return layer;
  };
  static const std::vector<Workload> all = {
      of(60, {"falcon-40b", 1, 128, {8, 64, 64}, 18725}),
      of(32, {"llama3-8b", 1, 32, {8, 128, 128}, 32768}),
      of(32, {"llama2-7b", 24, 32, {32, 128, 128}, 1024}),
      of(4, {"whisper-cross", 2, 6, {6, 64, 64}, 1500, 0, /*cold=*/false}),
      of(4, {"whisper-self", 2, 6, {6, 64, 64}, 21, 128, /*cold=*/false}),
      of(32, {"prefill", 1, 32, {8, 128, 128}, 2048, 0, /*cold=*/false, /*queries=*/2048})};
  return all;
}

Workload find_workload(const std::string& name) {
  std::vector<std::string> names;
  for (const Workload& workload : workloads()) {
    if (workload.name == detail::lower_without(name, " ")) return workload;
    names.push_back(workload.name);
  }
  throw ArgumentError(fmt::format("there is no model '{}'; use --config, or one of: {}", name,
                                  fmt::join(names, ", ")));
}

}  // namespace kvattn::bench
