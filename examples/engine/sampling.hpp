// What sampled values do to a model's answers, and to the speed of its attention.
#pragma once

#include "measure.hpp"

namespace engine {

struct SamplingTask {
  Haystack text;                 // if it has answers, only those are scored
  Index steps = 400;             // at its end, which are decoded; more, if an answer starts earlier
  bool generates = false;        // if so, greedy decoding with each share replaces their tokens
  std::string prompt_file = {};  // for the tokens before those
  bool read_only = false;
};

/// One share, against dense attention on the same formats and tokens.
struct Sampled {
  float share = 0;
  Scores all = {};
  std::vector<Scores> fifths = {};  // of the scored tokens, in order; none, if there are under five
  double error = 0;    // the standard error of the mean KL, were the tokens independent
  Index right = 0;     // answers that greedy decoding would give in full
  Index lost = 0;      // answers that only dense attention gets right
  double seconds = 0;  // of a step's attention in all layers: the median
  double speed = 1;    // dense attention's time over that: the median of the steps' ratios
};

class SamplingTrial {
 public:
  /// Computes the text up to the decoded steps, densely and in f32.
  SamplingTrial(const Model& model, SamplingTask task);

  Index length() const { return std::ssize(task_.text.tokens); }
  Index steps() const { return length() - 1 - prompt_.length(0); }

  /// The first result is that of dense attention, and the others those of `shares`.
  std::vector<Sampled> measure(const kvattn::CacheConfig& cache,
                               std::span<const float> shares) const;

 private:
  std::vector<Token> generate(const kvattn::CacheConfig& cache, float share) const;
  Sampled compare(float share, const Matrix& logits, const Matrix& dense,
                  std::span<const Token> next) const;
  void time(const kvattn::CacheConfig& cache, const std::vector<Matrix>& seen,
            std::vector<Sampled>& results) const;

  const Model& model_;
  SamplingTask task_;
  ModelCache prompt_;
};

}  // namespace engine
