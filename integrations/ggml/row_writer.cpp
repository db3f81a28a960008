#include "row_writer.hpp"

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <utility>

namespace kvattn::ggml {
namespace {

enum WriteSource { numbers_source, indices_source };

bool is_matrix(const ggml_tensor& tensor) { return tensor.ne[2] == 1 && tensor.ne[3] == 1; }

}  // namespace

bool RowWriter::fits(const Host& host, const ggml_tensor& node, const CacheSide& side) {
  if (side.data == nullptr || node.data != side.data || !host.has_op(node, "SET_ROWS")) {
    return false;
  }
  const ggml_tensor& numbers = *node.src[numbers_source];
  const ggml_tensor& indices = *node.src[indices_source];
  return CacheType::of(host, node) == side.type && is_matrix(node) && node.ne[0] == side.numbers &&
         std::cmp_equal(node.nb[1], side.row_bytes()) &&
         std::ranges::none_of(node.op_params, std::identity{}) && node.src[3] == nullptr &&
         host.cpu_traits(node.type)->from_float != nullptr && numbers.type == GGML_TYPE_F32 &&
         numbers.nb[0] == sizeof(float) && numbers.ne[0] == side.numbers && is_matrix(numbers) &&
         (indices.type == GGML_TYPE_I64 || indices.type == GGML_TYPE_I32) &&
         indices.ne[0] == numbers.ne[1] && host.is_readable(numbers) && host.is_readable(indices);
}

void RowWriter::run(const ggml_tensor& node, ExactLayer& layer, std::size_t side,
                    const Team& team) noexcept {
  if (!team.lead([&] { prepare(node, layer); })) return;
  const ggml_tensor& all = *node.src[numbers_source];
  const auto quantize = Host::current->cpu_traits(node.type)->from_float;
  const Index first_token = std::ssize(layer.rows()) - std::ssize(rows_);
  const Range share = team.share(std::ssize(rows_));
  for (Index i = share.first; i < share.end; ++i) {
    const auto* const numbers = reinterpret_cast<const float*>(along(all, 1, i, all.data));
    quantize(numbers, layer.sides()[side].row(rows_[to_size(i)]), node.ne[0]);
    if (copies_) layer.copy(first_token + i, side, numbers);
  }
}

void RowWriter::prepare(const ggml_tensor& node, ExactLayer& layer) {
  const ggml_tensor& indices = *node.src[indices_source];
  rows_.clear();
  for (Index i = 0; i < indices.ne[0]; ++i) {
    const void* const index = along(indices, 0, i, indices.data);
    rows_.push_back(indices.type == GGML_TYPE_I64 ? *static_cast<const std::int64_t*>(index)
                                                  : *static_cast<const std::int32_t*>(index));
    if (!Range{0, node.ne[1]}.contains(rows_.back())) {
      throw std::runtime_error("a token is written to a row that the cache does not have");
    }
  }
  rising_ = rows_;
  std::ranges::sort(rising_);
  // If a row is written twice, either write may last.
  copies_ = std::ranges::adjacent_find(rising_) == rising_.end() && layer.add(rising_, rows_);
}

}  // namespace kvattn::ggml
