#include "tune/config/defaults.hpp"

namespace kvattn::bench {

const nlohmann::json& config_defaults(const std::string& type) {
  static const nlohmann::json empty = nlohmann::json::object();
  static const nlohmann::json defaults = nlohmann::json::parse(R"({
    "llama": {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32},
    "llama4_text": {"attention_chunk_size": 8192, "no_rope_layer_interval": 4},
    "mistral": {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32,
                "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32,
              "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28},
    "qwen2_moe": {"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28},
    "qwen2_vl_text": {"use_sliding_window": false, "max_window_layers": 80},
    "qwen2_5_vl_text": {"use_sliding_window": false, "max_window_layers": 80},
    "qwen3": {"num_hidden_layers": 32, "num_attention_heads": 32, "head_dim": 128,
              "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28},
    "qwen3_moe": {"num_hidden_layers": 24, "hidden_size": 2048, "num_attention_heads": 32,
                  "num_key_value_heads": 4, "use_sliding_window": false, "sliding_window": 4096},
    "qwen3_next": {"full_attention_interval": 4, "head_dim": 256},
    "qwen3_5_text": {"full_attention_interval": 4, "head_dim": 256},
    "qwen3_5_moe_text": {"full_attention_interval": 4, "head_dim": 256},
    "gemma": {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16,
              "head_dim": 256},
    "gemma2": {"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
               "head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": {"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
                    "head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 6},
    "gemma3n_text": {"num_hidden_layers": 35, "num_attention_heads": 8, "num_key_value_heads": 2,
                     "head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 5,
                     "num_kv_shared_layers": 15},
    "gemma4_text": {"num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
                    "head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 6,
                    "global_head_dim": 512, "attention_k_eq_v": false},
    "gemma4_unified_text": {"sliding_window_pattern": 6, "global_head_dim": 512,
                            "attention_k_eq_v": false},
    "diffusion_gemma_text": {"sliding_window_pattern": 6, "global_head_dim": 512},
    "vaultgemma": {"sliding_window_pattern": 2},
    "t5_gemma_module": {"sliding_window_pattern": 2},
    "t5gemma2_decoder": {"sliding_window_pattern": 6},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "exaone4": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "smollm3": {"use_sliding_window": false, "no_rope_layer_interval": 4},
    "deepseek_v2": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "deepseek_v3": {"num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512,
                    "qk_rope_head_dim": 64},
    "jamba": {"attn_layer_period": 8, "attn_layer_offset": 4},
    "zamba": {"attn_layer_period": 6, "attn_layer_offset": 4},
    "zamba2": {"num_hidden_layers": 54, "hybrid_layer_ids": [6, 12, 18, 24, 30, 36, 42, 47, 51]},
    "recurrent_gemma": {"block_types": ["recurrent", "recurrent", "attention"],
                        "attention_window_size": 2048},
    "falcon": {"num_hidden_layers": 32, "hidden_size": 4544, "num_attention_heads": 71,
               "multi_query": true},
    "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024},
    "gpt_bigcode": {"n_layer": 12, "n_embd": 768, "n_head": 12, "multi_query": true},
    "whisper": {"decoder_layers": 4, "d_model": 384, "decoder_attention_heads": 6,
                "max_target_positions": 448}
  })");
  // A text model that does not name its type has that of the whole model, such as gemma3.
  for (const std::string& name : {type, type + "_text"}) {
    if (defaults.contains(name)) return defaults.at(name);
  }
  return empty;
}

}  // namespace kvattn::bench
