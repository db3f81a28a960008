// What cache configurations do to a model's answers, and to its speed.
#pragma once

#include "model.hpp"
#include "needles.hpp"

namespace engine {

/// Sums over positions, at each of which the model predicts the next token.
struct Scores {
  Index positions = 0;
  double surprise = 0;    // minus the log of the true token's chance
  double divergence = 0;  // KL(reference || this), in nats
  Index same_top = 0;     // positions that have the reference's top token
  Index right = 0;        // positions whose top token is the true one

  Scores& operator+=(const Scores& other);
  double perplexity() const;
  double mean_divergence() const { return divergence / static_cast<double>(positions); }
  double agreement() const {
    return static_cast<double>(same_top) / static_cast<double>(positions);
  }
};

/// Scores each column of logits apart. `next` starts with the true token of each.
std::vector<Scores> score(const Matrix& logits, const Matrix& reference,
                          std::span<const Token> next);

Scores sum(std::span<const Scores> scores);

struct Quality {
  kvattn::CacheConfig cache;
  double bits = 0;  // for each stored value, in a full window
  Scores all = {};
  /// What llama-perplexity scores: the second half of each full window, but for its last token.
  Scores late = {};
};

/// Each `window` of the text starts with an empty cache, and each of its tokens predicts the next.
/// The first result is that of f32, and the others those of `caches`. The model takes a `chunk` of
/// tokens at a time.
std::vector<Quality> measure_quality(const Model& model, std::span<const Token> text, Index window,
                                     std::span<const kvattn::CacheConfig> caches,
                                     Index chunk = INT32_MAX);

struct Recall {
  kvattn::CacheConfig cache;
  Index recalled = 0;   // answers that greedy decoding would give in full
  Scores answers = {};  // of their tokens
};

/// The results and `chunk` are as above. The haystack must have an answer.
std::vector<Recall> measure_recall(const Model& model, const Haystack& haystack,
                                   std::span<const kvattn::CacheConfig> caches,
                                   Index chunk = INT32_MAX);

struct Speed {
  kvattn::CacheConfig cache;
  Index cache_bytes = 0;         // that the text takes
  double tokens_per_second = 0;  // of the median step
};

inline constexpr Index timed_steps = 64;

/// Decodes the text's last `timed_steps` tokens, with each cache by turns. What comes before them
/// is computed once, and copied.
std::vector<Speed> measure_speed(const Model& model, std::span<const Token> text,
                                 std::span<const kvattn::CacheConfig> caches);

}  // namespace engine
