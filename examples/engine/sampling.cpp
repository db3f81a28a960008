#include "sampling.hpp"

#include <algorithm>
#include <cmath>

#include "decoder.hpp"
#include "files.hpp"
#include "generate.hpp"

namespace engine {
namespace {

ModelCache compute_prompt(const Model& model, const SamplingTask& task) {
  const std::vector<Token>& tokens = task.text.tokens;
  Index length = std::ssize(tokens) - task.steps;  // with the token of the first step
  if (length < 2) {
    fail("the text has {} tokens; {} steps need {}", tokens.size(), task.steps, task.steps + 2);
  }
  if (tokens.back() >= model.config().vocabulary) fail("the model has no token {}", tokens.back());
  for (const Haystack::Answer& answer : task.text.answers) length = std::min(length, answer.first);
  const Generation job{.prompt = {tokens.begin(), tokens.begin() + length},
                       .cache = {.kv_cache_precision = kvattn::Precision::f32},
                       .prompt_file = task.prompt_file,
                       .read_only = task.read_only};
  GenerationReport report{.cache_tokens = length};
  ModelCache cache = model.new_cache(job.cache, length);
  start_prompt(model, job, cache, report);
  return cache;
}

double median(Eigen::ArrayXd numbers) {
  std::sort(numbers.begin(), numbers.end());
  return numbers[numbers.size() / 2];
}

double standard_error(std::span<const Scores> scores) {
  const double mean = sum(scores).mean_divergence();
  double squares = 0;
  for (const Scores& one : scores) squares += std::pow(one.divergence - mean, 2);
  return std::sqrt(squares) / static_cast<double>(scores.size());
}

}  // namespace

SamplingTrial::SamplingTrial(const Model& model, SamplingTask task)
    : model_(model), task_(std::move(task)), prompt_(compute_prompt(model, task_)) {}

std::vector<Sampled> SamplingTrial::measure(const kvattn::CacheConfig& cache,
                                            std::span<const float> shares) const {
  const auto count = static_cast<std::size_t>(steps());
  std::vector<Token> tokens(task_.text.tokens.end() - steps() - 1, task_.text.tokens.end());
  const auto logits_with = [&](float share, std::vector<Matrix>* seen = nullptr) {
    return Decoder(model_, prompt_, cache, steps()).decode({tokens.data(), count}, share, seen);
  };
  std::vector<Matrix> seen;
  Matrix dense = logits_with(0, &seen);
  std::vector<Sampled> results = {compare(0, dense, dense, std::span(tokens).last(count))};
  for (const float share : shares) {
    if (task_.generates) {
      tokens = generate(cache, share);
      dense = logits_with(0);
    }
    results.push_back(compare(share, logits_with(share), dense, std::span(tokens).last(count)));
  }
  time(cache, seen, results);
  return results;
}

/// Returns the first step's token, and what each step chose. An end token does not stop it.
std::vector<Token> SamplingTrial::generate(const kvattn::CacheConfig& cache, float share) const {
  Decoder decoder(model_, prompt_, cache, steps());
  std::vector<Token> tokens = {task_.text.tokens[static_cast<std::size_t>(prompt_.length(0))]};
  while (std::ssize(tokens) <= steps()) {
    const Matrix logits = decoder.decode({&tokens.back(), 1}, share);
    logits.col(0).maxCoeff(&tokens.emplace_back());
  }
  return tokens;
}

Sampled SamplingTrial::compare(float share, const Matrix& logits, const Matrix& dense,
                               std::span<const Token> next) const {
  Sampled result{share};
  std::vector<Scores> scores;
  if (task_.text.answers.empty()) scores = score(logits, dense, next);
  for (const Haystack::Answer& answer : task_.text.answers) {
    const Index step = answer.first - 1 - prompt_.length(0);
    const std::span<const Token> wanted = next.subspan(static_cast<std::size_t>(step));
    const Matrix reference = dense.middleCols(step, answer.count);
    const std::vector<Scores> own = score(logits.middleCols(step, answer.count), reference, wanted);
    scores.insert(scores.end(), own.begin(), own.end());
    if (sum(own).right == answer.count) {
      ++result.right;
    } else if (sum(score(reference, reference, wanted)).right == answer.count) {
      ++result.lost;
    }
  }
  result.all = sum(scores);
  result.error = standard_error(scores);
  if (scores.size() < 5) return result;
  result.fifths.resize(5);
  for (std::size_t i = 0; i < scores.size(); ++i) result.fifths[5 * i / scores.size()] += scores[i];
  return result;
}

/// Times some steps, which are evenly spread. In each, the shares take turns, and another is first.
void SamplingTrial::time(const kvattn::CacheConfig& cache, const std::vector<Matrix>& seen,
                         std::vector<Sampled>& results) const {
  Decoder decoder(model_, prompt_, cache, steps());
  Eigen::ArrayXXd seconds(std::min(timed_steps, steps()), std::ssize(results));
  for (Index round = 0; round < seconds.rows(); ++round) {
    const Index first = steps() * round / seconds.rows();
    const Index end = steps() * (round + 1) / seconds.rows();
    decoder.append(seen, first, end - first);
    for (Index turn = 0; turn < seconds.cols(); ++turn) {
      const Index i = (round + turn) % seconds.cols();
      seconds(round, i) =
          decoder.time_attention(seen, end - 1, results[static_cast<std::size_t>(i)].share);
    }
  }
  for (Index i = 0; Sampled & result : results) {
    result.seconds = median(seconds.col(i));
    result.speed = median(seconds.col(0) / seconds.col(i++));
  }
}

}  // namespace engine
