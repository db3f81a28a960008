#include "config.hpp"

#include "settings.hpp"

namespace engine {
namespace {

Index size_setting(const Json& json, const char* name, Index usual = 0) {
  const Index size = setting(json, name, usual);
  if (size < 1 || size > 1 << 24) fail("{} must be given, from 1 to {}", name, 1 << 24);
  return size;
}

/// `rope_scaling`, unless it is empty, takes the place of all of `rope_parameters`. What that
/// object says wins over the top level, and its `rope_type` over its `type`.
float read_rope_base(const Json& json) {
  const bool has_scaling = !setting(json, "rope_scaling", Json()).empty();
  const char* const name = has_scaling ? "rope_scaling" : "rope_parameters";
  const Json rope = setting(json, name, Json::object());
  if (!rope.is_object()) fail("{} is {}, not an object", name, rope.dump());
  reading(name, [&] {
    require(rope, rope.contains("rope_type") ? "rope_type" : "type", {"default"});
    for (const auto& [key, value] : rope.items()) {
      if (value.is_object()) fail("this engine has no settings by type of layer, as for {}", key);
    }
  });
  const auto source = [&](const char* key) -> const Json& {
    return rope.contains(key) ? rope : json;
  };
  require(source("partial_rotary_factor"), "partial_rotary_factor", {1});
  const float base = setting(source("rope_theta"), "rope_theta", 10000.0F);
  if (base <= 0) fail("rope_theta is {}; it must be above 0", base);
  return base;
}

/// `layer_types` decides if it is there. If not, Qwen2 has a window only where it is turned on,
/// and from the layer `max_window_layers` on; Llama's cache follows any window that is set.
void require_full_attention(const Json& json, bool is_qwen, Index layers) {
  if (const Json types = setting(json, "layer_types", Json()); !types.is_null()) {
    for (const Json& type : types) {
      if (type == "full_attention") continue;
      fail("layer_types has {}; this engine has only \"full_attention\"", type.dump());
    }
  } else if (!is_qwen) {
    require_unset(json, {"sliding_window", "attention_chunk_size"});
  } else if (!json.value("sliding_window", Json(4096)).is_null() &&
             setting<Index>(json, "max_window_layers", 28) < layers) {
    require(json, "use_sliding_window", {false});
  }
}

Biases read_biases(const Json& json, bool is_qwen) {
  if (is_qwen) return {.qkv = true, .output = false, .mlp = false};
  const bool attention = setting(json, "attention_bias", false);
  return {.qkv = attention, .output = attention, .mlp = setting(json, "mlp_bias", false)};
}

std::vector<Token> read_end_tokens(const Json& json) {
  const char* const name = "eos_token_id";
  if (setting(json, name, Json()).is_number()) return {setting<Token>(json, name, 0)};
  return setting(json, name, std::vector<Token>());
}

ModelConfig parse_config(const Json& json) {
  const auto type = setting<std::string>(json, "model_type", "");
  if (type != "llama" && type != "qwen2") fail("model_type is '{}', not llama or qwen2", type);
  const bool is_qwen = type == "qwen2";
  require(json, "hidden_act", {"silu", "swish"});
  require(json, "is_causal", {true});
  require_unset(json, {"quantization_config", "per_layer_config", "kv_sharing_modes",
                       "transformers_weights", "configuration_files"});
  const Index layers = size_setting(json, "num_hidden_layers");
  require_full_attention(json, is_qwen, layers);

  const Index hidden = size_setting(json, "hidden_size");
  const Index heads = size_setting(json, "num_attention_heads");
  const Index head_dim = size_setting(json, "head_dim", hidden / heads);
  if (head_dim % 2 != 0) fail("head_dim is {}; rotary embeddings need an even one", head_dim);
  const float norm_epsilon = setting(json, "rms_norm_eps", 1e-6F);
  if (norm_epsilon < 0) fail("rms_norm_eps is {}; it must be at least 0", norm_epsilon);
  // These two defaults of transformers hold for a field that is left out, but not for a null one.
  const Index usual_kv_heads = is_qwen && !json.contains("num_key_value_heads") ? 32 : heads;
  const bool has_llamas_end = !is_qwen && !json.contains("eos_token_id");
  const Index kv_heads = size_setting(json, "num_key_value_heads", usual_kv_heads);
  if (heads % kv_heads != 0) {
    fail("num_key_value_heads is {}; it must divide the {} attention heads", kv_heads, heads);
  }
  return {.layers = layers,
          .hidden = hidden,
          .intermediate = size_setting(json, "intermediate_size"),
          .query_heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .vocabulary = size_setting(json, "vocab_size"),
          .longest_context = size_setting(json, "max_position_embeddings"),
          .rope_base = read_rope_base(json),
          .norm_epsilon = norm_epsilon,
          .biases = read_biases(json, is_qwen),
          .tied_embeddings = setting(json, "tie_word_embeddings", false),
          .end_tokens = has_llamas_end ? std::vector<Token>{2} : read_end_tokens(json)};
}

}  // namespace

ModelConfig read_config(const Path& folder) {
  ModelConfig config = read_json(folder / "config.json", parse_config);
  if (const Path file = folder / "generation_config.json"; exists(file)) {
    config.end_tokens = read_json(file, read_end_tokens);
  }
  if (const Path file = folder / "adapter_config.json"; exists(file)) {
    fail("{}: this engine has no adapters; merge it into the weights", file.string());
  }
  return config;
}

}  // namespace engine
