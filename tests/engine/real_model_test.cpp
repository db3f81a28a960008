// The engine on SmolLM2-135M-Instruct, against what compare.py recorded of transformers.
#include <gtest/gtest.h>

#include <cstdlib>

#include "engine/files.hpp"
#include "engine/generate.hpp"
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

}  // namespace
}  // namespace engine
