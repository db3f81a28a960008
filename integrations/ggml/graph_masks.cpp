#include "graph_masks.hpp"

#include <algorithm>

namespace kvattn::ggml {
namespace {

/// The addresses that a tensor spans. For a quantized tensor it gives too many, which is safe.
detail::Range bytes_of(const ggml_tensor& tensor) {
  std::size_t size = tensor.nb[0];
  for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
    size += detail::to_size(std::max<Index>(0, tensor.ne[axis] - 1)) * tensor.nb[axis];
  }
  const Index first = detail::address_of(tensor.data);
  return {first, first + static_cast<Index>(size)};
}

bool is_view(const Host& host, const ggml_tensor& node) {
  return std::ranges::any_of(std::array{"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"},
                             [&](const char* op) { return host.has_op(node, op); });
}

}  // namespace

GraphMasks::Array::Array(const ggml_tensor* tensor) {
  if (tensor == nullptr) return;
  bytes = bytes_of(*tensor);
  lengths = std::to_array(tensor->ne);
  strides = std::to_array(tensor->nb);
}

bool GraphMasks::Array::operator==(const Array& other) const {
  return bytes.first == other.bytes.first && lengths == other.lengths && strides == other.strides;
}

void GraphMasks::start_graph() {
  known_.clear();
  next_ = {next_.graph + 1, 0};
}

void GraphMasks::note(const Host& host, const ggml_tensor& node) {
  const detail::Range written = bytes_of(node);
  std::erase_if(known_, [&](const Known& known) {
    const bool overlaps = !written.within(known.inputs.mask.bytes).empty() ||
                          !written.within(known.inputs.rows.bytes).empty();
    return overlaps && !is_view(host, node);
  });
}

GraphMasks::Mask GraphMasks::find(const Host& host, const Node& node) {
  const Inputs inputs{Array(node.mask),
                      Array(node.rows),
                      {node.keys->ne[1], node.queries->ne[1], node.sequences(), node.queries->ne[2],
                       node.keys->ne[2]}};
  const auto found = std::ranges::find(known_, inputs, &Known::inputs);
  if (found != known_.end()) return found->mask;
  known_.push_back({inputs, {next_, is_too_sparse(host, node)}});
  ++next_.number;
  return known_.back().mask;
}

}  // namespace kvattn::ggml
