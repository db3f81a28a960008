// Which layers of a model have which cache, in the ways that configs spell it.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "support.hpp"

namespace kvattn::bench {
namespace {

/// A config of 8 query heads of 64, with more fields.
std::string with(const std::string& fields) {
  return R"({"num_attention_heads": 8, "hidden_size": 512, )" + fields + "}";
}

std::string repeated(const std::string& items, std::size_t times) {
  return fmt::format("[{}]", fmt::join(std::vector(times, items), ", "));
}

TEST(LayerKinds, OfGemma4) {
  EXPECT_EQ(kinds_of(read_model_config(KVATTN_CONFIGS "/gemma4-26b.json")),
            "25 layers: 16 query / 8 KV heads of 256, window 1024\n"
            "5 layers: 16 query / 2 KV heads of 512\n");
  const std::string small = R"("model_type": "gemma4_text", "num_key_value_heads": 2,
      "sliding_window": 512, "layer_types": )" +
                            repeated(R"("sliding_attention", "full_attention")", 3);
  EXPECT_EQ(kinds_in(with(small + R"(, "num_kv_shared_layers": 3, "attention_k_eq_v": false,
                                     "num_global_key_value_heads": 1)")),
            "2 layers: 8 query / 2 KV heads of 256, window 512, shared with 1 more\n"
            "1 layer: 8 query / 2 KV heads of 512, shared with 2 more\n");
  EXPECT_EQ(kinds_in(with(small + R"(, "per_layer_config": {"1": {"head_dim": 128},
                                     "03": {"head_dim": 128}, "5": {"num_key_value_heads": 1}})")),
            "3 layers: 8 query / 2 KV heads of 256, window 512\n"
            "2 layers: 8 query / 2 KV heads of 128\n"
            "1 layer: 8 query / 1 KV heads of 256\n");
}

TEST(LayerKinds, OfDeepSeekV3) {
  EXPECT_EQ(kinds_of(read_model_config(KVATTN_CONFIGS "/deepseek-v3.json")),
            "61 layers: 128 query / 1 KV heads of 576 (values 512), MLA\n");
}

TEST(LayerKinds, LeaveOutLayersWithoutAttention) {
  const std::string period =
      R"("linear_attention", "linear_attention", "linear_attention", "full_attention")";
  EXPECT_EQ(kinds_in(R"({"text_config": {"num_attention_heads": 24, "num_key_value_heads": 4,
                         "head_dim": 256, "linear_num_key_heads": 16, "layer_types": )" +
                     repeated(period, 16) + "}}"),
            "16 layers: 24 query / 4 KV heads of 256\n");
  for (const char* two_attend :
       {R"("num_hidden_layers": 8, "full_attention_interval": 4)",
        R"("num_hidden_layers": 16, "attn_layer_period": 8, "attn_layer_offset": 4)",
        R"("num_hidden_layers": 9, "attn_layer_indices": [2, 8])",
        R"("hybrid_override_pattern": "M-M*-E*")", R"("attn_type_list": [0, 1, 0, 1])"}) {
    EXPECT_EQ(kinds_in(with(two_attend)), "2 layers: 8 query / 8 KV heads of 64\n") << two_attend;
  }
}

TEST(LayerKinds, OfZamba2AndNemotron) {
  EXPECT_EQ(kinds_in(R"({"model_type": "zamba2", "num_attention_heads": 32, "hidden_size": 2560,
                         "attention_head_dim": 160, "kv_channels": 80})"),
            "9 layers: 32 query / 32 KV heads of 160\n");
  EXPECT_EQ(kinds_in(R"({"num_attention_heads": 64, "hidden_size": 8192,
                         "num_key_value_heads": null, "block_configs": [
                           {"attention": {"n_heads_in_group": 8, "no_op": false}},
                           {"attention": {"n_heads_in_group": null, "no_op": true}},
                           {"attention": {"n_heads_in_group": 16, "window_length": 128}}]})"),
            "1 layer: 64 query / 8 KV heads of 128\n"
            "1 layer: 64 query / 4 KV heads of 128, window 128\n");
}

TEST(LayerKinds, OfMiMoHaveOtherHeadsInTheirWindows) {
  EXPECT_EQ(kinds_in(R"({"model_type": "mimo_v2_flash", "num_hidden_layers": 3,
                         "hybrid_layer_pattern": [0, 1, 1], "attention_chunk_size": 64,
                         "sliding_window": 64, "sliding_window_size": 64, "swa_head_dim": 96,
                         "swa_num_key_value_heads": 16, "swa_v_head_dim": 32})"),
            "1 layer: 64 query / 4 KV heads of 192 (values 128)\n"
            "2 layers: 64 query / 16 KV heads of 96 (values 32), window 65\n");
}

TEST(LayerKinds, HaveWindowsOnlyWhereTheModelUsesThem) {
  const std::string window = R"("num_hidden_layers": 6, "sliding_window": 32, )";
  const char* const sliding = "8 query / 8 KV heads of 64, window 32\n";
  const char* const full = "8 query / 8 KV heads of 64\n";
  EXPECT_EQ(kinds_in(with(window + R"("model_type": "new")")),
            fmt::format("6 layers: {}", sliding));
  EXPECT_EQ(kinds_in(with(window + R"("model_type": "qwen2", "num_key_value_heads": 8)")),
            fmt::format("6 layers: {}", full));
  EXPECT_EQ(kinds_in(with(window + R"("use_sliding_window": true, "max_window_layers": 2)")),
            fmt::format("2 layers: {}4 layers: {}", full, sliding));
  EXPECT_EQ(kinds_in(with(window + R"("sliding_window_pattern": 3)")),
            fmt::format("4 layers: {}2 layers: {}", sliding, full));
}

TEST(LayerKinds, IgnoreWhatLeavesTheCacheAlone) {
  EXPECT_EQ(kinds_in(with(R"("n_layer": 2, "use_kv_cache": true, "medusa_num_heads": 4,
      "compression_config": {"quant_method": "compressed-tensors"},
      "attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 2})")),
            "2 layers: 8 query / 2 KV heads of 64\n");
}

TEST(LayerKinds, AreNeverGuessed) {
  const std::pair<const char*, const char*> unknown[] = {
      {R"("compress_ratios": [4, 128])", "compress_ratios"},
      {R"("index_topk": 2048)", "index_topk"},
      {R"("kv_reuse_factor": 2)", "kv_reuse_factor"},
      {R"("kv_compression_scale": 2)", "kv_compression_scale"},
      {R"("n_shared_head": 8)", "n_shared_head"},
      {R"("hidden_size_per_head": 256)", "hidden_size_per_head"},
      {R"("n_layer": 4, "sliding_window": 9, "cache_implementation": "hybrid")", "cache_impl"},
      {R"("model_type": "zamba2", "num_hidden_layers": 81)", "layers_block_type"},
      {R"("layer_types": ["full_attention", "folded_attention"])", "layer_types[1]"},
      {R"("num_hidden_layers": 3, "layer_types": ["full_attention"])", "layer_types has 1 layer"},
      {R"("num_hidden_layers": 3, "mamba_d_state": 16)", "mamba_d_state"},
      {R"("layer_types": ["sliding_attention"])", "sliding_window"},
      {R"("n_layer": 2, "per_layer_config": {"2": {}})", "'2' is none of the 2 layers"},
      {R"("block_configs": [{"attention": {"num_sink_tokens": 4}}])", "num_sink_tokens"}};
  for (const auto& field : unknown) {
    EXPECT_THAT([&] { kinds_in(with(field.first)); }, refuses(field.second));
  }
}

}  // namespace
}  // namespace kvattn::bench
