#include "tune/config/defaults.hpp"

#include <map>
#include <string_view>

namespace kvattn::bench {
namespace {

using Table = std::map<std::string_view, std::string_view>;

/// For each type, as JSON: its class's constant defaults, or the type of its text model.
const Table& families() {
  static const Table all = {
#include "tune/config/families.inc"
  };
  return all;
}

/// What the classes decide in their code, as the fields that would say so.
const Table& coded_defaults() {
  static const Table all = {
      {"qwen3_next", R"({"full_attention_interval": 4})"},
      {"qwen3_5_text", R"({"full_attention_interval": 4})"},
      {"qwen3_5_moe_text", R"({"full_attention_interval": 4})"},
      {"gemma2", R"({"sliding_window_pattern": 2})"},
      {"gemma3_text", R"({"sliding_window_pattern": 6})"},
      {"gemma3n_text", R"({"sliding_window_pattern": 5})"},
      {"gemma4_text",
       R"({"sliding_window_pattern": 6, "global_head_dim": 512, "attention_k_eq_v": false})"},
      {"gemma4_unified_text",
       R"({"sliding_window_pattern": 6, "global_head_dim": 512, "attention_k_eq_v": false})"},
      {"diffusion_gemma_text", R"({"sliding_window_pattern": 6, "global_head_dim": 512})"},
      {"vaultgemma", R"({"sliding_window_pattern": 2})"},
      {"t5_gemma_module", R"({"sliding_window_pattern": 2})"},
      {"t5gemma2_decoder", R"({"sliding_window_pattern": 6})"},
      {"gpt_oss", R"({"sliding_window_pattern": 2})"},
      {"cohere2", R"({"sliding_window_pattern": 4})"},
      {"olmo3", R"({"sliding_window_pattern": 4})"},
      {"dbrx", R"({"kv_n_heads": 1})"},
      {"mllama_text_model", R"({"cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38]})"},
      {"zamba2", R"({"hybrid_layer_ids": [6, 12, 18, 24, 30, 36, 42, 47, 51]})"}};
  return all;
}

nlohmann::json entry_of(const Table& table, const std::string& type) {
  return table.contains(type) ? nlohmann::json::parse(table.at(type)) : nlohmann::json::object();
}

}  // namespace

nlohmann::json config_defaults(const std::string& type) {
  nlohmann::json defaults = entry_of(families(), type);
  if (!defaults.is_object()) return nlohmann::json::object();
  defaults.update(entry_of(coded_defaults(), type));
  return defaults;
}

std::string text_model_type(const std::string& type) {
  const nlohmann::json entry = entry_of(families(), type);
  return entry.is_string() ? entry.get<std::string>() : type;
}

}  // namespace kvattn::bench
