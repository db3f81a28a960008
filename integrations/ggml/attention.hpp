// Computes one node of flash attention at a time, on ggml's threads. Its memory only grows.
//
// With exact tokens, attention runs over the f16 copies ("exact") and over the cache's other tokens
// ("coded") apart, and the two results are merged.
#pragma once

#include <kvattn/attention/plan.hpp>

#include <deque>
#include <vector>

#include "graph_masks.hpp"
#include "partition.hpp"
#include "team.hpp"

namespace kvattn::ggml {

/// A node that kvattn has taken.
struct AttentionNode {
  Node node;
  MaskId mask = {};
  ExactLayer* layer = nullptr;  // null unless its cache has exact tokens
  CacheRows cache = {};         // only with a layer
};

/// For nodes of one `Piece`.
class Attention {
 public:
  void run(const AttentionNode& taken, const Team& team) noexcept;

 private:
  struct Mask {
    MaskId id;
    Partition partition;
  };

  /// Attention over some of the keys.
  struct Part {
    Plan plan;
    bool is_used = false;
    Rows outputs;
    std::vector<float> lse;  // only if both parts are used, to merge them
  };

  void prepare(const AttentionNode& taken, Mask& mask, int threads);
  void merge_share(const Team& team) const;

  std::array<Mask, 4> masks_;  // a model has few, unless each layer computes its own
  Part coded_;
  Part exact_;
  std::vector<float> exact_outputs_;
};

/// For any node. Each thread takes an equal number of its pieces alone, and all threads share each
/// piece that is left over.
class PiecewiseAttention {
 public:
  void run(const AttentionNode& taken, const Team& team) noexcept;

 private:
  Attention together_;
  std::deque<Attention> alone_;  // for each thread
};

}  // namespace kvattn::ggml
