// Computes one indexer's node at a time with kvattn, on ggml's threads. Its memory only grows.
#pragma once

#include <kvattn/indexer/plan.hpp>

#include "indexer_node.hpp"
#include "team.hpp"

namespace kvattn::ggml {

class Indexer {
 public:
  void run(const IndexerNode& node, const Team& team) noexcept;

 private:
  void prepare(const IndexerNode& node, Index sequence, int threads);

  IndexerPlan plan_;
};

}  // namespace kvattn::ggml
