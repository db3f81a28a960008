// The first step of packing a tile: from any format and arrangement, to floats in one layout.
//
//   keys:    cells[d][t], in rows of `packed_stride`
//   values:  cells[t][d], in rows of `padded_dim`
//
// So each row belongs to one index of the summed axis, and each lane to one result. Keys get a row
// of zeros after an odd last dim. What lies past the tile's tokens, or past a value's dims, is
// garbage.
#pragma once

#include <kvattn/kernel/load/codes.hpp>
#include <kvattn/kernel/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Up to 16 `rows` of up to 16 adjacent `cells`, as a square of floats that is padded with zeros.
template <class F>
KVATTN_STEP void load_square(const std::byte* from, Index stride, Index rows, Index cells,
                             float* to, Index to_stride) {
  constexpr Index size = FloatCells<F>::size;
  if (rows >= block_tokens && cells >= block_tokens) [[likely]] {
    for (Index r = 0; r < block_tokens; ++r, to += to_stride) {
      unroll<block_tokens / lanes>([&](int v) KVATTN_LAMBDA {
        simd::store_floats(to + v * lanes, load_cells(F{}, from + r * stride + v * lanes * size));
      });
    }
    return;
  }
  for (Index r = 0; r < block_tokens; ++r, to += to_stride) {
    for (Index i = 0; i < block_tokens; i += lanes) {
      const Index n = r < rows ? lesser(cells - i, lanes) : 0;
      simd::store_floats(to + i,
                         n > 0 ? load_cells(F{}, from + r * stride + i * size, n) : simd::zero());
    }
  }
}

KVATTN_STEP void transpose_square(const float (&from)[block_tokens][block_tokens], float* to,
                                  Index stride) {
  unroll<block_tokens / lanes, block_tokens / 4>([&](int v, int four) KVATTN_LAMBDA {
    Ints columns[4];
    simd::load_transposed(reinterpret_cast<const std::byte*>(from[v * lanes] + 4 * four),
                          sizeof from[0], columns);
    unroll<4>([&](int i) KVATTN_LAMBDA {
      simd::store_ints(to + (4 * four + i) * stride + v * lanes, columns[i]);
    });
  });
}

/// `Along` says that adjacent cells belong to one result, so that they must be transposed.
template <class F, Side S, bool Along>
KVATTN_KERNEL void unpack_floats(const Geometry& geometry, const Tile& tile, const PackedTile& to) {
  constexpr bool keys = S == Side::keys;
  constexpr bool dims_adjacent = keys == Along;
  const Index dim = geometry.dim;
  const Index stride = dims_adjacent ? geometry.token_stride : geometry.column_stride;
  const Index dim_stride = dims_adjacent ? FloatCells<F>::size : stride;
  const Index to_stride = keys ? packed_stride : padded_dim(dim);
  for (Index t = 0; t < tile.tokens; t += block_tokens) {
    const std::byte* const block = tile.blocks[block_of(t)].codes;
    const Index tokens = tile.tokens - t;
    for (Index d = 0; d < dim; d += block_tokens) {
      float* const square = to.cells + (keys ? d * to_stride + t : t * to_stride + d);
      alignas(cache_line) float rows[block_tokens][block_tokens];
      load_square<F>(block + d * dim_stride, stride, dims_adjacent ? tokens : dim - d,
                     dims_adjacent ? dim - d : tokens, Along ? rows[0] : square,
                     Along ? block_tokens : to_stride);
      if (Along) transpose_square(rows, square, to_stride);
    }
  }
}

/// Stored bf16 needs no rounding, and goes straight into the pairs of wide_products.hpp.
template <Side S, bool Along>
KVATTN_KERNEL void pack_bfloat_pairs(const Geometry& given, const Tile& tile,
                                     const PackedTile& packed) {
  Geometry geometry = given;  // copies, which the stores below cannot alias
  float* const to = packed.cells;
  if constexpr (Along) {  // a key's pairs are adjacent, so each is moved like one float
    geometry.dim /= 2;
    unpack_floats<F32Traits, S, Along>(geometry, tile, packed);
  } else {
    constexpr bool keys = S == Side::keys;
    const Index stride = keys ? geometry.column_stride : geometry.token_stride;
    const Index to_stride = keys ? packed_stride : padded_dim(geometry.dim);
    const Index summed = keys ? geometry.dim : block_tokens;
    const Index results = keys ? block_tokens : geometry.dim;
    for (Index t = 0; t < tile_tokens; t += block_tokens) {
      const std::byte* const block = tile.blocks[block_of(t)].codes;
      float* const start = keys ? to + t : to + t / 2 * to_stride;
      for (Index k = 0; k < summed; k += 2) {
        for (Index i = 0; i < results; i += lanes) {
          simd::store_floats(start + k / 2 * to_stride + i,
                             BFloatProducts::load(block + k * stride + 2 * i, stride));
        }
      }
    }
  }
}

