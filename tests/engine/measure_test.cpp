// What --quality and --speed measure, on the tiny model.
#include "engine/measure.hpp"

#include <gmock/gmock.h>

#include "expect_error.hpp"
#include "tiny_model.hpp"

namespace engine {
namespace {

TEST_F(TinyModel, QualityIsThatOfDecoding) {
  const Model model = load();
  text = random_text(257);
  const CacheConfig configs[] = {{.kv_cache_precision = kvattn::Precision::f32},
                                 CacheConfig::parse(by_channel)};
  Eigen::ArrayXXf chances[2];
  for (int i = 0; i < 2; ++i) {
    chances[i].resize(50, 256);
    ModelCache cache = model.new_cache(configs[i], 200);
    for (Index t = 0; t < 256; ++t) {
      if (t == 200) cache = model.new_cache(configs[i], 200);
      const Eigen::ArrayXf odds =
          model.logits(model.run({text.data() + t, 1}, cache)).array().exp();
      chances[i].col(t) = odds / odds.sum();
    }
  }
  double surprise = 0;
  double same = 0;
  for (Index t = 0; t < 256; ++t) {
    surprise -= std::log(chances[1](text[static_cast<std::size_t>(t + 1)], t));
    Index top[2] = {};
    for (int i = 0; i < 2; ++i) chances[i].col(t).maxCoeff(top + i);
    same += top[0] == top[1] ? 1 : 0;
  }
  const double divergence = (chances[0] * (chances[0] / chances[1]).log()).sum() / 256;

  const std::vector<Quality> results = measure_quality(model, text, 200, {configs + 1, 1});
  EXPECT_EQ(results[0].all.mean_divergence(), 0);
  EXPECT_EQ(results[0].all.agreement(), 1);
  EXPECT_GT(divergence, 1e-5);
  EXPECT_NEAR(results[1].all.mean_divergence() / divergence, 1, 0.02);
  EXPECT_NEAR(std::log(results[1].all.perplexity()), surprise / 256, 1e-3);
  EXPECT_EQ(results[1].all.agreement(), same / 256);
}

TEST_F(TinyModel, QualityInChunksShowsWhatRelaxedRounds) {
  const CacheConfig f32[] = {{.kv_cache_precision = kvattn::Precision::f32}};
  const std::vector<Quality> fast = measure_quality(load(), text, 128, f32, 100);
  EXPECT_EQ(fast[1].all.mean_divergence(), 0);
  EXPECT_NEAR(
      fast[1].all.perplexity() / measure_quality(load(), text, 128, {}, 1)[0].all.perplexity(), 1,
      1e-4);

  const Model model(folder / "", kvattn::Arithmetic::relaxed);
  const std::vector<Quality> relaxed = measure_quality(model, text, 128, f32, 100);
  EXPECT_EQ(relaxed[0].all.perplexity(), fast[0].all.perplexity());
  EXPECT_LT(relaxed[1].all.mean_divergence(), 1e-3);
  if (std::string_view(kvattn::isa()).starts_with("avx") &&
      kvattn::detail::simd::multiplies_int16_faster()) {
    EXPECT_GT(relaxed[1].all.mean_divergence(), 0);
  }
}

TEST_F(TinyModel, SpeedCoversEachCache) {
  const CacheConfig configs[] = {{}, {.kv_cache_precision = kvattn::Precision::f32}};
  const std::vector<Speed> results = measure_speed(load(), text, configs);
  ASSERT_EQ(results.size(), 2);
  // The text has three pages, each of two layers. Its ids and lists are the same in any format.
  const auto pages = [](const CacheConfig& config) {
    const kvattn::PageBytes page = page_bytes(config, {1, 16}, 64);
    return 3 * kvattn::detail::PiecePool::stride_for(2 * (page.keys + page.values));
  };
  const Index lists = results[1].cache_bytes - pages(configs[1]);
  EXPECT_EQ(results[0].cache_bytes, pages(configs[0]) + lists);
  EXPECT_GT(lists, 129 * 4);
  EXPECT_LT(lists, 4096);
  EXPECT_EQ(measure_speed(load(), std::span(text).first(timed_steps), configs).size(), 2);
  expect_error("timing needs 64", [&] { measure_speed(load(), {}, configs); });
}

TEST_F(TinyModel, LateScoresAreTheSecondHalvesOfFullWindowsButTheirLastTokens) {
  const Model model = load();
  const auto surprise = [&](std::size_t first, std::size_t count) {
    return measure_quality(model, {text.data() + first, count + 1}, 50, {})[0].all.surprise;
  };
  const Scores late = measure_quality(model, text, 50, {})[0].late;
  EXPECT_EQ(late.positions, 48);
  EXPECT_NEAR(late.surprise,
              surprise(0, 49) - surprise(0, 25) + surprise(50, 49) - surprise(50, 25), 1e-2);
  EXPECT_EQ(measure_quality(model, text, 1, {})[0].late.positions, 0);
}

TEST_F(TinyModel, AnAnswerIsRecalledOnlyIfGreedyDecodingGivesAllOfIt) {
  const Model model = load();
  const CacheConfig configs[] = {{.kv_cache_precision = kvattn::Precision::f32},
                                 CacheConfig::parse(by_channel)};
  Haystack haystack{text, {{129, 4}, {133, 4}}};
  generate(model, {text, 8, configs[0]},
           [&](Token token, const Matrix&) { haystack.tokens.push_back(token); });
  const std::vector<Recall> results = measure_recall(model, haystack, configs);
  ASSERT_EQ(results.size(), 3);
  EXPECT_EQ(results[0].recalled, 2);
  EXPECT_EQ(results[1].answers.divergence, 0);
  EXPECT_EQ(results[2].answers.positions, 8);
  EXPECT_GT(results[2].answers.divergence, 0);

  haystack.tokens.back() = (haystack.tokens.back() + 1) % 50;
  EXPECT_EQ(measure_recall(model, haystack, {})[0].recalled, 1);
}

Haystack haystack_of_bytes(Index length) {
  return plant_needles(
      std::vector<Token>(static_cast<std::size_t>(length), '-'),
      [](const std::string& line) { return std::vector<Token>(line.begin(), line.end()); });
}

TEST(Needles, StandOnceInTheFirstQuarterAndOnceInTheLast) {
  for (const Index length : {512, 2047, 8192}) {
    const Haystack haystack = haystack_of_bytes(length);
    const std::string text(haystack.tokens.begin(), haystack.tokens.end());
    ASSERT_EQ(std::ssize(text), length);
    ASSERT_GE(haystack.answers.size(), 3);
    for (const auto& [first, count] : haystack.answers) {
      const std::size_t start = text.rfind("Key ", static_cast<std::size_t>(first));
      const std::string line = text.substr(start, static_cast<std::size_t>(first + count) - start);
      EXPECT_THAT(line, ::testing::MatchesRegex("Key [a-z]+: [0-9]{5}"));
      EXPECT_EQ(count, 5);
      const std::size_t planted = text.find(line);
      EXPECT_GE(planted, 64);
      EXPECT_LT(planted + line.size(), length / 4);
      EXPECT_EQ(text.find(line, planted + 1), start);
      EXPECT_GT(start, length * 3 / 4);
    }
  }
  EXPECT_EQ(haystack_of_bytes(8192).answers.size(), 32);
  EXPECT_EQ(haystack_of_bytes(8192).tokens, haystack_of_bytes(8192).tokens);
  EXPECT_TRUE(haystack_of_bytes(shortest_haystack - 1).answers.empty());
}

}  // namespace
}  // namespace engine
