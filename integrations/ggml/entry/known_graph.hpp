// A small graph of flash attention whose answer is known.
#pragma once

#include <ggml-backend.h>

#include "loader.hpp"

namespace kvattn::ggml {

/// Runs it on this thread alone, and keeps it out of the log. Throws if `cpu` lacks a function.
bool gives_known_answer(const Library& cpu, ggml_backend_t backend);

}  // namespace kvattn::ggml