/// The `i`-th unsigned code of each quad, as a float.
KVATTN_STEP Floats code_of(Ints quads, int i) {
  return simd::to_floats(simd::shift_right(quads, 8 * i) & simd::splat(0xff));
}

/// For 8-bit keys. If the packed tile has groups, its cells get the centred codes, and its scales
/// the rest.
template <class F, class Loader>
KVATTN_KERNEL void unpack_key_codes(const Geometry& given, const Tile& tile,
                                    const PackedTile& packed) {
  const Geometry keys = given;  // copies, which the stores below cannot alias
  const PackedTile to = packed;
  const Index lane_stride = Loader::lane_stride(keys.token_stride);
  const Index stride = Loader::key_stride(keys.column_stride);
  for (Index t = 0; t < tile.tokens; t += lanes) {
    const Planes block = tile.blocks[block_of(t)];
    for (Index group = 0; group < keys.groups; ++group) {
      Scaling by =
          load_centred<F>(block, group * keys.scale_group_stride + within_block(t) * scale_bytes);
      if (to.group > 0) {
        simd::store_floats(to.scales + 2 * group * tile_tokens + t, by.scale);
        simd::store_floats(to.scales + (2 * group + 1) * tile_tokens + t, by.offset);
        by = {simd::splat(1.0F), simd::zero()};
      }
      const Floats offset = simd::fma(by.scale, simd::splat(float{-F::centre}), by.offset);
      const std::byte* const first =
          block.codes + within_block(t) * lane_stride + group * keys.group_stride;
      for (Index column = 0; column < keys.columns; column += 4 * Loader::steps) {
        Ints quads[Loader::steps];
        Loader::load(first + column * stride, lane_stride, stride, quads);
        unroll<Loader::steps>([&](int step) KVATTN_LAMBDA {
          const Index d = group * keys.group + column + 4 * step;
          const Ints codes = unsigned_codes<F>(quads[step], 0);
          unroll<4>([&](int i) KVATTN_LAMBDA {
            simd::store_floats(to.cells + (d + i) * packed_stride + t,
                               simd::fma(code_of(codes, i), by.scale, offset));
          });
        });
      }
    }
  }
}

/// Dequantizes integer values. It goes through the dims in order, so what a vector writes past its
/// group is overwritten.
template <class F, class Loader>
KVATTN_KERNEL void unpack_value_codes(const Geometry& given, const Tile& tile,
                                      const PackedTile& packed) {
  const Geometry values = given;  // a copy, which the stores below cannot alias
  const Index lane_stride = Loader::lane_stride(values.column_stride);
  const Index stride = padded_dim(values.dim);
  for (Index first = 0; first < tile.tokens; first += block_tokens) {
    const Planes block = tile.blocks[block_of(first)];
    for (Index piece = 0; piece < values.groups * F::per_cell; ++piece) {  // a nibble of a group
      const Index group = piece / F::per_cell;
      float scales[block_tokens];
      float offsets[block_tokens];
      unroll<block_tokens / lanes>([&](int v) KVATTN_LAMBDA {
        Scaling by =
            load_centred<F>(block, group * values.scale_group_stride + v * lanes * scale_bytes);
        simd::store_floats(scales + v * lanes, by.scale);
        simd::store_floats(offsets + v * lanes,
                           simd::fma(by.scale, simd::splat(float{-F::centre}), by.offset));
      });
      for (Index column = 0; column < values.columns; column += lanes) {
        const std::byte* const from =
            block.codes + group * values.group_stride + column * lane_stride;
        float* const to = packed.cells + first * stride + piece * values.columns + column;
        for (Index t = 0; t < block_tokens; t += 4 * Loader::steps) {
          Ints quads[Loader::steps];
          Loader::load(from + t * values.token_stride, lane_stride, values.token_stride, quads);
          unroll<Loader::steps, 4>([&](int step, int i) KVATTN_LAMBDA {
            const Index token = t + 4 * step + i;
            const Floats code =
                code_of(unsigned_codes<F>(quads[step], static_cast<int>(piece % F::per_cell)), i);
            simd::store_floats(to + token * stride, simd::fma(code, simd::splat(scales[token]),
                                                              simd::splat(offsets[token])));
          });
        }
      }
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
