// A model's settings, read from its folder as transformers reads them.
#pragma once

#include <kvattn/core/index.hpp>

#include <cstdint>
#include <filesystem>
#include <vector>

namespace engine {

using kvattn::Index;
using Token = std::int32_t;

/// The projections that add a bias.
struct Biases {
  bool qkv;
  bool output;
  bool mlp;
};

struct ModelConfig {
  Index layers;
  Index hidden;
  Index intermediate;
  Index query_heads;
  Index kv_heads;
  Index head_dim;
  Index vocabulary;
  Index longest_context;
  float rope_base;
  float norm_epsilon;
  Biases biases;
  bool tied_embeddings;
  std::vector<Token> end_tokens;
};

/// Refuses, by its name, any setting that changes the model's results and that the engine lacks.
ModelConfig read_config(const std::filesystem::path& folder);

}  // namespace engine
