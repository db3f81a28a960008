// What the system says about this machine.
#pragma once

#include <kvattn/core/index.hpp>

#include <string>

namespace kvattn::bench {

std::string cpu_name();

/// One for each core that this process may use; a core's second hardware thread adds little.
int default_threads();

/// Bytes that can be had without swapping, within any limit of the process or its container.
Index available_memory();

Index resident_memory();

/// The most that was resident since `reset_peak_memory`, which returns what is now.
Index peak_memory();
Index reset_peak_memory();

/// How much must be read before what came earlier has left the CPU's caches.
Index cold_bytes();

/// The instructions that this CPU has and the kernels could use, but this build lacks; or "".
std::string unused_instructions();

}  // namespace kvattn::bench
