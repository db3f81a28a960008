// What cache configurations do to a model's answers, and to its speed.
#pragma once

#include "model.hpp"

namespace engine {

struct Quality {
  kvattn::CacheConfig cache;
  double bits = 0;  // for each stored value, in a full window
  double perplexity = 0;
  double divergence = 0;  // the mean KL(f32 || this) of the next token, in nats
  double agreement = 0;   // the share of positions that have f32's top token
};

/// Each `window` of the text starts with empty caches, and each of its tokens predicts the next.
/// The first result is that of f32, and the others those of `caches`. Attention takes a `chunk` of
/// tokens at a time.
std::vector<Quality> measure_quality(const Model& model, std::span<const Token> text, Index window,
                                     std::span<const kvattn::CacheConfig> caches, Index chunk = 1);

struct Speed {
  kvattn::CacheConfig cache;
  Index cache_bytes = 0;
  double tokens_per_second = 0;  // of the median step
};

inline constexpr Index timed_steps = 64;

/// Decodes the text's last `timed_steps` tokens, with each cache by turns. What comes before them
/// is computed once, and copied.
std::vector<Speed> measure_speed(const Model& model, std::span<const Token> text,
                                 std::span<const kvattn::CacheConfig> caches);

}  // namespace engine
