// Attention with sampled values and without, timed by turns on one cache.
#pragma once

#include "common/candidate.hpp"
#include "common/read_limit.hpp"

namespace kvattn::bench {

struct SamplingTrial {
  Samples dense;
  Samples sampled;  // at `usual_sample_below`

  /// Each side goes first in every other round.
  void add_round(Candidate& candidate, ReadLimit& evictor) {
    const bool dense_is_first = dense.size() % 2 == 0;
    for (const bool is_dense : {dense_is_first, !dense_is_first}) {
      evictor.finish_round(0);
      candidate.sample_attention(Prefetch::automatic, is_dense ? dense : sampled,
                                 is_dense ? 0 : usual_sample_below);
    }
  }

  double gain() const { return dense.over(sampled); }
};

}  // namespace kvattn::bench
