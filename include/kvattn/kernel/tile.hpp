// What the kernels that score and accumulate are given.
//
// With R rows, T <= 64 tokens and D dims, the two sides of a tile have one kernel each:
//
//   score:       scores[r][t]   = sum over d of queries[r][d] * key[t][d]
//   accumulate:  outputs[r][d] += sum over t of weights[r][t] * value[t][d]
//
// A row is one query head of one query. layout/geometry.hpp draws the memory of a tile.
#pragma once

#include <kvattn/kernel/prefetch.hpp>
#include <kvattn/layout/geometry.hpp>

namespace kvattn::detail {

inline constexpr Index most_lanes = 16;  // in the vectors of any instruction set

/// The floats in a row of queries or packed values: whole vectors, and one for stores to overshoot.
KVATTN_INLINE Index padded_dim(Index dim) { return round_up(dim, most_lanes) + most_lanes; }

/// The bytes from the planes of a tile's first block to each of its tokens. Those past the last
/// token lead to something that can be read, as far as the blocks do.
struct alignas(cache_line) TokenOffsets {
  Index codes[tile_tokens];
  Index scales[tile_tokens];  // and offsets
};

/// Up to 64 tokens of one head. All four blocks can be read, but those past the last token may hold
/// anything.
struct Tile {
  Index tokens;
  const Planes* blocks;
  /// Where the dim is innermost, kernels find the codes by these alone, so tokens may lie anywhere.
  const TokenOffsets* offsets;
  PrefetchQueue* ahead;

  KVATTN_INLINE std::byte* codes_of(Index t) const { return blocks[0].codes + offsets->codes[t]; }

  /// The scales' offsets are filled in only for listed tokens, gathered scales and a guard.
  KVATTN_INLINE Planes token(Index t) const {
    return moved(blocks[0], offsets->codes[t], offsets->scales[t]);
  }
};

/// Some rows that read the same KV head.
struct Panel {
  Index rows;
  /// [row][dim]: the queries, scaled so that scores come out in base 2, or the outputs. Each row is
  /// padded with at least one vector. A query is zero only up to the end of its last vector.
  float* data;
  Index stride;
  float* scores = nullptr;      // [row][64]; by the time that values read them, they are weights
  std::byte* packed = nullptr;  // what `TileKernel::pack_queries` made of the queries
  Index packed_stride = 0;      // in bytes

  KVATTN_INLINE Panel part(Range some) const {
    KVATTN_ASSERT(some.first >= 0 && some.first < some.end && some.end <= rows);
    return {some.end - some.first,
            data + some.first * stride,
            stride,
            scores + some.first * tile_tokens,
            packed + some.first * packed_stride,
            packed_stride};
  }
};

}  // namespace kvattn::detail
