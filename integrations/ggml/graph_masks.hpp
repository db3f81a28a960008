// Tells, before a graph runs, which of its attention nodes will find the same mask and row lists.
#pragma once

#include <array>
#include <vector>

#include "survey.hpp"

namespace kvattn::ggml {

/// Nodes with equal ids have the same mask and shape. An id whose `graph` is 0 promises nothing.
struct MaskId {
  std::int64_t graph = 0;
  std::size_t number = 0;  // in that graph

  bool operator==(const MaskId&) const = default;
};

class GraphMasks {
 public:
  struct Mask {
    MaskId id;
    bool is_too_sparse;
  };

  void start_graph();

  /// Call it for each node in turn. A mask that the node overwrites then counts as a new one.
  void note(const Host& host, const ggml_tensor& node);

  Mask find(const Host& host, const Node& node);

 private:
  /// The memory that a tensor spans, and how it lies there.
  struct Array {
    detail::Range bytes;
    std::array<std::int64_t, GGML_MAX_DIMS> lengths = {};
    std::array<std::size_t, GGML_MAX_DIMS> strides = {};

    explicit Array(const ggml_tensor* tensor);
    bool operator==(const Array& other) const;
  };

  /// All that a survey depends on.
  struct Inputs {
    Array mask;
    Array rows;
    std::array<Index, 5> shape;
    bool operator==(const Inputs&) const = default;
  };

  struct Known {
    Inputs inputs;
    Mask mask;
  };

  std::vector<Known> known_;
  MaskId next_;
};

}  // namespace kvattn::ggml
