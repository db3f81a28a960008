// What the system says about this machine and this process.
#pragma once

#include <kvattn/core/index.hpp>

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace kvattn::bench {

/// One for each fast core that this process may use, within its CPU quota; or OMP_NUM_THREADS.
int default_threads();

/// How much must be read before what came earlier has left the CPU's caches.
Index cold_bytes();

/// The instructions that this CPU has and the kernels could use, but this build lacks; or "".
std::string unused_instructions();

/// How long this process's threads have been ready to run but without a core, in all. It is 0 where
/// the system does not say, as only Linux does.
double seconds_waited_for_cores();

/// The file that one of the `program_arguments` names.
std::filesystem::path path_of(const std::string& name);

/// What the system calls a CPU. Several may share a core.
struct HardwareThread {
  Index core = 0;
  Index speed = 0;  // in any unit, but the same for all
};

/// The cores that have at least two thirds of the fastest one's speed.
Index count_fast_cores(std::span<const HardwareThread> threads);

struct Processor {
  std::string name = "unknown CPU";
  Index threads = 0;  // these three are 0 if the system does not say
  Index fast_cores = 0;
  Index last_cache_bytes = 0;
  std::string model =
      {};  // its maker's numbers for it, as a cloud's or an Arm CPU's name says little
};

/// Of the `offered` threads, one for each fast core. A core's second hardware thread adds little,
/// and an equal share on a slow core would hold up the rest.
int useful_threads(int offered, const Processor& cpu);

// Each system defines the rest in a file of its own.

Processor processor();

/// Bytes that can be had without swapping, within any limit of the process or its container.
Index available_memory();

/// Those after the program's name; on Windows, as UTF-8.
std::vector<std::string> program_arguments(int argc, char** argv);

bool errors_go_to_a_terminal();

/// Such as "Linux 6.8.0, x86_64".
std::string system_name();

void set_environment(const char* name, const std::string& value);

std::filesystem::path own_program();

struct ProgramRun {
  std::string output;
  std::string failure = {};  // how it ended, unless that was with status 0
  bool started = true;
};

/// Waits for its end. The arguments are plain words.
ProgramRun run_program(const std::filesystem::path& program, std::vector<std::string> arguments);

// Only Linux has these.

/// Those of the `cpus`, as the folder /sys/devices describes them.
std::vector<HardwareThread> read_hardware_threads(const std::string& devices,
                                                  std::span<const Index> cpus);

Index resident_memory();

/// The most that was resident since `reset_peak_memory`, which returns what is now.
Index peak_memory();
Index reset_peak_memory();

}  // namespace kvattn::bench
