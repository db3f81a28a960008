// The lines that make a whole model's ModelCache. program_test.sh compiles some.
#include "support.hpp"
#include "tune/choices.hpp"
#include "tune/job.hpp"
#include "tune/search.hpp"
#include "tune/smaller_searches.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

using ::testing::HasSubstr;

/// As if each kind's first format and layout had won.
std::string code_of(const Job& job) {
  std::vector<Report> reports;
  for (const Settings& settings : job.searches) {
    const Layout& layout = settings.layouts.front();
    Report paged{settings, {}, {}};
    paged.results.finalists.emplace_back().choice =
        settings.choice(settings.formats.front(), layout, layout);
    reports.emplace_back().paged = std::make_shared<Report>(paged);
  }
  return model_cache_code(job, reports);
}

/// For a config of 2 heads of 32, with more fields.
std::string code_with(const std::string& fields) {
  Job job = job_for("--heads 2 --head-dim 32");
  job.model = parse_model_config(
      R"({"num_attention_heads": 2, "num_key_value_heads": 2, "hidden_size": 64, )" + fields + "}");
  job.searches.resize(job.model.kinds.size(), job.searches.front());
  return code_of(job);
}

std::string code_of_example(const std::string& name, Flags flags = {}) {
  flags.config = KVATTN_CONFIGS "/" + name;
  return code_of(make_job(flags));
}

