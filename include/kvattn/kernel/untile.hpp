// Rearranges the codes of a `Tiled` block into a row for each token, with vectors.
//
// to[token][column] = the block's cell of that token and column, wherever geometry.hpp draws it.
#pragma once

#include <kvattn/kernel/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class Untile {
 public:
  /// Rows are `stride` bytes apart. Does nothing, and returns false, for a block that it has no way
  /// for: if a row is not whole vectors, or for keys of single bytes.
  KVATTN_KERNEL static bool run(const Geometry& tiled, const std::byte* from, std::byte* to,
                                Index stride) {
    const Index bytes = tiled.groups * tiled.columns * tiled.packing.cell_bytes();
    if (bytes % vector_bytes != 0 || tiled.token_stride == 1) return false;
    if (tiled.quads == Quads::tokens) {
      split_quads(from, bytes, to, stride);
    } else if (tiled.token_stride == 4) {
      transpose_lanes(from, bytes, to, stride);
    } else if (tiled.token_stride == 2) {
      transpose_words(from, bytes, to, stride);
    } else {
      for (Index t = 0; t < block_tokens; ++t) {
        std::memcpy(to + t * stride, from + t * bytes, to_size(bytes));
      }
    }
    return true;
  }

 private:
  static constexpr Index vector_bytes = 4 * lanes;

  /// From [token / 4][column][4] bytes.
  KVATTN_STEP static void split_quads(const std::byte* from, Index bytes, std::byte* to,
                                      Index stride) {
    for (Index token = 0; token < block_tokens; token += 4) {
      for (Index at = 0; at < bytes; at += vector_bytes, from += 4 * vector_bytes) {
        unroll<4>([&](int t) KVATTN_LAMBDA {
          const auto cells = [&](int v) KVATTN_LAMBDA -> Ints {
            return simd::shift_left(simd::load_ints(from + v * vector_bytes), 24 - 8 * t) >> 24;
          };
          simd::store_ints(to + (token + t) * stride + at,
                           simd::pack_bytes({cells(0), cells(1), cells(2), cells(3)}));
        });
      }
    }
  }

  /// Calls `use(row, i, x)` where lane l of x is the i-th four bytes of row + l.
  template <Index RowBytes, class Use>
  KVATTN_STEP static void for_columns(const std::byte* from, Index rows, Use use) {
    for (Index row = 0; row < rows; row += lanes) {
      for (Index first = 0; first < RowBytes / 4; first += 4) {
        Ints columns[4];
        simd::load_transposed(from + row * RowBytes + 4 * first, RowBytes, columns);
        unroll<4>([&](int i) KVATTN_LAMBDA { use(row, first + i, columns[i]); });
      }
    }
  }

  /// From [row][token] of four bytes: a float, or a quad of codes.
  KVATTN_STEP static void transpose_lanes(const std::byte* from, Index bytes, std::byte* to,
                                          Index stride) {
    for_columns<4 * block_tokens>(from, bytes / 4, [&](Index row, Index t, Ints x) KVATTN_LAMBDA {
      simd::store_ints(to + t * stride + 4 * row, x);
    });
  }

  /// From [dim][token] of two bytes.
  KVATTN_STEP static void transpose_words(const std::byte* from, Index bytes, std::byte* to,
                                          Index stride) {
    for_columns<2 * block_tokens>(from, bytes / 2, [&](Index d, Index i, Ints x) KVATTN_LAMBDA {
      std::byte* const even = to + 2 * i * stride + 2 * d;
      simd::store_words(even, simd::narrow(x & simd::splat(0xffff)));
      simd::store_words(even + stride, simd::narrow(simd::shift_right(x, 16)));
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
