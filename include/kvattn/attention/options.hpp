// The settings of an attention call.
#pragma once

#include <kvattn/core/index.hpp>

#include <optional>
#include <span>

namespace kvattn {

enum class Arithmetic {
  /// Integer formats round queries and weights, for less error than half of the format's own.
  /// Where the CPU has bf16 dot products, `BF16` rounds them to bf16.
  fast,
  /// Every format is decoded, and all products are float32.
  exact,
  /// As `fast`, but requests of eight rows or more may also round queries, weights and stored
  /// values of any format, for bf16, int16 or int8 products.
  relaxed
};

/// Where attention fetches the next tile of keys or values to, while it works on this one.
enum class Prefetch {
  automatic,  // as `default_prefetch()` says
  l1,         // the CPU's first-level cache
  l2,         // its second-level cache
  none        // the CPU's own prefetcher is left to itself
};

/// A score is scaled, then capped; then ALiBi and the request's bias are added.
struct Options {
  /// Multiplies each score; 1 / sqrt(key_dim) if left out.
  std::optional<float> scale = {};
  /// No query sees a key after its own position. False is for encoders and cross-attention.
  bool causal = true;
  /// The visible keys up to and including the query's own: by default the cache's window, or all.
  std::optional<Index> window = {};
  /// The visible keys after the query's own, where it is not causal: by default all.
  std::optional<Index> lookahead = {};
  /// The keys at the start that stay visible outside the window: by default the cache's.
  std::optional<Index> keep_first = {};
  /// Above 0, a score becomes softcap * tanh(score / softcap).
  float softcap = 0;
  /// One for each query head, or none: adds -slope * |position - key|.
  std::span<const float> alibi_slopes = {};
  /// One for each query head, or none: a score that takes its share of the weight, and has no
  /// value.
  std::span<const float> sinks = {};
  /// If not empty, gets the natural log of each softmax's sum, as [row][query head], for `merge`.
  std::span<float> lse = {};
  Arithmetic arithmetic = Arithmetic::fast;
  /// It changes the speed, and no bit of a result.
  Prefetch prefetch = Prefetch::automatic;
  /// Every query takes the tokens as `read` gives them, though its near past may then be codes.
  /// It is for a layer that attends to another's keys, after all of a step's were appended.
  bool accept_coded_past = false;
  /// Blocks of values with less than this share of the weight may be sampled. 0 reads them all.
  float sample_below = 0;
};

}  // namespace kvattn
