// The one way into ggml. The CPU device's `init_backend` is replaced, and it replaces
// `graph_compute` and `free` in each backend that it makes. plugin.cpp and preload.cpp only say
// when to do that.
#pragma once

#include <ggml-backend.h>

#include "loader.hpp"

namespace kvattn::ggml {

/// The function by which the library of ggml's CPU backend is known.
inline constexpr const char* cpu_library_mark = "ggml_backend_cpu_reg";

/// Of several copies of kvattn in a process, only the first to be loaded does anything.
bool is_first_copy();

/// Hooks the CPU device in that library, unless that has been tried. If a check fails, it says so
/// and leaves ggml as it was. kvattn then stays loaded for good, and so does a library that it has
/// hooked.
void hook_device(const Library& cpu) noexcept;

/// The same, and then it hooks a backend that the library has made without its device.
void hook_backend(const Library& cpu, ggml_backend_t backend) noexcept;

}  // namespace kvattn::ggml
