// Tells, before a graph runs, which of its attention nodes will find the same mask and row lists.
#pragma once

#include <array>
#include <vector>

#include "survey.hpp"

namespace kvattn::ggml {

class MaskNumbers {
 public:
  struct Mask {
    std::int64_t number;  // above 0, and that of no earlier graph
    bool is_too_sparse;
  };

  void start_graph() { known_.clear(); }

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
  std::int64_t last_ = 0;
};

}  // namespace kvattn::ggml
