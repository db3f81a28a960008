// What a sparse workload's calls take beside their queries: selections, or an indexer's settings.
#pragma once

#include <kvattn/indexer/options.hpp>

#include <cstdint>
#include <vector>

#include "common/workload.hpp"

namespace kvattn::bench {

class SparseInputs {
 public:
  explicit SparseInputs(const Workload& workload);

  /// A sequence's part of a step. Its selection is scattered at random, in rising order.
  Request request(Index sequence) const;
  /// That selection as one KV head has it.
  Selection selection(Index sequence, Index head) const;

  /// For all the batch's queries.
  std::span<const float> head_weights() const { return head_weights_; }
  IndexerOptions indexer_options(Prefetch prefetch = Prefetch::automatic) const;
  /// Gives `entries` the size that the batch needs.
  TopKeys top_keys(std::vector<std::int32_t>& entries) const;

 private:
  Workload workload_;
  std::vector<std::int32_t> entries_;  // [sequence][list][count]
  std::vector<float> head_weights_;
  std::vector<float> offered_;  // a bias that hides the keys which an earlier indexer left out
};

}  // namespace kvattn::bench
