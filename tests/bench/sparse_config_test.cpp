// What the tuner reads from the configs of models that choose or compress their keys.
#include "support.hpp"

namespace kvattn::bench {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Model family(const std::string& type, const std::string& fields = "") {
  return parse_model_config(R"({"model_type": ")" + type + (fields.empty() ? "\"" : "\", ") +
                            fields + "}");
}

/// The layers that store the keys of a model's first indexer.
std::vector<Index> indexed_layers(const Model& model) {
  return std::ranges::find_if(model.kinds, &Attention::is_indexer, &LayerKind::attention)->numbers;
}

TEST(SparseConfig, HasAnIndexerInEachLayerOfDeepSeekV32) {
  EXPECT_EQ(kinds_of(family("deepseek_v32", R"("num_nextn_predict_layers": 1)")),
            "61 layers: 128 query / 1 KV heads of 576 (values 512), MLA, top 2048\n"
            "61 indexers: 64 index heads of 128, top 2048\n");
}

TEST(SparseConfig, LeavesOutTheIndexersOfLayersThatShareASelection) {
  const Model glm = read_model_config(KVATTN_CONFIGS "/glm-5.2.json");
  EXPECT_EQ(kinds_of(glm),
            "78 layers: 64 query / 1 KV heads of 576 (values 512), MLA, top 2048\n"
            "21 indexers: 32 index heads of 128, top 2048\n");
  EXPECT_THAT(glm.notes, ElementsAre(HasSubstr("No indexer in 57 of the 78 layers")));
  const auto of_six = [](const char* type, const std::string& more) {
    return indexed_layers(family(type, R"("num_hidden_layers": 6)" + more));
  };
  EXPECT_THAT(of_six("glm_moe_dsa", R"(, "index_topk_freq": 2)"), ElementsAre(0, 1, 3, 5));
  EXPECT_THAT(of_six("glm_moe_dsa", R"(, "index_topk_freq": 2, "index_topk_pattern": "FSSFFS")"),
              ElementsAre(0, 3, 4));
  EXPECT_THAT(of_six("glm_moe_dsa", R"(, "index_topk_pattern": "FFFFFF", "indexer_types":
                                       ["full", "shared", "full", "shared", "shared", "shared"])"),
              ElementsAre(0, 2));
  EXPECT_THAT(of_six("hy_v4", ""), ElementsAre(0, 1, 5));
}

TEST(SparseConfig, OfDeepSeekV4HasAWindowInEveryLayer) {
  const std::string kinds =
      "4 layers: 8 query / 1 KV heads of 64, keys as values, window 32\n"
      "2 layers also: 8 query / 1 KV heads of 64, keys as values, compressed 4 to 1, top 16\n"
      "2 indexers: 4 index heads of 32, a key for each 4 tokens, top 16\n"
      "1 layer also: 8 query / 1 KV heads of 64, keys as values, compressed 128 to 1\n";
  const std::string fields = R"("num_hidden_layers": 4, "num_attention_heads": 8, "head_dim": 64,
      "qk_rope_head_dim": 16, "sliding_window": 32, "index_n_heads": 4, "index_head_dim": 32,
      "index_topk": 16, )";
  for (const char* type : {"deepseek_v4", "new"}) {
    EXPECT_EQ(kinds_of(family(type, fields + R"("compress_ratios": [0, 4, 128, 4, 128])")), kinds);
  }
  EXPECT_THAT(kinds_of(family("deepseek_v4", R"("compress_rate_csa": 2, "compress_rates":
                  {"compressed_sparse_attention": 8, "heavily_compressed_attention": 64})")),
              ::testing::AllOf(HasSubstr("23 layers also"), HasSubstr("compressed 64 to 1\n"),
                               HasSubstr("20 indexers: 64 index heads of 128, a key for each 2")));
}

TEST(SparseConfig, OfMiniMaxM3HasBlocksForEachKvHead) {
  const std::string kinds =
      "1 layer: 8 query / 2 KV heads of 128\n"
      "2 layers: 8 query / 2 KV heads of 128, top 5 blocks of 32 for each KV head, with the last "
      "2\n"
      "2 indexers: 2 index heads of 64, top 5 blocks of 32 for each head, with the last 2\n";
  const std::string fields = R"("num_hidden_layers": 3, "num_attention_heads": 8, "head_dim": 128,
                                "num_key_value_heads": 2, )";
  EXPECT_EQ(kinds_of(family("minimax_m3", fields + R"("sparse_attention_config": {
      "sparse_attention_freq": [0, 1, 1], "sparse_disable_index_value": [0, 1, 1],
      "sparse_num_index_heads": 2, "sparse_index_dim": 64, "sparse_block_size": 32,
      "sparse_topk_blocks": 5, "sparse_local_block": 2, "sparse_score_type": "max"})")),
            kinds);
  EXPECT_EQ(kinds_of(family("minimax_m3_vl", R"("text_config": {)" + fields + R"(
      "layer_types": ["full_attention", "indexed_attention", "minimax_m3_sparse"],
      "index_n_heads": 2, "index_head_dim": 64, "index_block_size": 32, "index_topk_blocks": 5,
      "index_local_blocks": 2})")),
            kinds);
}

TEST(SparseConfig, CountsPoolsWhereTheBudgetIsInTokens) {
  EXPECT_EQ(kinds_of(family("qwen4_text", R"("layer_types": ["mamba", "full_attention"])")),
            "1 layer: 16 query / 2 KV heads of 256, top 512 blocks of 4 and the unfinished one\n"
            "1 indexer: 16 index heads of 256, a key for each 4 tokens, top 512 and the unfinished "
            "one\n");
  EXPECT_EQ(kinds_of(family("glm5_next_text", R"("index_kpool_always_select_tail": false)")),
            "11 layers: 64 query / 1 KV heads of 512, MLA, top 128 blocks of 16\n"
            "11 indexers: 32 index heads of 128, a key for each 16 tokens, top 128\n");
}

