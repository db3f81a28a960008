// Settings are read with transformers' precedence, or refused by name.
#include "engine/config.hpp"

#include "engine/files.hpp"
#include "expect_error.hpp"
#include "support/files.hpp"

namespace engine {
namespace {

class Settings : public ::testing::Test {
 protected:
  /// `changes` is a JSON object without its braces.
  ModelConfig read(const std::string& changes) const {
    Json config = Json::parse(R"({"model_type": "llama", "hidden_size": 128, "vocab_size": 50,
        "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 32,
        "max_position_embeddings": 8192})");
    config.update(Json::parse("{" + changes + "}"));
    kvattn::tests::write_file(folder / "config.json", config.dump());
    return read_config(folder / "");
  }

  kvattn::tests::Folder folder;
};

TEST_F(Settings, TheRotaryBaseComesFromWhereTransformersTakesIt) {
  const std::pair<const char*, float> cases[] = {
      {"", 10000},
      {R"("rope_theta": 5, "rope_scaling": null)", 5},
      {R"("rope_theta": 5, "rope_parameters": {"rope_type": "default"})", 5},
      {R"("rope_theta": 5, "rope_parameters": {"rope_theta": 6})", 6},
      {R"("rope_parameters": {"rope_theta": 6}, "rope_scaling": {})", 6},
      {R"("rope_parameters": {"rope_theta": 6}, "rope_scaling": {"rope_theta": 7})", 7},
      {R"("rope_parameters": {"rope_theta": 6}, "rope_scaling": {"type": "default"})", 10000},
      {R"("rope_parameters": {"rope_type": "yarn"}, "rope_scaling": {"rope_theta": 7})", 7},
      {R"("rope_scaling": {"rope_type": "default", "type": "yarn", "rope_theta": 7})", 7}};
  for (const auto& [changes, base] : cases) EXPECT_EQ(read(changes).rope_base, base) << changes;
}

TEST_F(Settings, WhatTheEngineLacksIsRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "yarn"})",
       R"(rope_scaling: type is "yarn")"},
      {R"("rope_parameters": {"rope_type": "llama3"}, "rope_scaling": {})",
       R"(rope_parameters: rope_type is "llama3")"},
      {R"("rope_parameters": {"full_attention": {"rope_type": "yarn"}})", "rope_parameters"},
      {R"("rope_scaling": "yarn")", "rope_scaling"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("rope_theta": 0)", "rope_theta"},
      {R"("rope_theta": "1e6")", "rope_theta"},
      {R"("rms_norm_eps": -1)", "rms_norm_eps"},
      {R"("num_hidden_layers": 1.5)", "num_hidden_layers"},
      {R"("eos_token_id": [4294967298])", "eos_token_id"},
      {R"("hidden_act": "gelu")", "hidden_act"},
      {R"("is_causal": false)", "is_causal"},
      {R"("sliding_window": 4, "use_sliding_window": false)", "sliding_window"},
      {R"("attention_chunk_size": 4)", "attention_chunk_size"},
      {R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types"},
      {R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1)",
       "use_sliding_window"},
      {R"("per_layer_config": {"1": {"rms_norm_eps": 1}})", "per_layer_config"},
      {R"("kv_sharing_modes": ["own", "reuse"])", "kv_sharing_modes"},
      {R"("quantization_config": {"quant_method": "bitnet"})", "quantization_config"},
      {R"("transformers_weights": "other.safetensors")", "transformers_weights"},
      {R"("configuration_files": ["config.4.0.0.json"])", "configuration_files"}};
  for (const auto& one : cases) expect_error(one.second, [&] { read(one.first); });
  kvattn::tests::write_file(folder / "adapter_config.json", "{}");
  expect_error("adapter_config.json", [&] { read(""); });
}

TEST_F(Settings, WhatChangesNothingIsAccepted) {
  const std::string qwen = R"("model_type": "qwen2", "max_window_layers": 0, )";
  const std::string cases[] = {
      R"("hidden_act": "swish", "partial_rotary_factor": 1.0, "per_layer_config": {})",
      R"("sliding_window": null, "quantization_config": null, "a_setting_of_nobody": 3)",
      qwen + R"("sliding_window": 4)",
      qwen + R"("use_sliding_window": true, "sliding_window": null)",
      qwen + R"("use_sliding_window": true, "layer_types": ["full_attention", "full_attention"])",
      R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 2)"};
  for (const std::string& changes : cases) EXPECT_EQ(read(changes).layers, 2) << changes;
}

TEST_F(Settings, AnOmittedFieldHasItsFamilysDefault) {
  const std::string qwen = R"("model_type": "qwen2", "num_attention_heads": )";
  EXPECT_EQ(read(R"("num_attention_heads": 64)").kv_heads, 64);
  EXPECT_EQ(read(qwen + "64").kv_heads, 32);
  EXPECT_EQ(read(qwen + R"(64, "num_key_value_heads": null)").kv_heads, 64);
  expect_error("num_key_value_heads is 32", [&] { read(qwen + "2"); });
  EXPECT_THAT(read("").end_tokens, ::testing::ElementsAre(2));
  EXPECT_THAT(read(R"("eos_token_id": null)").end_tokens, ::testing::IsEmpty());
  EXPECT_THAT(read(qwen + "32").end_tokens, ::testing::IsEmpty());
}

TEST_F(Settings, TheGenerationConfigHasTheEndTokensIfItExists) {
  EXPECT_THAT(read(R"("eos_token_id": 3)").end_tokens, ::testing::ElementsAre(3));
  kvattn::tests::write_file(folder / "generation_config.json", R"({"eos_token_id": [4, 5]})");
  EXPECT_THAT(read(R"("eos_token_id": 3)").end_tokens, ::testing::ElementsAre(4, 5));
}

}  // namespace
}  // namespace engine
