// Rearranges the codes of a `Tiled` block so that each token's are adjacent, with vectors.
//
// to[token][column] = the block's cell of that token and column, wherever geometry.hpp draws it.
#pragma once

#include <kvattn/kernel/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// From [token / 4][column][4] bytes.
KVATTN_STEP void split_quads(const std::byte* from, Index bytes, std::byte* to, Index stride) {
  for (Index token = 0; token < block_tokens; token += 4) {
    for (Index at = 0; at < bytes; at += 4 * lanes, from += 16 * lanes) {
      unroll<4>([&](int t) KVATTN_LAMBDA {
        const auto cells = [&](int v) KVATTN_LAMBDA -> Ints {
          return simd::shift_left(simd::load_ints(from + 4 * lanes * v), 24 - 8 * t) >> 24;
        };
        const Ints packed = simd::pack_bytes({cells(0), cells(1), cells(2), cells(3)});
        simd::store_ints(to + (token + t) * stride + at, packed);
      });
    }
  }
}

/// From [column][token] of `Size` bytes: a half, a float, or a quad of codes.
template <Index Size>
KVATTN_STEP void transpose_cells(const std::byte* from, Index bytes, std::byte* to, Index stride) {
  constexpr Index column_bytes = Size * block_tokens;
  for (Index at = 0; at < bytes; at += Size * lanes, from += lanes * column_bytes) {
    for (Index first = 0; first < column_bytes; first += 16) {
      Ints x[4];  // each has a lane for each column, with one token or two
      simd::load_transposed(simd::strided(from + first, column_bytes), x);
      unroll<4>([&](int i) KVATTN_LAMBDA {
        std::byte* const cells = to + (first + 4 * i) / Size * stride + at;
        if (Size == 4) return simd::store_ints(cells, x[i]);
        simd::store_words(cells, simd::narrow(x[i] & simd::splat(0xffff)));
        simd::store_words(cells + stride, simd::narrow(simd::shift_right(x[i], 16)));
      });
    }
  }
}

/// Tokens are `stride` bytes apart. Does nothing, and returns false, for a block that it has no way
/// for: if a token is not whole vectors, or for keys of single bytes.
KVATTN_KERNEL inline bool untile_block(const Geometry& tiled, const std::byte* from, std::byte* to,
                                       Index stride) {
  const Index bytes = tiled.head_columns() * tiled.packing.cell_bytes();
  if (bytes % (4 * lanes) != 0 || tiled.token_stride == 1) return false;
  if (tiled.quads == Quads::tokens) {
    split_quads(from, bytes, to, stride);
  } else if (tiled.token_stride == 4) {
    transpose_cells<4>(from, bytes, to, stride);
  } else if (tiled.token_stride == 2) {
    transpose_cells<2>(from, bytes, to, stride);
  } else {
    for (Index t = 0; t < block_tokens; ++t, to += stride, from += bytes) {
      std::memcpy(to, from, to_size(bytes));
    }
  }
  return true;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
