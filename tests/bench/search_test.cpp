#include "tune/search.hpp"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "support.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

using ::testing::HasSubstr;

constexpr Index plenty = Index{1} << 32;

Settings small_run(Index batch) {
  Settings settings;
  settings.workload = {"a<b", batch, 4, {2, 32, 32}, 70, 0, /*cold=*/false};
  settings.formats = {{U8<32>::format, F16::format}};
  settings.layouts = all_layouts();
  return settings;
}

Results quiet_search(const Settings& settings, Index memory = plenty) {
  return search(settings, memory, [](const std::string&) {});
}

TEST(Search, CoversEveryLayoutOfEachSideWithoutEveryPair) {
  for (const Index batch : {1, 2}) {
    const Results results = quiet_search(small_run(batch));
    std::set<std::pair<detail::Side, std::string>> covered;
    for (const Screened& one : results.screened) {
      covered.emplace(one.side, detail::to_text(one.measurement.choice.of(one.side).layout));
      for (const Layout& same : one.same_memory) covered.emplace(one.side, detail::to_text(same));
      EXPECT_TRUE(one.measurement.errors.acceptable());
    }
    EXPECT_EQ(covered.size(), 50);
    EXPECT_EQ(results.screened.size(), batch == 1 ? 14 : 50);
    EXPECT_LE(results.finalists.size(), 5);
    EXPECT_FALSE(results.packed.empty());
    EXPECT_TRUE(std::ranges::is_sorted(results.finalists, {},
                                       [](const Measurement& one) { return one.step.median(); }));
  }
}

TEST(Search, KeepsACompactSideTiledAndSearchesTheOther) {
  Settings settings = small_run(1);
  settings.workload.tokens = 200;
  settings.formats = {{Compact4::format, U8<32>::format}};
  const Results results = quiet_search(settings);
  EXPECT_EQ(results.screened.size(), 7);
  for (const Measurement& one : results.finalists) EXPECT_TRUE(one.choice.keys.layout.tiled);
  EXPECT_TRUE(results.packed.empty());
  const Report report{settings, results, advise(results, settings.max_error)};
  const std::string text = to_table(report, {4, {2, 32, 32}}, "");
  EXPECT_THAT(text, HasSubstr("using Keys = kvattn::Store<kvattn::Compact4, kvattn::Tiled>;"));
  EXPECT_THAT(text, HasSubstr("docs/formats.md"));
}

TEST(Search, AdvisesKeysThatHoldUnderABiasEvenForOwnArrays) {
  const Job job =
      job_for("--heads 2 --head-dim 32 --tokens 128 --hot --threads 1 --formats u8 --layouts 0213");
  const Settings& settings = job.searches.front();
  const Results results = quiet_search(settings);
  const std::string text =
      kind_text(job, 0, {settings, results, advise(results, settings.max_error)});
  EXPECT_THAT(text, HasSubstr("using Keys = kvattn::Store<kvattn::U8<kvattn::ByChannel>, "));
  EXPECT_THAT(text, HasSubstr("key_cache_group_size=channel"));
  EXPECT_THAT(text, HasSubstr("these are f16.\nusing Keys = kvattn::Store<kvattn::F16, "));
  EXPECT_THAT(text, ::testing::Not(HasSubstr("Keys = kvattn::Store<kvattn::U8<32>")));
}

TEST(Search, RefusesAShapeTooBigForMemoryBeforeAllocating) {
  Settings settings = small_run(1000);
  settings.workload.tokens = Index{1} << 30;
  EXPECT_THAT([&] { quiet_search(settings); }, refuses<CapacityError>("4.0 GiB are available"));
}

TEST(Search, RunsInHeatsWhenMemoryIsShort) {
  Settings settings = small_run(1);
  settings.layouts.resize(3);
  const Results results = quiet_search(settings, Inputs::memory_for(settings.workload) + (1 << 20));
  EXPECT_FALSE(results.interleaved);
  EXPECT_GE(results.finalists.size(), 3);
}

TEST(Search, ChecksCandidatesAgainstTheReference) {
  const Workload workload = small_run(1).workload;
  Inputs inputs(workload);
  const Tensor zeros(1, workload.query_heads, workload.shape.value_dim, 0);
  EXPECT_FALSE(inputs.check({zeros}, U4<32>::format, U4<32>::format).acceptable());
}

TEST(Report, SaysTheSameInTextJsonAndChart) {
  Settings settings = small_run(1);
  settings.layouts = {Order<0, 2, 3, 1>::layout};
  const Results results = quiet_search(settings);
  const Report report{settings, results, advise(results, settings.max_error)};
  const std::string code =
      "using Keys = kvattn::Store<kvattn::U8<32>, kvattn::Order<0, 2, 3, 1>>;\n"
      "using Values = kvattn::Store<kvattn::F16, kvattn::Order<0, 2, 3, 1>>;\n";
  const Job job{{"a<b", 70, {{{4, {2, 32, 32}}}}}, {settings}, false, "", ""};
  const std::string text = kind_text(job, 0, report);
  EXPECT_THAT(text, HasSubstr(code));

  const nlohmann::json best =
      nlohmann::json::parse(to_json(job, {&report, 1})).at("kinds").at(0).at("recommended");
  EXPECT_EQ(best.at("code"), code);
  const std::string config = best.at("config");
  EXPECT_THAT(text, HasSubstr(config));
  EXPECT_EQ(CacheConfig::parse(config),
            CacheConfig::parse("key_cache_precision=u8, kv_cache_layout=0231").resolve({1, 32}));
  EXPECT_EQ(best.at("bytes_per_token"), 2 * (32 + 4 + 64));
  EXPECT_EQ(best.at("keys").at("kernels"), "token-innermost/i16");

  EXPECT_THAT(to_svg(job, {&report, 1}), HasSubstr(">K 0,2,3,1<"));
  EXPECT_THAT(to_svg(job, {&report, 1}), HasSubstr(">a&#60;b: "));
}

}  // namespace
}  // namespace kvattn::bench
