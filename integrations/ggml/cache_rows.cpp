#include "cache_rows.hpp"

namespace kvattn::ggml {
namespace {

/// One side of `CacheRows`, if its tensor has whole rows of its cache.
std::optional<CacheRows> rows_of(const ggml_tensor& tensor, const CacheType& type) {
  const ggml_tensor& whole = tensor.view_src == nullptr ? tensor : *tensor.view_src;
  const CacheSide side{static_cast<std::byte*>(whole.data), &type, tensor.ne[0] * tensor.ne[2],
                       detail::to_size(whole.ne[3]) * whole.nb[3]};
  const Index row = side.row_bytes();
  const auto stride = [&](int axis, Index if_alone) {
    return tensor.ne[axis] == 1 ? if_alone : static_cast<Index>(tensor.nb[axis]);
  };
  const Index offset = static_cast<std::byte*>(tensor.data) - side.data;
  if (side.data == nullptr || stride(1, row) != row || stride(2, row) * tensor.ne[2] != row ||
      offset % row != 0 || stride(3, 0) % row != 0) {
    return {};
  }
  return CacheRows{{side}, offset / row, stride(3, 0) / row};
}

}  // namespace

std::optional<CacheRows> CacheRows::of(const Node& node) {
  if (!node.key_type->is_coarse() && !node.value_type->is_coarse()) return {};
  std::optional<CacheRows> rows = rows_of(*node.keys, *node.key_type);
  if (!rows || node.shares_keys()) return rows;
  const std::optional<CacheRows> values = rows_of(*node.values, *node.value_type);
  if (!values || values->first != rows->first || values->stride != rows->stride) return {};
  rows->sides[1] = values->sides[0];
  return rows;
}

}  // namespace kvattn::ggml
