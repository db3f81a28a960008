// What the environment says of how nodes are computed. docs/llama-cpp.md lists the settings.
#pragma once

#include <kvattn/attention/options.hpp>

#include <initializer_list>

#include "cache_types.hpp"

namespace kvattn::ggml {

struct Settings {
  Arithmetic arithmetic;    // KVATTN_GGML_ARITHMETIC
  bool keeps_exact_tokens;  // KVATTN_GGML_EXACT
  float sample_below;       // KVATTN_GGML_SAMPLE_BELOW

  /// For a node that reads caches of those types.
  Arithmetic arithmetic_for(std::initializer_list<const CacheType*> types) const;
};

/// Throws ArgumentError for a bad value.
const Settings& settings();

}  // namespace kvattn::ggml
