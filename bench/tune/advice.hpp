// Turns the finalists' times into ranks and a recommendation.
#pragma once

#include <optional>
#include <vector>

#include "tune/settings.hpp"

namespace kvattn::bench {

struct Advice {
  /// From 1. A finalist that is not clearly slower than the first of a rank shares that rank.
  std::vector<int> ranks;
  /// The fastest finalist within the error limit or, if none is within it, the fastest of the most
  /// accurate.
  std::size_t best = 0;
  bool within_limit = true;
  /// The fastest of `Results::packed` in the same formats, as far as packed arrays hold them.
  std::optional<std::size_t> best_plain;

  bool tied(std::size_t finalist) const;
};

Advice advise(const Results& results, double max_error);

/// The fastest of the choices that clearly beat `usual`, or else `usual`.
Prefetch advise_prefetch(const std::vector<PrefetchTrial>& trials, Prefetch usual);

}  // namespace kvattn::bench
