#include "measure.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "files.hpp"
#include "stopwatch.hpp"

namespace engine {
namespace {

const kvattn::CacheConfig f32{.kv_cache_precision = kvattn::Precision::f32};

Eigen::ArrayXd log_probabilities(const Matrix& logits, Index token) {
  const Eigen::ArrayXd shifted =
      (logits.col(token).array() - logits.col(token).maxCoeff()).cast<double>();
  return shifted - std::log(shifted.exp().sum());
}

/// The final states of a text that starts with an empty cache.
Matrix read_through(const Model& model, std::span<const Token> text,
                    const kvattn::CacheConfig& config, Index chunk, bool is_reference) {
  const Index length = std::ssize(text);
  ModelCache cache = model.new_cache(config, length);
  Matrix states(model.config().hidden, length);
  for (Index first = 0; first < length; first += chunk) {
    const Index count = std::min(chunk, length - first);
    states.middleCols(first, count) =
        model.run({text.data() + first, static_cast<std::size_t>(count)}, cache,
                  {.is_reference = is_reference});
  }
  return states;
}

/// Scores these positions of a text, with f32 and then with each of `caches`.
std::vector<std::vector<Scores>> compare(const Model& model, std::span<const Token> text,
                                         const std::vector<Index>& positions,
                                         std::span<const kvattn::CacheConfig> caches, Index chunk) {
  std::vector<Token> next;
  next.reserve(positions.size());
  for (const Index position : positions) {
    next.push_back(text[static_cast<std::size_t>(position + 1)]);
  }
  if (text.back() >= model.config().vocabulary) fail("the model has no token {}", text.back());
  const auto logits_with = [&](const kvattn::CacheConfig& cache, bool is_reference) {
    const Matrix states =
        read_through(model, text.first(text.size() - 1), cache, chunk, is_reference);
    return model.logits(states(Eigen::all, positions));
  };
  const Matrix reference = logits_with(f32, true);
  std::vector<std::vector<Scores>> results = {score(reference, reference, next)};
  for (const kvattn::CacheConfig& cache : caches) {
    results.push_back(score(logits_with(cache, false), reference, next));
  }
  return results;
}

/// Gives an empty cache the text that another has, in its own formats.
void copy_text(const Model& model, std::span<const Token> text, const ModelCache& from,
               ModelCache& to) {
  const ModelConfig& config = model.config();
  Matrix keys(config.kv_heads * config.head_dim, std::ssize(text));
  Matrix values(keys.rows(), keys.cols());
  const auto rows = [&](Matrix& x) {
    return kvattn::rows(x.data(), x.cols(), config.kv_heads, config.head_dim);
  };
  kvattn::Step step = to.begin(0, text);
  for (Index layer = 0; layer < config.layers; ++layer) {
    from.read(layer, 0, 0, rows(keys), rows(values));
    step.append(layer, rows(keys), rows(values));
  }
  step.commit();
}

}  // namespace

Scores& Scores::operator+=(const Scores& other) {
  positions += other.positions;
  surprise += other.surprise;
  divergence += other.divergence;
  same_top += other.same_top;
  right += other.right;
  return *this;
}

double Scores::perplexity() const { return std::exp(surprise / static_cast<double>(positions)); }

std::vector<Scores> score(const Matrix& logits, const Matrix& reference,
                          std::span<const Token> next) {
  std::vector<Scores> scores(static_cast<std::size_t>(logits.cols()));
#pragma omp parallel for
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const Eigen::ArrayXd ours = log_probabilities(logits, static_cast<Index>(i));
    const Eigen::ArrayXd exact = log_probabilities(reference, static_cast<Index>(i));
    Index top = 0;
    Index exact_top = 0;
    ours.maxCoeff(&top);
    exact.maxCoeff(&exact_top);
    scores[i] = {.positions = 1,
                 .surprise = -ours[next[i]],
                 .divergence = (exact.exp() * (exact - ours)).sum(),
                 .same_top = top == exact_top ? 1 : 0,
                 .right = top == next[i] ? 1 : 0};
  }
  return scores;
}

