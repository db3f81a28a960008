// --sample-below, and what --sampling measures, on the tiny model.
#include "engine/sampling.hpp"

#include <utility>

#include "engine/census.hpp"
#include "expect_error.hpp"
#include "tiny_model.hpp"

namespace engine {
namespace {

const CacheConfig floats{.kv_cache_precision = kvattn::Precision::f32};
constexpr float shares[] = {0.05F};

class LongText : public TinyModel {
 protected:
  /// Its last chunk of prefill is one token, which sees enough keys to be sampled.
  LongText() { text = random_text(1026); }

  /// The text with so many tokens more, and the logits that chose them.
  std::pair<std::vector<Token>, Matrix> continued(Index steps, float share) const {
    std::vector<Token> tokens = text;
    Matrix logits(50, steps);
    generate(model, {.prompt = text, .most_tokens = steps, .cache = floats, .sample_below = share},
             [&](Token token, const Matrix& x) {
               logits.col(std::ssize(tokens) - std::ssize(text)) = x;
               tokens.push_back(token);
             });
    return {tokens, logits};
  }

  const Model model = load({{"max_position_embeddings", 2000}});
};

TEST_F(LongText, SamplingChangesDecodingAndNoPromptFile) {
  Generation dense{text, 1, floats, folder / "dense.kv"};
  Generation sampled{text, 1, floats, folder / "sampled.kv"};
  sampled.sample_below = shares[0];
  const Matrix dense_logits = run(model, dense).second;
  const Matrix sampled_logits = run(model, sampled).second;
  EXPECT_NE(sampled_logits, dense_logits);
  EXPECT_LT((sampled_logits - dense_logits).norm(), 0.2 * dense_logits.norm());
  EXPECT_TRUE(read_file(sampled.prompt_file) == read_file(dense.prompt_file));

  std::swap(dense.prompt_file, sampled.prompt_file);
  EXPECT_EQ(run(model, dense).second, dense_logits);
  EXPECT_EQ(run(model, sampled).second, sampled_logits);
}

TEST_F(LongText, ATrialScoresWhatDecodingGives) {
  const auto [tokens, logits] = continued(20, shares[0]);
  ModelCache cache = model.new_cache(floats, 1046);
  const Matrix dense = model.logits(model.run(std::span(tokens).first(1045), cache).rightCols(20));
  const std::vector<Scores> expected = score(logits, dense, std::span(tokens).last(20));
  ASSERT_GT(sum(expected).mean_divergence(), 1e-6);

  // A trial that generates must come to those tokens, whichever it is given.
  for (const bool generates : {false, true}) {
    const SamplingTrial trial(model, {{generates ? random_text(1046) : tokens, {}}, 20, generates});
    const std::vector<Sampled> results = trial.measure(floats, shares);
    ASSERT_EQ(results.size(), 2);
    EXPECT_EQ(results[0].all.divergence, 0);
    EXPECT_EQ(results[1].all.right, 20);
    EXPECT_NEAR(results[1].all.divergence / sum(expected).divergence, 1, 0.02);
    EXPECT_NEAR(results[1].fifths.at(4).divergence / sum(std::span(expected).last(4)).divergence, 1,
                0.02);
    EXPECT_GT(results[1].seconds, 0);
  }
  expect_error("1025 steps need 1027", [&] {
    return SamplingTrial(model, {{text, {}}, 1025}).steps();
  });
}

TEST_F(LongText, ATrialCountsTheAnswersThatSamplingLoses) {
  Haystack haystack{continued(100, 0).first, {}};
  for (Index first = 1026; first < 1126; first += 5) haystack.answers.push_back({first, 2});
  haystack.answers.push_back({1124, 2});
  haystack.tokens.back() = (haystack.tokens.back() + 1) % 50;
  const SamplingTrial trial(model, {haystack, 1});
  EXPECT_EQ(trial.steps(), 100);
  const float all[] = {1};
  const std::vector<Sampled> results = trial.measure(floats, all);
  EXPECT_EQ(results[0].all.positions, 42);
  EXPECT_EQ(results[0].right, 20);
  EXPECT_EQ(results[0].lost, 0);
  EXPECT_GT(results[1].lost, 0);
  EXPECT_EQ(results[1].right + results[1].lost, 20);
}

TEST(Census, EachAnswerIsCommonerThanAnyOtherWord) {
  std::vector<std::string> words;
  const Encode encode = [&](const std::string& line) {
    if (std::ranges::count(words, line) == 0) words.push_back(line);
    return std::vector{static_cast<Token>(std::ranges::find(words, line) - words.begin())};
  };
  EXPECT_EQ(std::ssize(list_words(shortest_haystack, encode).tokens), shortest_haystack);
  const Haystack list = list_words(8192, encode);
  ASSERT_EQ(list.tokens.size(), 8192);
  ASSERT_EQ(list.answers.size(), 8);
  std::vector<int> counts(words.size());
  for (const Token token : list.tokens) ++counts[static_cast<std::size_t>(token)];
  std::vector<int> asked;
  for (const Haystack::Answer& answer : list.answers) {
    const Token word = list.tokens[static_cast<std::size_t>(answer.first)];
    asked.push_back(std::exchange(counts[static_cast<std::size_t>(word)], 0));
  }
  EXPECT_GT(std::ranges::min(asked), 3 * std::ranges::max(counts));
}

}  // namespace
}  // namespace engine
