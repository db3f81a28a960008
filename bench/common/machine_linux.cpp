// What Linux says, in /proc and /sys.
#include <kvattn/core/system/cgroup.hpp>

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string_view>

#include "common/machine.hpp"

namespace kvattn::bench {
namespace {

/// What follows `label` on the first line of a file that starts with it.
std::optional<std::string> find_line(const std::string& path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(label)) continue;
    return line.substr(std::min(line.find_first_not_of(" \t:", label.size()), line.size()));
  }
  return std::nullopt;
}

std::optional<Index> find_number(const std::string& path, std::string_view label = "") {
  const std::string text = find_line(path, label).value_or("");
  char* end = nullptr;
  const Index number = std::strtoll(text.c_str(), &end, 10);
  return end == text.c_str() ? std::nullopt : std::optional(number);
}

/// Whether a list such as "0-7,16" has the number.
bool lists(std::string_view list, Index number) {
  while (!list.empty()) {
    std::string_view range = detail::take_until(list, ",");
    const Index first = detail::parse_count(detail::take_until(range, "-"));
    if (number >= first && number <= std::max(first, detail::parse_count(range))) return true;
  }
  return false;
}

std::vector<Index> allowed_cpus() {
  std::vector<Index> cpus;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cpus;
  for (Index cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(detail::to_size(cpu), &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace

/// Intel's efficiency cores have a list of their own. Arm's have a lower capacity.
std::vector<HardwareThread> read_hardware_threads(const std::string& devices,
                                                  std::span<const Index> cpus) {
  const std::string efficient = find_line(devices + "/cpu_atom/cpus").value_or("");
  std::vector<HardwareThread> threads;
  for (const Index cpu : cpus) {
    const std::string folder = devices + "/system/cpu/cpu" + std::to_string(cpu);
    threads.push_back(
        {.core = find_number(folder + "/topology/thread_siblings_list").value_or(cpu),
         .speed = lists(efficient, cpu) ? 0 : find_number(folder + "/cpu_capacity").value_or(1)});
  }
  return threads;
}

Processor processor() {
  Processor cpu;
  cpu.name = find_line("/proc/cpuinfo", "model name").value_or(cpu.name);
  for (const std::string label : {"cpu family", "model", "CPU implementer", "CPU part"}) {
    if (const auto value = find_line("/proc/cpuinfo", label + "\t")) {
      cpu.model += (cpu.model.empty() ? "" : ", ") + label + " " + *value;
    }
  }
  const std::vector<HardwareThread> threads = read_hardware_threads("/sys/devices", allowed_cpus());
  cpu.threads = std::ssize(threads);
  cpu.fast_cores = count_fast_cores(threads);
  cpu.last_cache_bytes =
      find_number("/sys/devices/system/cpu/cpu0/cache/index3/size").value_or(0) * 1024;
  return cpu;
}

std::vector<std::string> program_arguments(int argc, char** argv) {
  return {argv + 1, argv + argc};
}

std::filesystem::path own_program() {
  std::error_code ignored;  // without /proc there is no path, and running it fails
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

bool errors_go_to_a_terminal() { return isatty(STDERR_FILENO) != 0; }

Index available_memory() {
  const Index all = Index{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  Index bytes = find_number("/proc/meminfo", "MemAvailable").value_or(all / 1024) * 1024;
  bytes = std::min(bytes, detail::os::read_cgroup_limits().memory_bytes);
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(bytes)) {
    bytes = static_cast<Index>(limit.rlim_cur);
  }
  return bytes;
}

Index resident_memory() { return find_number("/proc/self/smaps_rollup", "Rss").value_or(0) * 1024; }

Index peak_memory() { return find_number("/proc/self/status", "VmHWM").value_or(0) * 1024; }

Index reset_peak_memory() {
  std::ofstream("/proc/self/clear_refs") << "5";
  return peak_memory();
}

}  // namespace kvattn::bench
