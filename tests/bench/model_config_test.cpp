#include "tune/config/model_config.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>

#include "support.hpp"

namespace kvattn::bench {
namespace {

std::string shape_of(const Model& model) {
  EXPECT_EQ(model.kinds.size(), 1);
  const Attention& attention = model.kinds.front().attention;
  return fmt::format("{}/{} x {}+{} @ {}", attention.query_heads, attention.shape.heads,
                     attention.shape.key_dim, attention.shape.value_dim, model.context);
}

std::string shape_in(const std::string& text) { return shape_of(parse_model_config(text)); }

TEST(ModelConfig, ReadsLlamaQwenAndGemma) {
  EXPECT_EQ(shape_in(R"({"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
                         "max_position_embeddings": 131072})"),
            "32/8 x 128+128 @ 8192");
  EXPECT_EQ(shape_in(R"({"hidden_size": 4096, "num_attention_heads": 32,
                         "num_key_value_heads": null, "max_position_embeddings": 2048})"),
            "32/32 x 128+128 @ 2048");
  EXPECT_EQ(shape_in(R"({"model_type": "qwen3", "hidden_size": 1024, "num_attention_heads": 16,
                         "num_key_value_heads": 8, "head_dim": 128})"),
            "16/8 x 128+128 @ 8192");
  EXPECT_EQ(shape_in(R"({"model_type": "gemma", "hidden_size": 3072, "num_attention_heads": 16})"),
            "16/16 x 256+256 @ 8192");
}

TEST(ModelConfig, GivesAnOmittedFieldItsFamilysDefault) {
  const auto of = [](const char* type) {
    return fmt::format(R"({{"model_type": "{}", "hidden_size": 2048, "num_attention_heads": 32}})",
                       type);
  };
  EXPECT_EQ(shape_in(of("llama")), "32/32 x 64+64 @ 2048");
  EXPECT_EQ(shape_in(of("mixtral")), "32/8 x 64+64 @ 8192");
  EXPECT_EQ(shape_in(of("ernie4_5")), "32/2 x 128+128 @ 8192");
  EXPECT_EQ(shape_in(of("qwen2_vl")), "32/8 x 64+64 @ 8192");
  EXPECT_EQ(shape_in(R"({"model_type": "mixtral", "num_key_value_heads": null})"),
            "32/32 x 128+128 @ 8192");
  EXPECT_EQ(kinds_in(R"({"model_type": "llava", "text_config": {}})"),
            "32 layers: 32 query / 32 KV heads of 128\n");
  EXPECT_EQ(kinds_in(R"({"model_type": "bart", "num_hidden_layers": 3})"),
            "12 layers: 16 query / 16 KV heads of 64\n");
  EXPECT_THAT([&] { kinds_in(of("olmo_hybrid")); }, refuses("no layer_types"));
  EXPECT_THAT([&] { kinds_in(of("doge")); }, refuses("keep_window_size"));
  EXPECT_THAT([&] { kinds_in(of("mamba2")); }, refuses("state_size"));
  EXPECT_THAT(parse_model_config(of("new")).notes,
              ::testing::ElementsAre(::testing::HasSubstr("no known family")));
}

TEST(ModelConfig, CountsFalconsKvHeadsAsFalconDoes) {
  EXPECT_EQ(shape_in(R"({"hidden_size": 4544, "num_attention_heads": 71, "num_kv_heads": 71,
                         "multi_query": true, "new_decoder_architecture": false})"),
            "71/1 x 64+64 @ 8192");
  EXPECT_EQ(shape_in(R"({"hidden_size": 8192, "num_attention_heads": 128, "num_kv_heads": 8,
                         "multi_query": true, "new_decoder_architecture": true})"),
            "128/8 x 64+64 @ 8192");
  EXPECT_EQ(shape_in(R"({"hidden_size": 8192, "n_head": 128, "n_head_kv": 8})"),
            "128/8 x 64+64 @ 8192");
}

TEST(ModelConfig, ReadsGpt2AndWhispersDecoder) {
  EXPECT_EQ(shape_in(R"({"n_embd": 768, "n_head": 12, "n_positions": 1024})"),
            "12/12 x 64+64 @ 1024");
  EXPECT_EQ(shape_in(R"({"d_model": 384, "encoder_attention_heads": 3,
                         "decoder_attention_heads": 6, "max_target_positions": 448})"),
            "6/6 x 64+64 @ 448");
}

