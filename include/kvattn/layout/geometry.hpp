// Where each cell and scale lies: the one map from coordinates to byte offsets.
//
// A column is a cell's index within one head of one token. It equals the dim, except that a 4-bit
// cell holds dims j and j + G/2 of its group of G, the first in the low bits.
//
// A tile is 64 tokens of one head, in four blocks that may lie anywhere. With `Tiled`, each block
// is contiguous, and has C columns and S rows of scales. Arrays are written outermost axis first:
//
//     block 0               block 1         block 2         block 3
//   | tokens 0 to 15      | 16 to 31      | 32 to 47      | 48 to 63      |
//     |
//     codes     float keys       [C][16 tokens]
//               float values     [16 tokens][C]
//               integer keys     [C / 4][16 tokens][4 columns]   a quad is 4 columns of a token
//               integer values   [16 / 4][C][4 tokens]           a quad is 4 tokens of a column
//     scales    f16              [S][16 tokens]                  one row for each group
//     offsets   f16              [S][16 tokens]
//
// So a vector of keys has a lane for each token, and a vector of values a lane for each column.
// 3-bit codes are addressed as 4-bit ones, and stored in less room: see kernel/load/three_bits.hpp.
// An `Order` lays the codes out as a plain array, and keeps the scales in blocks as above.
#pragma once

#include <kvattn/core/planes.hpp>

namespace kvattn::detail {

/// The shapes of memory that kernels tell apart. A scattered store has no kernels, and is decoded.
enum class Arrangement { tiled, dim_innermost, token_innermost, scattered };

/// The axis, if any, along which each four cells are adjacent, as byte dot products want them.
enum class Quads { none, columns, tokens };

/// What lies within a block: 16 tokens of one head. Strides are in bytes.
struct Geometry {
  Packing packing = {};
  Index dim = 0;
  Index group = 0;       // dims in a group; `dim` for float formats
  Index groups = 0;      // dim / group
  Index columns = 0;     // cells in a group
  Index scale_rows = 0;  // of 16 scales each: one for each group, or see `channel_place`
  Arrangement arrangement = Arrangement::scattered;
  Quads quads = Quads::none;
  bool whole_blocks = false;  // all of a block may be read, however few of its tokens are in use
  Index token_stride = 0;
  Index column_stride = 0;
  Index group_stride = 0;
  Index scale_token_stride = 0;  // offsets lie as scales do
  Index scale_group_stride = 0;

  /// The cells in one head of one token.
  KVATTN_INLINE constexpr Index head_columns() const { return groups * columns; }
};

/// The byte strides from one block to another.
struct BlockStrides {
  Index slot = 0;
  Index block = 0;
  Index head = 0;

  /// To block `b` of head `h` in slot `s`.
  KVATTN_INLINE Index to(Index s, Index b, Index h) const {
    return s * slot + b * block + h * head;
  }
};

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

/// Tokens are never negative; saying so turns the division into a shift.
KVATTN_INLINE std::size_t block_of(Index token) { return to_size(token) / block_tokens; }
KVATTN_INLINE Index within_block(Index token) { return token & (block_tokens - 1); }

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

/// Moves so many bytes on in the codes, and so many in the scales and the offsets.
KVATTN_INLINE Planes moved(const Planes& from, Index codes, Index scales) {
  return {from.codes + codes, from.scales + scales, from.offsets + scales};
}

/// Where a `token` starts, counting from the first of some successive `blocks`.
KVATTN_INLINE Planes token_in(const Geometry& geometry, const Planes* blocks, Index token) {
  return moved(blocks[block_of(token)], token_offset(geometry, within_block(token)),
               within_block(token) * geometry.scale_token_stride);
}

/// Where a by-channel tile keeps a dim's scale. Its four blocks take 16 dims each, by turns, in the
/// place of their tokens' scales. So code that moves blocks needs to know nothing of channels.
struct ChannelPlace {
  Index block;
  Index offset;
};

KVATTN_INLINE constexpr ChannelPlace channel_place(Index dim) {
  return {dim >> 4 & 3, ((dim >> 6) * block_tokens + (dim & 15)) * scale_bytes};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
