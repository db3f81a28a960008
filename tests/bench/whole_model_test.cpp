// What the tuner makes of a model with several kinds of layer.
#include <nlohmann/json.hpp>

#include "support.hpp"
#include "tune/job.hpp"
#include "tune/search.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

Job gemma_job(Flags flags) {
  flags.config = KVATTN_CONFIGS "/gemma4-26b.json";
  return make_job(flags);
}

TEST(WholeModel, TunesEachKindAtTheLengthThatItHolds) {
  Flags flags;
  flags.tokens = 32768;
  const Job job = gemma_job(flags);
  ASSERT_EQ(job.searches.size(), 2);
  EXPECT_EQ(job.searches[0].workload.tokens, 1024);
  EXPECT_EQ(job.searches[1].workload.tokens, 32768);
  const double f16_bytes = 25 * 1024 * 8 * 256 * 4 + 5 * 32768 * 2 * 512 * 4;
  EXPECT_NEAR(static_cast<double>(totals(job, {}).front().bytes()), f16_bytes, f16_bytes / 1000);
}

TEST(WholeModel, StoresTheValuesOfMlaOnce) {
  const Job job = job_for("--mla --heads 128 --head-dim 576 --value-dim 512 --layers 61");
  const double f16_bytes = 61 * 8192 * 576 * 2;
  EXPECT_NEAR(static_cast<double>(totals(job, {}).front().bytes()), f16_bytes, f16_bytes / 1000);
}

TEST(WholeModel, CountsEachSequencesTail) {
  const Job job = job_for("--heads 2 --head-dim 64 --layers 3 --batch 5 --tokens 100 --formats u8");
  using Cache = DenseCache<Store<U8<ByChannel>>, Store<U8<32>>>;
  EXPECT_EQ(totals(job, {}).front().bytes(), 3 * Cache::bytes_for({2, 64}, {5, 100}));
}

TEST(WholeModel, AShapeFlagOverridesEveryKind) {
  Flags flags;
  flags.kv_heads = 4;
  EXPECT_EQ(kinds_of(gemma_job(flags).model),
            "25 layers: 16 query / 4 KV heads of 256, window 1024\n"
            "5 layers: 16 query / 4 KV heads of 512\n");
  flags.head_dim = 64;
  flags.window = 0;
  EXPECT_EQ(kinds_of(gemma_job(flags).model), "30 layers: 16 query / 4 KV heads of 64\n");
}

TEST(WholeModel, AddsUpItsKinds) {
  Job job = job_for("--heads 2 --head-dim 32 --tokens 40 --hot --formats f16 --layouts tiled");
  job.model.kinds.push_back({{.query_heads = 2, .shape = {2, 32, 32}, .window = 40}, 9000, 1000});
  job.searches.push_back(job.searches.front());
  job.searches.back().workload.window = 40;
  std::vector<Report> reports;
  for (const Settings& settings : job.searches) {
    const Results results = search(settings, Index{1} << 32, [](const std::string&) {});
    reports.push_back({settings, results, advise(results, settings.max_error)});
  }
  const nlohmann::json all = nlohmann::json::parse(to_json(job, reports));
  const nlohmann::json& kinds = all.at("kinds");
  ASSERT_EQ(kinds.size(), 2);
  EXPECT_EQ(all.size(), 2);
  EXPECT_EQ(kinds[1].at("workload").at("window"), 40);
  EXPECT_EQ(kinds[1].at("prefetch").at("attention_us").size(), 3);
  const auto layer_time = [&](std::size_t kind) {
    return kinds[kind].at("recommended").at("attention_us").get<double>();
  };
  const nlohmann::json& f16 = all.at("model").at("formats").at(0);
  EXPECT_NEAR(f16.at("attention_us").get<double>(), layer_time(0) + 10000 * layer_time(1), 1e-3);
  EXPECT_EQ(f16.at("bytes"), 9001 * f16.at("kind_bytes").at(0).get<Index>());
}

}  // namespace
}  // namespace kvattn::bench
