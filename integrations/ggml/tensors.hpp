// Helpers that address, cut and check ggml's tensors.
#pragma once

#include <kvattn/core/index.hpp>

#include <ggml.h>

#include <algorithm>
#include <functional>
#include <span>

namespace kvattn::ggml {

using detail::Range;
using detail::to_size;

/// The address of a tensor's entry `i` along an axis, from `start` on.
inline std::byte* along(const ggml_tensor& tensor, int axis, Index i, void* start) {
  return static_cast<std::byte*>(start) + detail::to_size(i) * tensor.nb[axis];
}

/// Cuts a tensor down to its entry `i` along an axis. A shorter axis repeats.
inline ggml_tensor narrowed(ggml_tensor tensor, int axis, Index i) {
  tensor.data = along(tensor, axis, i % tensor.ne[axis], tensor.data);
  tensor.ne[axis] = 1;
  return tensor;
}

inline bool is_empty(const ggml_tensor& tensor) { return std::ranges::min(tensor.ne) < 1; }

/// Whether it has numbers of that type and size, in packed rows.
inline bool has_rows_of(const ggml_tensor& tensor, ggml_type type, std::size_t size) {
  return tensor.type == type && tensor.nb[0] == size && !is_empty(tensor) &&
         (tensor.nb[1] | tensor.nb[2] | tensor.nb[3]) % size == 0;
}

/// Whether the entries along an axis have no gaps between them.
inline bool is_packed(const ggml_tensor& tensor, int axis) {
  return tensor.nb[axis] == tensor.nb[axis - 1] * detail::to_size(tensor.ne[axis - 1]);
}

inline bool has_packed_floats(const ggml_tensor& tensor) {
  return has_rows_of(tensor, GGML_TYPE_F32, sizeof(float)) && is_packed(tensor, 1) &&
         is_packed(tensor, 2) && is_packed(tensor, 3);
}

/// Whether a node has more than `sources` inputs or `params` parameters, or an unknown flag.
inline bool has_more_than(const ggml_tensor& node, std::size_t sources, std::size_t params) {
  // Input, output, parameter, loss and compute. None affects a node's result.
  constexpr std::int32_t known_flags = 0x1f;
  const auto any = [](auto list) { return std::ranges::any_of(list, std::identity{}); };
  return any(std::span(node.src).subspan(sources)) ||
         any(std::span(node.op_params).subspan(params)) || (node.flags & ~known_flags) != 0;
}

}  // namespace kvattn::ggml