Scores sum(std::span<const Scores> scores) {
  Scores total;
  for (const Scores& one : scores) total += one;
  return total;
}

std::vector<Quality> measure_quality(const Model& model, std::span<const Token> text, Index window,
                                     std::span<const kvattn::CacheConfig> caches, Index chunk) {
  const ModelConfig& config = model.config();
  if (text.size() < 2) fail("the text has {} tokens; it needs 2 or more", text.size());
  std::vector<Quality> results = {{f32}};
  for (const kvattn::CacheConfig& cache : caches) results.push_back({cache});
  const Index values = 2 * config.layers * window * config.kv_heads * config.head_dim;
  for (Quality& result : results) {
    const Index bytes = kvattn::dense_cache_bytes(result.cache, model.cache_shape(), {1, window});
    result.bits = static_cast<double>(8 * config.layers * bytes) / static_cast<double>(values);
  }

  const std::size_t predicted = text.size() - 1;
  const auto stride = static_cast<std::size_t>(window);
  for (std::size_t first = 0; first < predicted; first += stride) {
    std::vector<Index> positions(std::min(stride, predicted - first));
    std::iota(positions.begin(), positions.end(), 0);
    const auto scores =
        compare(model, text.subspan(first, positions.size() + 1), positions, caches, chunk);
    for (std::size_t i = 0; i < results.size(); ++i) {
      results[i].all += sum(scores[i]);
      if (positions.size() < stride) continue;
      results[i].late += sum(std::span(scores[i]).first(stride - 1).subspan(stride / 2));
    }
  }
  return results;
}

std::vector<Recall> measure_recall(const Model& model, const Haystack& haystack,
                                   std::span<const kvattn::CacheConfig> caches, Index chunk) {
  std::vector<Index> positions;
  for (const auto& [first, count] : haystack.answers) {
    for (Index token = first; token < first + count; ++token) positions.push_back(token - 1);
  }
  std::vector<Recall> results = {{f32}};
  for (const kvattn::CacheConfig& cache : caches) results.push_back({cache});
  const auto scores = compare(model, haystack.tokens, positions, caches, chunk);
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i].answers = sum(scores[i]);
    std::span<const Scores> rest = scores[i];
    for (const Haystack::Answer& answer : haystack.answers) {
      const auto count = static_cast<std::size_t>(answer.count);
      results[i].recalled += sum(rest.first(count)).right == answer.count ? 1 : 0;
      rest = rest.subspan(count);
    }
  }
  return results;
}

std::vector<Speed> measure_speed(const Model& model, std::span<const Token> text,
                                 std::span<const kvattn::CacheConfig> caches) {
  const Index length = std::ssize(text);
  if (length < timed_steps) fail("there are {} tokens; timing needs {}", length, timed_steps);
  std::vector<ModelCache> candidates;
  for (const kvattn::CacheConfig& cache : caches) {
    candidates.push_back(model.new_cache(cache, length));
  }
  const std::span<const Token> start = text.first(text.size() - timed_steps);
  ModelCache prompt = model.new_cache(f32, length);
  model.prefill(start, prompt);
  for (ModelCache& candidate : candidates) copy_text(model, start, prompt, candidate);

  std::vector<std::vector<double>> seconds(caches.size());
  for (const Token& token : text.last(timed_steps)) {
    for (std::size_t i = 0; i < caches.size(); ++i) {
      seconds[i].push_back(seconds_for([&] {
        model.logits(model.run({&token, 1}, candidates[i]));
      }));
    }
  }
  std::vector<Speed> results;
  for (std::size_t i = 0; i < caches.size(); ++i) {
    std::ranges::sort(seconds[i]);
    results.push_back({caches[i], candidates[i].bytes_live(), 1 / seconds[i][timed_steps / 2]});
  }
  return results;
}

}  // namespace engine
