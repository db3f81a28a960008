#include "row_mask.hpp"

#include <algorithm>
#include <bit>
#include <span>
#include <stdexcept>
#include <utility>

namespace kvattn::ggml {
namespace {

/// Negative entries are padding.
std::span<const std::int32_t> row_list(const Node& node, std::size_t sequence) {
  return {cells_at<std::int32_t>(*node.rows, sequence * node.rows->nb[1]),
          static_cast<std::size_t>(node.rows->ne[0])};
}

}  // namespace

const ggml_tensor& RowMask::spread(const Node& node) {
  const ggml_tensor& mask = *node.mask;
  const auto queries = static_cast<std::size_t>(node.queries->ne[1]);
  const auto sequences = static_cast<std::size_t>(node.queries->ne[3]);
  std::int32_t last = 0;
  for (std::size_t i = 0; i < sequences; ++i) {
    last = std::max(last, std::ranges::max(row_list(node, i)));
  }
  if (last >= node.keys->ne[1]) throw std::runtime_error("it lists a row that does not exist");

  // Room for the whole cache, so that a growing sequence does not come to allocate.
  const std::size_t room = std::bit_ceil(static_cast<std::size_t>(node.keys->ne[1]));
  const std::size_t rows = static_cast<std::size_t>(last) + 1;
  listed_.reserve(room);
  cells_.reserve(room * queries * sequences);
  cells_.assign(rows * queries * sequences, hidden_half);
  for (std::size_t sequence = 0; sequence < sequences; ++sequence) {
    listed_.assign(rows, 0);
    for (const std::int32_t row : row_list(node, sequence)) {
      if (row >= 0 && std::exchange(listed_[static_cast<std::size_t>(row)], 1) != 0) {
        throw std::runtime_error("it lists a row twice");
      }
    }
    for (std::size_t query = 0; query < queries; ++query) {
      const auto* from = cells_at<std::uint16_t>(mask, sequence * mask.nb[3] + query * mask.nb[1]);
      std::uint16_t* const to = &cells_[(sequence * queries + query) * rows];
      for (const std::int32_t row : row_list(node, sequence)) {
        if (row >= 0) to[row] = *from;
        ++from;
      }
    }
  }

  tensor_.type = GGML_TYPE_F16;
  tensor_.data = cells_.data();
  std::ranges::copy(std::array<std::int64_t, 4>{last + 1, node.queries->ne[1], 1, mask.ne[3]},
                    tensor_.ne);
  std::ranges::copy(std::array{mask.nb[0], mask.nb[0] * rows, mask.nb[0] * rows * queries,
                               mask.nb[0] * rows * queries},
                    tensor_.nb);
  return tensor_;
}

}  // namespace kvattn::ggml
