// What macOS says, through sysctl.
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "common/machine.hpp"

// That of <mach-o/dyld.h>.
extern "C" int _NSGetExecutablePath(char*, std::uint32_t*);  // NOLINT

namespace kvattn::bench {
namespace {

/// A number of 32 or 64 bits, or 0 if the system does not know the name.
Index system_number(const char* name) {
  Index number = 0;
  std::size_t size = sizeof number;
  return sysctlbyname(name, &number, &size, nullptr, 0) == 0 ? number : 0;
}

}  // namespace

Processor processor() {
  Processor cpu;
  char name[256] = {};
  std::size_t size = sizeof name - 1;
  if (sysctlbyname("machdep.cpu.brand_string", name, &size, nullptr, 0) == 0) cpu.name = name;
  cpu.threads = system_number("hw.logicalcpu");
  // Level 0 is the fastest kind of core.
  cpu.fast_cores = system_number("hw.perflevel0.physicalcpu");
  if (cpu.fast_cores == 0) cpu.fast_cores = system_number("hw.physicalcpu");
  cpu.last_cache_bytes =
      std::max(system_number("hw.l3cachesize"), system_number("hw.perflevel0.l2cachesize"));
  return cpu;
}

/// The system keeps little memory free, as it compresses and drops what it can when asked.
Index available_memory() { return system_number("hw.memsize") / 2; }

std::vector<std::string> program_arguments(int argc, char** argv) {
  return {argv + 1, argv + argc};
}

std::filesystem::path own_program() {
  char path[4096] = {};
  std::uint32_t size = sizeof path;
  _NSGetExecutablePath(path, &size);
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored);
}

bool errors_go_to_a_terminal() { return isatty(STDERR_FILENO) != 0; }

}  // namespace kvattn::bench
