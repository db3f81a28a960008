// What the environment says of how nodes are computed. docs/llama-cpp.md lists the settings.
#pragma once

#include <kvattn/attention/options.hpp>

namespace kvattn::ggml {

struct Settings {
  Arithmetic arithmetic;
  bool keeps_exact_tokens;
};

/// Throws ArgumentError for an unknown value.
const Settings& settings();

}  // namespace kvattn::ggml
