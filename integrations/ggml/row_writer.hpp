// Runs a node that writes rows of a cache as ggml would, and keeps their exact copies.
#pragma once

#include "exact_layer.hpp"
#include "team.hpp"

namespace kvattn::ggml {

class RowWriter {
 public:
  /// Whether it is a node of `ggml_set_rows` that writes floats to whole rows of that side.
  static bool fits(const Host& host, const ggml_tensor& node, const CacheSide& side);

  /// For a node that fits that side of the layer.
  void run(const ggml_tensor& node, ExactLayer& layer, std::size_t side, const Team& team) noexcept;

 private:
  void prepare(const ggml_tensor& node, ExactLayer& layer);

  std::vector<Index> rows_;
  std::vector<Index> rising_;
  bool copies_ = false;
};

}  // namespace kvattn::ggml
