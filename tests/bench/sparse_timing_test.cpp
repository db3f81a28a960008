// What the tuner counts and times for a model that chooses or compresses its keys.
#include <nlohmann/json.hpp>

#include <filesystem>
#include <fstream>
#include <random>

#include "common/indexer_check.hpp"
#include "support.hpp"
#include "tune/choices.hpp"
#include "tune/job.hpp"
#include "tune/search.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

using ::testing::HasSubstr;

Job job_of(const std::string& config, Flags flags) {
  const auto* const test = ::testing::UnitTest::GetInstance()->current_test_info();
  flags.config = ::testing::TempDir() + test->name() + std::to_string(std::random_device()());
  std::ofstream(*flags.config) << config;
  Job job = make_job(flags);
  std::filesystem::remove(*flags.config);
  return job;
}

Flags at_tokens(Index tokens) {
  Flags flags;
  flags.tokens = tokens;
  flags.threads = 1;
  flags.hot = true;
  return flags;
}

TEST(SparseModel, CountsWindowsCompressedKeysAndIndexKeys) {
  const Job job = job_of(R"({"model_type": "deepseek_v4"})", at_tokens(1 << 20));
  const std::vector<Index> bytes = totals(job, {}).front().kind_bytes;
  const double expected[] = {43 * 128 * 1024.0, 23 * 8192 * 1024.0, 20 * 262144 * 1024.0,
                             20 * 262144 * 256.0};
  ASSERT_EQ(bytes.size(), 4);
  for (std::size_t i = 0; i < 4; ++i) {
    EXPECT_NEAR(static_cast<double>(bytes[i]), expected[i], expected[i] / 50);
  }
  EXPECT_EQ(job.searches[2].workload.visible(), 512);
  EXPECT_EQ(job.searches[3].workload.visible(), 262144);
}

TEST(SparseModel, HasRoomForAnUnfinishedPool) {
  Flags flags = at_tokens(300);
  EXPECT_EQ(job_of(R"({"model_type": "deepseek_v4"})", flags).room(), 300);
  flags.capacity = 1027;
  EXPECT_EQ(job_of(R"({"model_type": "deepseek_v4"})", flags).room(), 1027);
}

TEST(SparseModel, GivesIndexKeysAFormatThatTheyCanHave) {
  Flags flags;
  flags.formats = {"u8", "u4:channel", "compact4", "bf16/u8"};
  const Job job = job_of(R"({"model_type": "qwen4_text"})", flags);
  std::vector<std::string> names;
  for (const FormatPair& pair : job.searches[1].formats) names.push_back(format_name(pair));
  EXPECT_THAT(names, ::testing::ElementsAre("u8:32", "f16", "f16", "bf16"));
  EXPECT_EQ(detail::to_text(job.searches[0].layouts.front()), "0,2,1,3");
}

TEST(SparseModel, TakesShapeFlagsForAttentionAlone) {
  Flags flags;
  flags.kv_heads = 2;
  flags.head_dim = 64;
  const std::string config =
      R"({"model_type": "minimax_m3_vl_text", "layer_types": ["indexed_attention"]})";
  EXPECT_THAT(kinds_of(job_of(config, flags).model),
              ::testing::AllOf(HasSubstr("2 KV heads of 64"), HasSubstr("2 index heads of 128")));
  flags.window = 100;
  flags.config = KVATTN_CONFIGS "/glm-5.2.json";
  EXPECT_THAT([&] { make_job(flags); }, refuses("--window"));
}

TEST(SparseModel, ScattersEachListAndKeepsItsEnds) {
  Workload workload{.name = "", .batch = 2, .query_heads = 2, .shape = {2, 8, 8}, .tokens = 4000};
  workload.sparsity = {.top = 50, .block = 4, .lists = 2, .keep_first = 1, .unfinished = true};
  const SparseInputs inputs(workload);
  const std::span<const std::int32_t> list = inputs.selection(1, 1).entries;
  ASSERT_EQ(list.size(), 51);
  EXPECT_EQ(list.front(), 0);
  EXPECT_EQ(list.back(), 999);
  EXPECT_NEAR(list[25], 500, 250);
  EXPECT_EQ(std::ranges::adjacent_find(list, std::greater_equal()), list.end());
  EXPECT_FALSE(std::ranges::equal(list, inputs.selection(1, 0).entries));
  workload.tokens = 7;
  const SparseInputs few(workload);
  EXPECT_EQ(std::ranges::count(few.selection(0, 0).entries, -1), 49);
}

TEST(SparseModel, NoticesAnIndexerThatScoresOtherKeys) {
  Workload workload{.name = "", .query_heads = 4, .shape = {1, 32, 0}, .tokens = 300};
  workload.sparsity = {.top = 20, .is_indexer = true};
  Inputs inputs(workload);
  const StoreChoice keys{F16::format};
  EXPECT_LT(Candidate({keys, keys.absent()}, inputs, 1).measurement().errors.total, 1e-3);
  AnyDenseCache others = make_cache(keys, keys.absent(), workload.shape, {.capacity = 300});
  for (Index t = 0; t < 300; ++t) others.append(0, inputs.keys(0, t + 1, 1));
  EXPECT_FALSE(check_indexer(others.view(), F16::format, inputs, {1}).acceptable());
}

TEST(SparseModel, AddsItsIndexersToTheTimeOfAStep) {
  Flags flags = at_tokens(300);
  flags.formats = {"f16"};
  flags.layouts = {"0213"};
  const Job job = job_of(R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 3,
      "num_attention_heads": 2, "kv_lora_rank": 32, "index_n_heads": 4, "index_topk": 20,
      "index_topk_pattern": "FSF"})",
                         flags);
  std::vector<Report> reports;
  for (const Settings& settings : job.searches) {
    const Results results = search(settings, Index{1} << 32, [](const std::string&) {});
    reports.push_back({settings, results, advise(results, settings.max_error)});
  }
  const nlohmann::json all = nlohmann::json::parse(to_json(job, reports));
  const nlohmann::json& indexer = all.at("kinds").at(1);
  EXPECT_EQ(indexer.at("workload").at("sparse").at("indexer"), true);
  EXPECT_THAT(indexer.at("recommended").at("config").get<std::string>(),
              HasSubstr("no_values=true"));
  const double attend = reports[0].best().attention.median() * 1e6;
  const double select = reports[1].best().attention.median() * 1e6;
  const nlohmann::json& f16 = all.at("model").at("formats").at(0);
  EXPECT_NEAR(f16.at("attention_us").get<double>(), 3 * attend + 2 * select, 1e-3);
  EXPECT_NEAR(f16.at("indexers_us").get<double>(), 2 * select, 1e-3);
}

}  // namespace
}  // namespace kvattn::bench