TEST(ModelConfig, TakesTheTextModelAndItsDefaults) {
  EXPECT_EQ(kinds_in(R"({"hidden_size": 1, "vision_config": {"num_attention_heads": 16},
                         "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}})"),
            "22 layers: 8 query / 4 KV heads of 256, window 4096\n"
            "4 layers: 8 query / 4 KV heads of 256\n");
}

TEST(ModelConfig, LooksIntoAnAttentionConfig) {
  EXPECT_EQ(shape_in(R"({"d_model": 6144, "n_heads": 48, "attn_config": {"kv_n_heads": 8}})"),
            "48/8 x 128+128 @ 8192");
}

TEST(ModelConfig, AcceptsWhatEditorsAndPythonWrite) {
  const std::string text = "{\r\n\t\"n_embd\": 768.0,\r\n\"n_head\": 12, \"x\": -Infinity\r\n}\r\n";
  EXPECT_EQ(shape_in(text), "12/12 x 64+64 @ 8192");
  EXPECT_EQ(shape_in("\xef\xbb\xbf" + text), "12/12 x 64+64 @ 8192");
  std::string utf16 = "\xff\xfe";
  for (const char letter : text) utf16 += {letter, '\0'};
  EXPECT_EQ(shape_in(utf16), "12/12 x 64+64 @ 8192");
  EXPECT_EQ(shape_in(R"({"n_embd": 8, /* it's "NaN" */ "n_head": 1, "n_head": 2, // twice
                         "n_positions": Infinity, "limit": [0.0, Infinity, NaN,],})"),
            "2/2 x 4+4 @ 8192");
  EXPECT_THAT(
      [] {
        parse_model_config("{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}");
      },
      refuses("nested too deeply"));
}

TEST(ModelConfig, NamesTheCauseOfEachMistake) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"", "not JSON"},
      {R"({"n_head": 12)", "line 1"},
      {"[1]", "a JSON object"},
      {"{\n\n'n_head': 12}", "line 3"},
      {R"({"n_head": NaN, "n_embd": 768})", "n_head is nan"},
      {R"({"n_embd": 768})", "num_attention_heads"},
      {R"({"n_head": 12})", "hidden_size"},
      {R"({"n_head": "12", "n_embd": 768})", R"(n_head is "12")"},
      {R"({"n_head": 0, "n_embd": 768})", "n_head is 0"},
      {R"({"n_head": 7, "n_embd": 768})", "no multiple of its 7 heads"},
      {R"({"n_head": 1, "n_embd": 8, "multi_query": 1})", "true or false"},
      {R"({"n_head": 1, "n_embd": 8, "kv_lora_rank": 512})", "no qk_rope_head_dim"},
      {R"({"peft_type": "LORA"})", "the config of an adapter"},
      {R"({"model_type": "mamba"})", "no KV cache"},
      {R"({"model_type": "minimax"})", "the layers of minimax differ"},
      {R"({"n_head": 1, "n_embd": 8, "layer_types": ["local"]})", "its sliding layers need"},
      {R"({"n_head": 1, "n_embd": 8, "index_n_heads": 4})", "without index_topk"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { parse_model_config(mistake.first); }, refuses(mistake.second));
  }
}

TEST(ModelConfig, ReadsAFileOrItsFolderAndNamesIt) {
  const std::string folder = ::testing::TempDir() + "kvattn model " + std::to_string(getpid());
  std::filesystem::create_directory(folder);
  EXPECT_THAT([&] { read_model_config(folder); }, refuses("config.json: No such file"));
  std::ofstream(folder + "/config.json") << "{}";
  EXPECT_THAT([&] { read_model_config(folder); },
              refuses("config.json: it has no num_attention_heads"));
  std::ofstream(folder + "/config.json") << R"({"n_embd": 8, "n_head": 2})";
  EXPECT_EQ(shape_of(read_model_config(folder)), "2/2 x 4+4 @ 8192");
  EXPECT_EQ(shape_of(read_model_config(folder + "/config.json")), "2/2 x 4+4 @ 8192");
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace kvattn::bench
