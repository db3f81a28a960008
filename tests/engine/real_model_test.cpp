// The engine on SmolLM2-135M-Instruct, against what compare.py recorded of transformers, and what
// quantized caches do to its answers.
#include <gtest/gtest.h>

#include <cstdlib>

#include "engine/files.hpp"
#include "engine/generate.hpp"
#include "engine/measure.hpp"
#include "engine/tokenizer.hpp"

namespace engine {
namespace {

class RealModel : public ::testing::Test {
 protected:
  void SetUp() override {
    const char* const named = std::getenv("KVATTN_MODEL");
    if (named == nullptr || *named == 0) {
      GTEST_SKIP() << "skipped: KVATTN_MODEL names no model; scripts/download.sh fetches it";
    }
    folder = named;
  }

  Path folder;
  Json record = Json::parse(read_file(KVATTN_RECORD));
};

TEST_F(RealModel, TokenizesAsTransformersDoes) {
  const Tokenizer tokenizer(folder / "tokenizer.json");
  for (const auto& [text, expected] : record["encodings"].items()) {
    const std::vector<Token> tokens = tokenizer.encode(text);
    EXPECT_EQ(Json(tokens), expected) << text;
    std::string decoded;
    for (const Token token : tokens) decoded += tokenizer.decode(token);
    EXPECT_EQ(decoded, text);
  }
}

TEST_F(RealModel, HasTheLogitsAndTheGreedyTextOfTransformers) {
  const Tokenizer tokenizer(folder / "tokenizer.json");
  const Generation job{.prompt = tokenizer.encode(record["prompt"]),
                       .cache = {.kv_cache_precision = kvattn::Precision::f32}};
  std::string text;
  std::size_t step = 0;
  generate(Model(folder), job, [&](Token token, const Matrix& logits) {
    text += tokenizer.decode(token);
    for (const Json& entry : record["logits"].at(step++)) {
      EXPECT_NEAR(logits(entry[0].get<Index>()), entry[1].get<float>(), 1e-3) << "step " << step;
    }
  });
  EXPECT_EQ(step, 64);
  EXPECT_EQ(text, record["text"]);
}

TEST_F(RealModel, SpeculativeDecodingGivesTheGreedyTextInFewerPasses) {
  const Tokenizer tokenizer(folder / "tokenizer.json");
  const Generation job{.prompt = tokenizer.encode(record["prompt"]),
                       .cache = {.kv_cache_precision = kvattn::Precision::f32},
                       .draft = 16};
  std::string text;
  const GenerationReport report = generate(
      Model(folder), job, [&](Token token, const Matrix&) { text += tokenizer.decode(token); });
  EXPECT_EQ(text, record["text"]);
  EXPECT_LT(report.passes, 64);
}

constexpr const char* story =
    "You answer letters for a small ferry company on a northern lake. The first boat leaves the "
    "town pier at seven, and the last one comes back from the island at half past nine. Bicycles "
    "travel free, dogs must be on a lead, and cars have to be booked a day ahead. In a strong wind "
    "the captain may cancel a crossing, and every ticket is then refunded in full. Be brief and "
    "polite, and never promise what the timetable does not allow. If you do not know an answer, "
    "say so, and give the address of the office, which is behind the fish market and opens at "
    "eight. Here is the first letter of the day.\n\n"
    "My sister and I would like to spend next Saturday on the island, where our grandmother kept "
    "bees when we were children. We shall have two bicycles, an old dog who dislikes water, and a "
    "basket that is rather too large. My sister wants to bring her car, because she fears that it "
    "will rain, but I think that the roads are too narrow for it. Could you tell us when the first "
    "boat leaves, what the bicycles will cost, and how late we may stay? Last autumn a storm kept "
    "us on the pier for a whole afternoon, and nobody could say whether we would get our money "
    "back. In the end we walked to the office, found it closed, and ate our lunch in the market. "
    "We have heard since that the old lighthouse is open to visitors again, and that the keeper's "
    "daughter serves tea in the garden. If that is true, we would gladly climb it before the "
    "evening boat, provided that somebody can look after the dog. Please also say whether there is "
    "a bench on deck, as my knee is not what it was, and whether we can pay on board or must buy "
    "our tickets in town. We thank you for your trouble, and hope for calm weather.\n";

TEST_F(RealModel, RecallsMostNeedlesAndShowsWhatACoarseCacheLoses) {
  const Tokenizer tokenizer(folder / "tokenizer.json");
  std::vector<Token> text = tokenizer.encode(std::string(story) + story);
  text.resize(640);
  const Haystack haystack =
      plant_needles(text, [&](const std::string& line) { return tokenizer.encode(line); });
  const kvattn::CacheConfig coarse[] = {
      kvattn::CacheConfig::parse("key_cache_precision=s4,value_cache_precision=s4")};
  const std::vector<Recall> results = measure_recall(Model(folder), haystack, coarse);
  ASSERT_EQ(haystack.answers.size(), 8);
  EXPECT_GE(results[0].recalled, 6);
  EXPECT_GT(results[1].answers.mean_divergence(), 0.01);
}

/// As in a server that keeps its system prompt. To save passes through the model, each request's
/// keys and values are a different part of those of one longer text.
TEST_F(RealModel, AHundredCutsToOnePrefixCostNoMoreThanOne) {
  constexpr Index prefix = 123;
  constexpr Index request = 140;
  constexpr Index requests = 100;
  constexpr Index length = prefix + request + requests;
  const Model model(folder);
  const std::vector<Token> tokens = Tokenizer(folder / "tokenizer.json").encode(story);
  ASSERT_GE(std::ssize(tokens), length);
  const std::span<const Token> text(tokens.data(), length);
  ModelCache exact = model.new_cache({.kv_cache_precision = kvattn::Precision::f32}, length);
  const Matrix reference = model.logits(model.run(text, exact).middleCols(prefix, request));

  // Sequence 1 is the one that is cut, and the model runs on forks of it.
  ModelCache cache =
      model.new_cache(kvattn::CacheConfig::parse("kv_cache_precision=compact4"), 4 * length);
  model.prefill(text.first(prefix), cache);
  cache.fork(0, 1);
  cache.release(0);
  const Index heads = model.config().kv_heads;
  const Index dim = model.config().head_dim;
  Matrix keys(heads * dim, request);
  Matrix values(heads * dim, request);
  const auto serve = [&](Index number) {
    const auto key_rows = kvattn::rows(keys.data(), request, heads, dim);
    const auto value_rows = kvattn::rows(values.data(), request, heads, dim);
    kvattn::Step step =
        cache.begin(1, text.subspan(static_cast<std::size_t>(prefix + number), request));
    for (Index layer = 0; layer < cache.layers(); ++layer) {
      exact.read(layer, 0, prefix + number, key_rows, value_rows);
      step.append(layer, key_rows, value_rows);
    }
    step.commit();
    cache.drop_prefixes();  // or a checkpoint would stand in for the cut
    cache.truncate(1, prefix);
  };
  const auto divergence = [&] {
    cache.fork(1, 0);
    const Matrix logits = model.logits(model.run(text.subspan(prefix, request), cache));
    cache.release(0);
    return sum(score(logits, reference, text.subspan(prefix + 1))).mean_divergence();
  };

  serve(1);
  const double first = divergence();
  for (Index number = 2; number <= requests; ++number) serve(number);
  const double last = divergence();
  fmt::print("KL after the first request: {:.6f}; after the last: {:.6f}\n", first, last);
  EXPECT_LE(last, 1.5 * first);
}

}  // namespace
}  // namespace engine