TEST(ModelCacheCode, HasAPatternAsALoopAndABudgetForTheJob) {
  Flags flags;
  flags.tokens = 4000;
  flags.capacity = 5000;
  flags.batch = 3;
  const std::string code = code_of_example("gemma4-26b.json", flags);
  EXPECT_THAT(code,
              HasSubstr("{.heads = 8, .key_dim = 256, .value_dim = 256}, {.window = 1024});"));
  EXPECT_THAT(code, HasSubstr("{.heads = 2, .key_dim = 512, .value_dim = 512});"));
  EXPECT_THAT(code, HasSubstr(R"(layers;
  for (int i = 0; i < 5; ++i) {
    layers.insert(layers.end(), {window_layer, window_layer, window_layer, window_layer,
        window_layer, full_layer});
  }
  // Room)"));
  EXPECT_THAT(code, HasSubstr("= 3 * kvattn::ModelCache::bytes_for(layers, 5000);"));
}

TEST(ModelCacheCode, SharesTheValuesOfMla) {
  const std::string code = code_of_example("deepseek-v3.json");
  EXPECT_THAT(code, HasSubstr("kvattn::SharedWithKeys>("));
  EXPECT_THAT(code, HasSubstr("layers.insert(layers.end(), 61, mla_layer);"));
}

TEST(ModelCacheCode, HasIndexKeysInTheLayersThatHaveAnIndexer) {
  const std::string code = code_of_example("glm-5.2.json");
  EXPECT_THAT(code, HasSubstr("sparse_layer_with_index_keys = sparse_layer.with_index<\n"
                              "      kvattn::Store<kvattn::F16, kvattn::Tiled>>(128);"));
  EXPECT_THAT(
      code,
      HasSubstr("i < 19; ++i) {\n    layers.insert(layers.end(), {sparse_layer_with_index_keys, "
                "sparse_layer, sparse_layer,\n        sparse_layer});"));
  EXPECT_THAT(code, ::testing::Not(HasSubstr("PagedCache")));
}

TEST(ModelCacheCode, HasPagedCachesForWhatAModelCacheCannotHold) {
  const std::string compressed = code_with(R"("num_key_value_heads": 1, "model_type": "deepseek_v4",
      "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4])");
  EXPECT_THAT(compressed, HasSubstr(">(128, /*pool=*/4);"));
  EXPECT_THAT(compressed,
              HasSubstr("make_compressed_caches() {\n  // For the model's layers 1, 3."));
  EXPECT_THAT(compressed,
              HasSubstr("make_compressed_caches_2() {\n  // For the model's layers 2."));
  EXPECT_THAT(code_with(R"("model_type": "mistral_large4_text", "num_hidden_layers": 2,
                           "kv_source_layers": [0, 0])"),
              HasSubstr("make_index_caches() {\n  // For the model's layers 0, 1."));
}

TEST(ModelCacheCode, FollowsTheFlags) {
  Flags flags;
  flags.layers = 7;
  EXPECT_THAT(code_of_example("gemma4-26b.json", flags),
              HasSubstr("7, window_layer);\n  layers.insert(layers.end(), 7, full_layer);"));
  flags = {};
  flags.kv_heads = 4;
  flags.head_dim = 64;
  flags.window = 0;
  EXPECT_THAT(code_of_example("gemma4-26b.json", flags), HasSubstr("30, full_layer);"));
  EXPECT_THAT(code_of(job_for("--heads 2 --head-dim 32")), HasSubstr("--layers gives their"));
}

TEST(ModelCacheCode, HasReadersOfTheLastLayerOfTheirKindWithKeys) {
  const std::string code = code_with(R"("num_hidden_layers": 6, "num_kv_shared_layers": 2,
      "sliding_window": 16, "sliding_window_pattern": 3)");
  EXPECT_THAT(code, HasSubstr("reader_of_2 = kvattn::reader_spec(2);"));
  EXPECT_THAT(code,
              HasSubstr("{window_layer, window_layer, full_layer, window_layer, reader_of_3,\n"
                        "      reader_of_2});"));
}

TEST(ModelCacheCode, HasAStateForEachRecurrentLayerAndNoneForOthers) {
  const std::string code = code_with(R"("hybrid_override_pattern": "M-MMMMM*E*")");
  EXPECT_THAT(code, HasSubstr("state_bytes = 0;  // FILL IN"));
  EXPECT_THAT(code, HasSubstr("skips 2 layers"));
  EXPECT_THAT(code,
              HasSubstr("6, state);\n  layers.insert(layers.end(), {full_layer, full_layer});"));
  EXPECT_THAT(code_with(R"("layer_types": ["mamba", "hybrid", "full_attention"])"),
              HasSubstr("{state, full_layer, full_layer});\n"
                        "  // The states of layers that also attend follow, in order, from 3 on.\n"
                        "  layers.insert(layers.end(), {state});"));
}

TEST(ModelCacheCode, HasTheSizeOfAStateIfTheConfigTellsIt) {
  const std::pair<const char*, int> sizes[] = {
      {R"("qwen3_next", "linear_num_key_heads": 16, "linear_key_head_dim": 128,
          "linear_num_value_heads": 32, "linear_value_head_dim": 64, "linear_conv_kernel_dim": 4)",
       32 * 128 * 64 + 3 * 6144},
      {R"("kimi_linear",
          "linear_attn_config": {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4})",
       4 * 16 * 16 + 3 * 192},
      {R"("jamba", "mamba_expand": 2, "mamba_d_state": 16, "mamba_d_conv": 4)", 128 * 16 + 3 * 128},
      {R"("falcon_h1", "mamba_expand": 2, "mamba_d_ssm": 96, "mamba_d_state": 16, "mamba_d_conv": 4,
          "mamba_n_groups": 2)",
       96 * 16 + 3 * 160},
      {R"("nemotron_h", "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 16,
          "conv_kernel": 4, "n_groups": 1)",
       32 * 16 + 3 * 64},
      {R"("lfm2", "conv_L_cache": 3)", 2 * 64},
      {R"("bamba", "mamba_expand": 2, "mamba_d_state": 16, "mamba_d_conv": 4)", 0},
      {R"("jamba", "mamba_expand": 2, "mamba_d_state": "auto", "mamba_d_conv": 4)", 0}};
  for (const auto& [fields, values] : sizes) {
    EXPECT_THAT(
        code_with(std::string(R"("layer_types": ["mamba", "attention"], "model_type": )") + fields),
        HasSubstr("state_bytes = " + std::to_string(values) + (values > 0 ? " * sizeof" : ";")));
  }
}

TEST(ModelCacheCode, HasLayoutsThatWereTimedInPages) {
  const Job job = job_for(
      "--heads 2 --head-dim 32 --tokens 130 --batch 2 --hot --threads 1 --formats u8 "
      "--layouts 1203 1023");
  const Settings& dense = job.searches.front();
  const Settings settings = paged_settings(dense, dense.choice(dense.formats.front(), {}, {}));
  const Results results = search(settings, Index{1} << 32, [](const std::string&) {});
  ASSERT_EQ(results.finalists.size(), 1);
  EXPECT_EQ(results.finalists.front().choice.page_size, 64);
  EXPECT_TRUE(results.packed.empty());
  Report report;
  report.paged = std::make_shared<Report>(Report{settings, results, advise(results, 1)});
  EXPECT_THAT(
      model_cache_code(job, {&report, 1}),
      HasSubstr("kvattn::Store<kvattn::U8<kvattn::ByChannel>, kvattn::Order<0, 1, 2, 3>>,"));
}

}  // namespace
}  // namespace kvattn::bench
