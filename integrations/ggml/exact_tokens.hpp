// The exact copies of all the caches that one backend computes attention over.
//
// Copies are made only where a graph both writes a cache and attends to it. So a program that stops
// after each node, as llama-eval-callback does, gets none. Nor do index keys, or DeepSeek V4's
// compressed layers, whose keys llama.cpp gathers anew in each step.
#pragma once

#include <list>

#include "exact_layer.hpp"

namespace kvattn::ggml {

class ExactTokens {
 public:
  /// Call it before the nodes of each graph. An RPC server outlives its clients' caches, and is not
  /// told, so this forgets the layers that have not been written for a while.
  void start_graph();

  // A layer is valid until the next graph.

  /// For a node that only reads a cache. Returns null if the cache has no copies.
  ExactLayer* to_read(const CacheSides& sides);
  ExactLayer& to_write(const CacheSides& sides);

 private:
  struct Used {
    ExactLayer layer;
    std::int64_t last_step = -1;

    Used(const CacheSides& sides, CopyPool& pool) : layer(sides, pool) {}
  };

  std::list<Used>::iterator find(const CacheSides& sides);

  std::list<CopyPool> pools_;
  std::list<Used> layers_;  // the one that was written last is at the end
  std::int64_t step_ = 0;   // one starts when a layer is written again
};

}  // namespace kvattn::ggml
