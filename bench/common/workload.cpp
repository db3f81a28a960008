#include "common/workload.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

namespace kvattn::bench {

std::span<const Workload> workloads() {
  static const std::vector<Workload> all = {
      {"falcon-40b", 1, 128, {8, 64, 64}, 18725},
      {"llama3-8b", 1, 32, {8, 128, 128}, 32768},
      {"llama2-7b", 24, 32, {32, 128, 128}, 1024},
      {"whisper-cross", 2, 6, {6, 64, 64}, 1500, 0, /*cold=*/false},
      {"whisper-self", 2, 6, {6, 64, 64}, 21, 128, /*cold=*/false},
      {"prefill", 1, 32, {8, 128, 128}, 2048, 0, /*cold=*/false, /*queries=*/2048}};
  return all;
}

Workload find_workload(const std::string& name) {
  std::vector<std::string> names;
  for (const Workload& workload : workloads()) {
    if (workload.name == name) return workload;
    names.push_back(workload.name);
  }
  throw ArgumentError(fmt::format("there is no model '{}'; use --config, or one of: {}", name,
                                  fmt::join(names, ", ")));
}

}  // namespace kvattn::bench
