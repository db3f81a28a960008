#include "common/machine.hpp"

#include <kvattn/core/system/cgroup.hpp>
#include <kvattn/simd/cpu.hpp>
#include <kvattn/view/kernels.hpp>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "common/team.hpp"

namespace kvattn::bench {

Index count_fast_cores(std::span<const HardwareThread> threads) {
  Index fastest = 0;
  for (const HardwareThread& thread : threads) fastest = std::max(fastest, thread.speed);
  std::set<Index> cores;
  for (const HardwareThread& thread : threads) {
    if (3 * thread.speed >= 2 * fastest) cores.insert(thread.core);
  }
  return std::ssize(cores);
}

int useful_threads(int offered, const Processor& cpu) {
  // Under OMP_PROC_BIND, the thread that asked the system saw only its own place.
  if (offered <= 2 || cpu.threads < offered || cpu.fast_cores == 0) return offered;
  return std::min(offered, static_cast<int>(cpu.fast_cores));
}

int default_threads() {
  const int offered = Team{}.threads();
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return offered;
  return detail::os::within_cpu_quota(useful_threads(offered, processor()));
}

Index cold_bytes() {
  static const Index bytes = std::max(Index{256} << 20, 4 * processor().last_cache_bytes);
  return bytes;
}

std::string unused_instructions() {
  if (!isa_fallback().empty()) return "";  // the build has the matrix unit, which is the best
  std::string best;
  for (const auto& [name, runs] : detail::simd::instruction_sets()) {
    if (runs) best = name;
  }
  return best == isa() ? "" : best;
}

double seconds_waited_for_cores() {
  double nanoseconds = 0;
  std::error_code ignored;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    double ran = 0;
    double waited = 0;
    std::ifstream(thread.path() / "schedstat") >> ran >> waited;
    nanoseconds += waited;
  }
  return nanoseconds * 1e-9;
}

std::filesystem::path path_of(const std::string& name) {
  return std::u8string(name.begin(), name.end());
}

}  // namespace kvattn::bench
