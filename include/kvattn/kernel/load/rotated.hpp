// Brings rows into the rotated basis of the compact formats, and out of it.
//
// Exact and decoded tokens are not rotated. So each row has two parts, of `padded_dim` floats each:
// | rotated | plain |.
#pragma once

#include <kvattn/kernel/codec/rotation.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// For `TileKernel::rotate`, of keys: makes each query's rotated part from its plain one.
KVATTN_KERNEL inline void rotate_queries(Index dim, const Panel& panel) {
  const Rotation rotation(dim);
  for (Index r = 0; r < panel.rows; ++r) {
    float* const row = panel.data + r * panel.stride;
    rotation.to_query(row + padded_dim(dim), row);
  }
}

/// For `TileKernel::rotate`, of values: turns each output back, and adds its plain part.
KVATTN_KERNEL inline void rotate_outputs(Index dim, const Panel& panel) {
  const Rotation rotation(dim);
  for (Index r = 0; r < panel.rows; ++r) {
    float* const row = panel.data + r * panel.stride;
    rotation.to_plain(row);
    for (Index d = 0; d < dim; d += lanes) {
      add_to(row + d, simd::load_floats(row + padded_dim(dim) + d));
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
