// Greedy generation, which starts from a prompt file if there is one, and may be speculative.
#pragma once

#include <functional>

#include "model.hpp"

namespace engine {

struct Generation {
  std::vector<Token> prompt;
  Index most_tokens = 64;
  kvattn::CacheConfig cache = {};
  std::string prompt_file = {};
  bool read_only = false;
  Index draft = 0;            // the most tokens to guess at each step: up to 63
  Index context = INT32_MAX;  // the most that a cache holds: at least 256
  float sample_below = 0;     // for the steps of decoding, and never for the prompt
};

struct GenerationReport {
  Index loaded = 0;     // of the prompt's tokens, from the file
  Index prefilled = 0;  // the others, but for the last, which is the first step of decoding
  Index generated = 0;
  Index passes = 0;   // through the model, for those
  Index dropped = 0;  // from the middle of the cache
  double prompt_seconds = 0;
  double decode_seconds = 0;
  Index cache_tokens = 0;
  Index cache_bytes = 0;  // its budget
};

/// Puts the prompt into an empty cache, but for its last token, whose logits are needed. The
/// report's `cache_tokens` says how many fit.
void start_prompt(const Model& model, const Generation& job, ModelCache& cache,
                  GenerationReport& report);

/// Calls `take` for each new token, with the logits that chose it. It stops after an end token, or
/// when the context is full.
GenerationReport generate(const Model& model, const Generation& job,
                          const std::function<void(Token, const Matrix& logits)>& take);

}  // namespace engine
