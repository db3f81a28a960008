// A tiny model of random weights, which needs no download.
#pragma once

#include <gtest/gtest.h>

#include <kvattn/testing/inputs.hpp>

#include "engine/files.hpp"
#include "engine/generate.hpp"
#include "support/files.hpp"

namespace engine {

using kvattn::CacheConfig;
using kvattn::tests::write_file;

inline constexpr const char* by_channel = "key_cache_precision=u4; key_cache_group_size=channel";

using TensorShapes = std::vector<std::pair<std::string, std::vector<int>>>;

inline TensorShapes tiny_tensors() {
  TensorShapes tensors;
  const auto add = [&](const std::string& name, const std::vector<int>& shape) {
    tensors.emplace_back("model." + name, shape);
  };
  add("embed_tokens.weight", {50, 32});
  add("norm.weight", {32});
  for (const std::string layer : {"layers.0.", "layers.1."}) {
    for (const char* name : {"input", "post_attention"}) {
      add(layer + name + "_layernorm.weight", {32});
    }
    for (const char* name : {"self_attn.q", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
      add(layer + name + "_proj.weight", {32, 32});
    }
    for (const char* name : {"self_attn.k", "self_attn.v"}) {
      add(layer + name + "_proj.weight", {16, 32});
      add(layer + name + "_proj.bias", {16});
    }
  }
  return tensors;
}

inline std::string random_safetensors(std::uint64_t seed,
                                      const TensorShapes& tensors = tiny_tensors()) {
  kvattn::detail::Random random(seed);
  Json header;
  std::string data;
  for (const auto& [name, shape] : tensors) {
    const std::vector<float> numbers = random.tensor(shape[0], 1, shape.back()).data;
    const std::size_t first = data.size();
    for (int i = 0; i < (shape.size() > 1 ? shape[0] * shape[1] : shape[0]); ++i) {
      const float x = numbers[static_cast<std::size_t>(i)] / (shape.size() > 1 ? 2.0F : 1.0F);
      data.append(reinterpret_cast<const char*>(&x), sizeof x);
    }
    header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {first, data.size()}}};
  }
  const std::string text = header.dump();
  const std::uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text + data;
}

inline std::vector<Token> random_text(std::size_t length) {
  kvattn::detail::Random random(2);
  std::vector<Token> text(length);
  for (Token& token : text) token = static_cast<Token>(random.between(0, 49));
  return text;
}

class TinyModel : public ::testing::Test {
 protected:
  TinyModel() { write_file(folder / "model.safetensors", random_safetensors(1)); }

  Model load(const Json& changes = Json::object()) const {
    Json config = Json::parse(R"({"model_type": "qwen2", "hidden_size": 32, "vocab_size": 50,
        "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": null,
        "num_key_value_heads": 1, "max_position_embeddings": 200, "tie_word_embeddings": true})");
    config.update(changes);
    write_file(folder / "config.json", config.dump());
    return Model(folder / "");
  }

  /// The last step's logits depend on all that came before.
  static std::pair<GenerationReport, Matrix> run(const Model& model, const Generation& job) {
    Matrix last;
    const GenerationReport report = generate(model, job, [&](Token, const Matrix& x) { last = x; });
    return {report, last};
  }

  kvattn::tests::Folder folder;
  std::vector<Token> text = random_text(129);
};

}  // namespace engine