TEST(SparseConfig, HasOtherKeysInSomeLayersOfDots3AndMistral) {
  EXPECT_EQ(kinds_of(family("dots3_note_text", R"("swa_kv_lora_rank": 256, "use_dsa": false)")),
            "13 layers: 128 query / 1 KV heads of 576 (values 512), MLA\n"
            "33 layers: 64 query / 1 KV heads of 320 (values 256), MLA, window 512\n");
  EXPECT_EQ(
      kinds_of(family("mistral_large4_text",
                      R"("num_hidden_layers": 4, "kv_source_layers": [0, 0, 2, 3])")),
      "2 layers: 64 query / 1 KV heads of 576 (values 512), MLA, top 2048, shared with 1 more\n"
      "4 indexers: 32 index heads of 128, top 2048\n"
      "1 layer: 64 query / 1 KV heads of 512, MLA, top 2048\n");
}

TEST(SparseConfig, OfKolibriHasTwoStages) {
  EXPECT_EQ(kinds_of(family("kolibri1_1")),
            "40 layers: 48 query / 4 KV heads of 128, window 513\n"
            "4 layers: 48 query / 4 KV heads of 128, top 2184, with the first 8 and the last 128, "
            "shared with 6 more\n"
            "3 indexers: 12 index heads of 128, a key for each 16 tokens, top 1024, shared with 1 "
            "more\n"
            "4 indexers: 12 index heads of 128, top 2184, with the first 8 and the last 128, among "
            "1024 blocks of 16, shared with 6 more\n");
}

TEST(SparseConfig, MayBeSwitchedOffInADenseModel) {
  EXPECT_EQ(kinds_of(family("deepseek_v3", R"("use_dsa": false)")),
            kinds_of(family("deepseek_v3")));
}

TEST(SparseConfig, IsNeverGuessed) {
  struct Case {
    const char* type;
    const char* fields;
    const char* cause;
  };
  const Case cases[] = {
      {"deepseek_v32", R"("index_topk_freq": 4)", "index_topk_freq"},
      {"deepseek_v32", R"("index_sample_rate": 4)", "index_sample_rate"},
      {"deepseek_v32", R"("sliding_window": 64)", "which layers are sparse"},
      {"deepseek_v32", R"("num_kv_shared_layers": 4)", "num_kv_shared_layers"},
      {"deepseek_v32", R"("index_topk": null)", "index_head_dim"},
      {"glm_moe_dsa", R"("use_dsa": false)", "use_dsa"},
      {"deepseek_v4", R"("use_sparse_attention": false)", "use_sparse_attention"},
      {"deepseek_v3", R"("index_topk": 64)", "needs index_n_heads"},
      {"llama", R"("layer_types": ["indexed_attention"])", "no index_topk"},
      {"llama", R"("sparse_topk": 64)", "sparse_topk"},
      {"llama", R"("topk_blocks": 16)", "topk_blocks does to the cache of llama"},
      {"llama", R"("block_top_k": 16)", "block_top_k"},
      {"llama", R"("num_selected_blocks": 16)", "num_selected_blocks"},
      {"llama", R"("n_layer": 2, "hybrid_layer_pattern": [0, 1])", "hybrid_layer_pattern"},
      {"glm_moe_dsa", R"("num_hidden_layers": 2, "index_topk_pattern": "SF")", "layer 0 has no"},
      {"glm_moe_dsa", R"("num_hidden_layers": 2, "index_topk_pattern": "F")", "each layer"},
      {"glm_moe_dsa", R"("indexer_types": ["full", "half"])", "indexer_types[1]"},
      {"glm5_next_text", R"("index_kpool": 3)", "multiple of the 3"},
      {"glm5_next_text", R"("index_kpool_compress": false)", "index_kpool_compress"},
      {"deepseek_v4", R"("compress_ratios": [0, 2])", "compress_ratios[1]"},
      {"deepseek_v4", R"("compress_ratios": [0, 4])", "each layer"},
      {"deepseek_v4", R"("num_key_value_heads": 2)", "one KV head"},
      {"deepseek_v4", R"("kv_source_layers": [0])", "kv_source_layers"},
      {"qwen4_exp_text", "", "no indexer_budget"},
      {"qwen4_text", R"("indexer_kv_heads": 2)", "indexer_kv_heads"},
      {"minimax_m3_vl_text", R"("sparse_attention_config": {"sparse_topk_blocks": 4})", "which"},
      {"minimax_m3_vl_text", R"("layer_types": ["indexed_attention"], "index_n_heads": 2)", "4 KV"},
      {"minimax_m3_vl_text", R"("layer_types": ["indexed_attention"],
           "sparse_attention_config": {"sparse_score_type": "mean"})",
       "sparse_score_type"},
      {"mistral_large4_text", R"("num_hidden_layers": 4, "kv_source_layers": [0, 1, 2, 2])",
       "different keys"},
      {"mistral_large4_text", R"("num_hidden_layers": 3, "kv_source_layers": [0, 0, 1])",
       "no keys of its own"},
      {"kolibri1_1", R"("index_layers": [4, 5])", "index_layers[1]"}};
  for (const Case& each : cases) {
    EXPECT_THAT([&] { family(each.type, each.fields); }, refuses(each.cause)) << each.fields;
  }
}

}  // namespace
}  // namespace kvattn::bench
