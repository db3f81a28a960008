// Computes one node at a time with kvattn, on ggml's threads. Its memory only grows.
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
  ExactLayer* layer = nullptr;  // if it has exact tokens, in this `cache`
  CacheRows cache = {};
};

/// For nodes of one piece.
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
    std::vector<float> lse;  // if both are used
  };

  void prepare(const AttentionNode& taken, Mask& mask, int threads);
  void merge_share(const Team& team) const;

  std::array<Mask, 4> masks_;  // a model has few, unless each layer computes its own
  Part coded_;
  Part exact_;
  std::vector<float> exact_outputs_;
};

/// For any node. Its pieces go to single threads for as long as there is one for each.
class PiecewiseAttention {
 public:
  void run(const AttentionNode& taken, const Team& team) noexcept;

 private:
  Attention together_;
  std::deque<Attention> alone_;  // for each thread
};

}  // namespace kvattn::ggml
