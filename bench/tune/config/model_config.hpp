// Reads a model's kinds of layer from a Hugging Face config.json.
#pragma once

#include <kvattn/core/error.hpp>

#include <string>

#include "tune/model.hpp"

namespace kvattn::bench {

/// A config is JSON, but its fields do not tell the tuner what the cache is. Flags still can.
struct UnknownModel : ArgumentError {
  using ArgumentError::ArgumentError;
};

/// The model's context is its own limit, up to `usual_context`. Throws UnknownModel, or
/// ArgumentError if the text is no JSON object or no layer attends.
Model parse_model_config(const std::string& text);

/// `path` is the file, or the folder that holds it. Errors name it.
Model read_model_config(const std::string& path);

}  // namespace kvattn::bench
