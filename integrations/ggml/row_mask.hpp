// Turns the mask of a node with row lists into a plain mask over the whole cache.
//
// llama.cpp may keep all sequences in one stream, and give each a list of its rows of keys and
// values. Column i of the mask then belongs to the row at place i of that list.
#pragma once

#include <cstdint>
#include <vector>

#include "node.hpp"

namespace kvattn::ggml {

class RowMask {
 public:
  /// The result is [row, query, 1, sequence], ends at the last row that is listed, and is valid
  /// until the next call. Throws if a list has a row twice, or one that does not exist.
  const ggml_tensor& spread(const Node& node);

 private:
  /// Returns where the rows of a sequence end.
  std::int64_t check_list(const Node& node, std::int64_t sequence);

  ggml_tensor tensor_ = {};
  std::vector<std::uint16_t> cells_;
  std::vector<char> listed_;  // for each row, whether the list at hand has it
};

}  // namespace kvattn::ggml
