// The peaked inputs, and the tuner's trial of sampled values.
#include <kvattn/attention/attend.hpp>

#include <nlohmann/json.hpp>

#include "support.hpp"
#include "tune/search.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

/// Each block of values has a dim of its own, which is 0 in the outputs unless it was read.
double share_of_blocks_read(Spread scores) {
  constexpr Index blocks = 512;
  Workload workload{"", 2, 8, {2, 32, blocks}, 16 * blocks};
  workload.scores = scores;
  const Inputs inputs(workload);
  AnyDenseCache cache = make_cache({F16::format}, {F16::format}, workload.shape, {1, 16 * blocks});
  for (Index block = 0; block < blocks; ++block) {
    Tensor values(16, 2, blocks, 0);
    for (Index i = 0; i < 32; ++i) values.at(i / 2, i % 2, block) = 1;
    cache.append(0, inputs.keys(1, 16 * block, 16), values);
  }
  const Tensor queries = inputs.queries().slice(1, 1);
  Tensor outputs(1, 8, blocks);
  attend(cache, 0, queries, outputs, {.sample_below = static_cast<float>(usual_sample_below)});
  return 1 - static_cast<double>(std::ranges::count(outputs.data, 0.0F)) / (8 * blocks);
}

TEST(SampledValues, AreFewOnlyOnPeakedScores) {
  EXPECT_NEAR(share_of_blocks_read(Spread::peaked), 0.34, 0.02);
  EXPECT_GT(share_of_blocks_read(Spread::normal), 0.95);
  EXPECT_GT(share_of_blocks_read(Spread::flat), 0.95);
}

/// The text and the JSON of a short run.
std::pair<std::string, nlohmann::json> tuned_with(const std::string& flags) {
  const Job job = job_for("--hot --threads 1 --formats u8 --layouts 0213 " + flags);
  const Settings& settings = job.searches.front();
  const Results results = search(settings, Index{1} << 32, [](const std::string&) {});
  const Report report{settings, results, advise(results, settings.max_error)};
  return {kind_text(job, 0, report),
          nlohmann::json::parse(to_json(job, {&report, 1})).at("kinds").at(0)};
}

TEST(SampledValues, AreTimedBesideDenseWithACaution) {
  const auto [text, json] = tuned_with("--heads 2 --head-dim 32 --tokens 2k --batch 2");
  for (const char* part : {"Options::sample_below = 0.008,", "made up", "docs/sampling.md"}) {
    EXPECT_THAT(text, ::testing::HasSubstr(part));
  }
  EXPECT_EQ(json.at("sampling").at("sample_below"), 0.008);
  for (const char* name : {"dense_us", "sampled_us", "dense_over_sampled"}) {
    EXPECT_GT(json.at("sampling").at(name), 0);
  }
}

TEST(SampledValues, AreLeftOutWhereTheyCannotAct) {
  for (const char* flags :
       {"--heads 2 --head-dim 32 --tokens 500", "--heads 2 --head-dim 32 --tokens 2k --window 500",
        "--heads 2 --head-dim 64 --value-dim 32 --mla --tokens 2k",
        "--heads 128 --kv-heads 1 --head-dim 32 --tokens 2k"}) {
    const auto [text, json] = tuned_with(flags);
    EXPECT_THAT(text, ::testing::Not(::testing::HasSubstr("sample_below"))) << flags;
    EXPECT_FALSE(json.contains("sampling")) << flags;
  }
}

}  // namespace
}  // namespace kvattn::bench
