// Reads a layer's shape from a Hugging Face config.json.
#pragma once

#include <string>

#include "common/workload.hpp"

namespace kvattn::bench {

/// The workload has the model's context length, up to 8,192 tokens. Throws ArgumentError.
Workload parse_model_config(const std::string& text);

/// `path` is the file, or the folder that holds it. Errors name it.
Workload read_model_config(const std::string& path);

}  // namespace kvattn::bench
