// The settings of an attention call.
#pragma once

#include <kvattn/core/index.hpp>

#include <optional>

namespace kvattn {

enum class Arithmetic {
  /// Integer formats round queries and weights, for less error than half of the format's own.
  fast,
  /// Every format is decoded, and all products are float32.
  exact
};

struct Options {
  /// Multiplies each score; 1 / sqrt(key_dim) if left out.
  std::optional<float> scale = {};
  /// The queries are the sequence's last tokens, and none sees a later one. If false, as for
  /// cross-attention, each sees every token.
  bool causal = true;
  /// The visible keys up to and including the query's own: by default the cache's window, or all.
  std::optional<Index> window = {};
  /// The keys at the start that stay visible outside the window: by default the cache's.
  std::optional<Index> keep_first = {};
  Arithmetic arithmetic = Arithmetic::fast;
};

}  // namespace kvattn
