#include "row_mask.hpp"

#include <algorithm>
#include <bit>
#include <span>
#include <stdexcept>
#include <utility>

namespace kvattn::ggml {
namespace {

/// Negative entries are padding.
std::span<const std::int32_t> row_list(const Node& node, std::int64_t sequence) {
  const char* const start = static_cast<const char*>(node.rows->data) +
                            static_cast<std::size_t>(sequence) * node.rows->nb[1];
  return {reinterpret_cast<const std::int32_t*>(start), static_cast<std::size_t>(node.rows->ne[0])};
}

}  // namespace

const ggml_tensor& RowMask::spread(const Node& node) {
  const std::int64_t queries = node.queries->ne[1];
  const std::int64_t sequences = node.queries->ne[3];
  // Room for the whole cache, so that a growing sequence does not come to allocate.
  const std::size_t room = std::bit_ceil(static_cast<std::size_t>(node.keys->ne[1]));
  listed_.reserve(room);
  cells_.reserve(room * static_cast<std::size_t>(queries * sequences));
  std::int64_t rows = 1;
  for (std::int64_t i = 0; i < sequences; ++i) rows = std::max(rows, check_list(node, i));

  cells_.assign(static_cast<std::size_t>(rows * queries * sequences), hidden_half);
  for (std::int64_t i = 0; i < sequences * queries; ++i) {
    const auto* from = mask_row<std::uint16_t>(*node.mask, i / queries, i % queries);
    std::uint16_t* const to = cells_.data() + i * rows;
    for (const std::int32_t row : row_list(node, i / queries)) {
      if (row >= 0) to[row] = *from;
      ++from;
    }
  }

  tensor_.type = GGML_TYPE_F16;
  tensor_.data = cells_.data();
  std::size_t axis = 0;
  std::size_t stride = sizeof(std::uint16_t);
  for (const std::int64_t length : {rows, queries, std::int64_t{1}, sequences}) {
    tensor_.ne[axis] = length;
    tensor_.nb[axis++] = std::exchange(stride, stride * static_cast<std::size_t>(length));
  }
  return tensor_;
}

std::int64_t RowMask::check_list(const Node& node, std::int64_t sequence) {
  const std::int64_t end = std::int64_t{std::ranges::max(row_list(node, sequence))} + 1;
  if (end > node.keys->ne[1]) throw std::runtime_error("it lists a row that does not exist");
  listed_.assign(static_cast<std::size_t>(std::max<std::int64_t>(end, 0)), 0);
  for (const std::int32_t row : row_list(node, sequence)) {
    if (row >= 0 && std::exchange(listed_[static_cast<std::size_t>(row)], 1) != 0) {
      throw std::runtime_error("it lists a row twice");
    }
  }
  return end;
}

}  // namespace kvattn::ggml
