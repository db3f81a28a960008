// Where each cell and scale lies: the one map from coordinates to byte offsets.
//
// A column is a cell's index within a token's head. It is the dim, except that a 4-bit cell holds
// dims j and j + G/2 of its group, the first in the low bits.
#pragma once

#include <kvattn/core/index.hpp>

namespace kvattn::detail {

enum class Side { keys, values };

/// The shapes of memory that kernels tell apart. The first three have direct kernels.
enum class Arrangement { tiled, dim_innermost, token_innermost, scattered };

/// The axis, if any, along which each four cells are adjacent, as byte dot products want them.
enum class Quads { none, columns, tokens };

/// What lies within a block: 16 tokens of one head. Strides are in bytes.
struct Geometry {
  Index dim = 0;
  Index group = 0;    // dims in a group; `dim` for float formats
  Index groups = 0;   // dim / group
  Index columns = 0;  // cells in a group
  Arrangement arrangement = Arrangement::scattered;
  Quads quads = Quads::none;
  bool whole_blocks = false;  // all of a block may be read, however few of its tokens are in use
  Index token_stride = 0;
  Index column_stride = 0;
  Index group_stride = 0;
  Index scale_rows = 0;          // of 16 scales each: one for each group, or see `channel_place`
  Index scale_token_stride = 0;  // offsets lie as scales do
  Index scale_group_stride = 0;
};

/// The byte strides from one block to another.
struct BlockStrides {
  Index slot = 0;
  Index block = 0;
  Index head = 0;
};

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index block_tokens = 16;
inline constexpr Index tile_blocks = 4;
inline constexpr Index tile_tokens = 64;
inline constexpr Index scale_bytes = 2;

KVATTN_INLINE constexpr Index block_offset(const BlockStrides& strides, Index slot, Index block,
                                           Index head) {
  return slot * strides.slot + block * strides.block + head * strides.head;
}

KVATTN_INLINE constexpr Index quad_offset(Index i, Index stride) {
  return (i & ~Index{3}) * stride + (i & 3);
}

/// From the start of a block to its `token`.
KVATTN_INLINE constexpr Index token_offset(const Geometry& geometry, Index token) {
  return geometry.quads == Quads::tokens ? quad_offset(token, geometry.token_stride)
                                         : token * geometry.token_stride;
}

/// From a token's first cell to the `column` of its `group`.
KVATTN_INLINE constexpr Index column_offset(const Geometry& geometry, Index group, Index column) {
  return geometry.quads == Quads::columns
             ? quad_offset(group * geometry.columns + column, geometry.column_stride)
             : group * geometry.group_stride + column * geometry.column_stride;
}

/// Where a by-channel tile keeps a dim's scale. Its four blocks take 16 dims each, by turns, in the
/// place of their tokens' scales; so whatever moves blocks needs to know nothing of channels.
struct ChannelPlace {
  Index block;
  Index offset;
};

KVATTN_INLINE constexpr ChannelPlace channel_place(Index dim) {
  return {dim >> 4 & 3, ((dim >> 6) * block_tokens + (dim & 15)) * scale_bytes};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
