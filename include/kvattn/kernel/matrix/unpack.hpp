// The first step of packing a tile: from any format and arrangement, to floats in one layout.
//
//   keys:    cells[d][t], each dim `packed_key_stride` floats after the last
//   values:  cells[t][d], each token `padded_dim` floats after the last
//
// So the outer axis is the summed one, and each lane belongs to one result. Keys get zeros
// after an odd last dim. What lies past the tile's tokens, or past a value's dims, is
// garbage.
#pragma once

#include <kvattn/kernel/load/channels.hpp>
#include <kvattn/kernel/load/codes.hpp>
#include <kvattn/kernel/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The floats for each dim of packed keys. Narrow vectors take a part of those at a time, and
/// padding spreads the parts over all sets of the CPU's cache.
inline constexpr Index packed_key_stride =
    lanes == most_lanes ? tile_tokens : tile_tokens + most_lanes;

/// A tile in scratch memory, in the one layout that matrix kernels read.
struct PackedTile {
  Index dim;
  Index group;  // if not 0, integer keys keep their codes, in groups of so many dims
  Index tokens;
  float* cells;
  float* scales;  // for int16 products: [group][scale, offset][64]

  KVATTN_STEP static Index cell_bytes(Index dim) {
    return padded_dim(dim) * packed_key_stride * Index{sizeof(float)};
  }
  /// Groups have four dims or more.
  KVATTN_STEP static Index bytes(Index dim) {
    return cell_bytes(dim) + padded_dim(dim) * tile_tokens / 2 * Index{sizeof(float)};
  }
};

/// Up to 16 adjacent `cells` from each `at(r)` below `rows`, as a square of floats that is padded
/// with zeros.
template <class F, class At>
KVATTN_STEP void load_square(At at, Index rows, Index cells, float* to, Index to_stride) {
  constexpr Index size = FloatCells<F>::size;
  if (rows >= block_tokens && cells >= block_tokens) [[likely]] {
    for (Index r = 0; r < block_tokens; ++r, to += to_stride) {
      unroll<block_tokens / lanes>([&](int v) KVATTN_LAMBDA {
        simd::store_floats(to + v * lanes, load_cells(F{}, at(r) + v * lanes * size));
      });
    }
    return;
  }
  for (Index r = 0; r < block_tokens; ++r, to += to_stride) {
    for (Index i = 0; i < block_tokens; i += lanes) {
      const Index n = r < rows ? lesser(cells - i, lanes) : 0;
      simd::store_floats(to + i, n > 0 ? load_cells(F{}, at(r) + i * size, n) : simd::zero());
    }
  }
}

KVATTN_STEP void transpose_square(const float (&from)[block_tokens][block_tokens], float* to,
                                  Index stride) {
  unroll<block_tokens / lanes, block_tokens / 4>([&](int v, int four) KVATTN_LAMBDA {
    Ints columns[4];
    simd::load_transposed(
        simd::strided(reinterpret_cast<const std::byte*>(from[v * lanes] + 4 * four),
                      sizeof from[0]),
        columns);
    unroll<4>([&](int i) KVATTN_LAMBDA {
      simd::store_ints(to + (4 * four + i) * stride + v * lanes, columns[i]);
    });
  });
}

/// `Along` says that adjacent cells belong to one result, so that they must be transposed.
template <class F, Side S, bool Along>
KVATTN_KERNEL void unpack_floats(const Geometry& geometry, const Tile& given,
                                 const PackedTile& to) {
  constexpr bool keys = S == Side::keys;
  constexpr bool dims_adjacent = keys == Along;
  const Tile tile = given;  // copies, which the stores below cannot alias
  const Index dim = geometry.dim;
  const Index stride = geometry.column_stride;
  const Index to_stride = keys ? packed_key_stride : padded_dim(dim);
  const auto unpack_square = [&](Index t, Index d) KVATTN_LAMBDA {
    float* const square = to.cells + (keys ? d * to_stride + t : t * to_stride + d);
    alignas(cache_line) float rows[block_tokens][block_tokens];
    float* const loaded = Along ? rows[0] : square;
    const Index loaded_stride = Along ? block_tokens : to_stride;
    if constexpr (dims_adjacent) {
      const std::byte* const start = tile.blocks[0].codes + d * FloatCells<F>::size;
      load_square<F>([&](Index i) KVATTN_LAMBDA { return start + tile.offsets->codes[t + i]; },
                     tile.tokens - t, dim - d, loaded, loaded_stride);
    } else {
      const std::byte* const start = tile.blocks[block_of(t)].codes + d * stride;
      load_square<F>([&](Index i) KVATTN_LAMBDA { return start + i * stride; }, dim - d,
                     tile.tokens - t, loaded, loaded_stride);
    }
    if (Along) transpose_square(rows, square, to_stride);
  };
  for (Index t = 0; t < tile.tokens; t += block_tokens) {
    for (Index d = 0; d < dim; d += block_tokens) unpack_square(t, d);
  }
}

/// Pairs `count` 16-bit cells from two places.
KVATTN_STEP void pair_cells(const std::byte* first, const std::byte* second, Index count,
                            float* to) {
  for (Index i = 0; i < count; i += lanes) {
    simd::store_floats(to + i, BFloatProducts::load(first + 2 * i, second + 2 * i));
  }
}

/// Stored bf16 needs no rounding, and goes straight into the pairs of products.hpp. It takes only a
/// full tile whose head size is a multiple of 16.
template <Side S, bool Along>
KVATTN_KERNEL void pack_bfloat_pairs(const Geometry& given, const Tile& tile,
                                     const PackedTile& packed) {
  Geometry geometry = given;  // copies, which the stores below cannot alias
  float* const to = packed.cells;
  if constexpr (Along) {  // a key's pairs are adjacent, so each is moved like one float
    geometry.dim /= 2;
    unpack_floats<F32Traits, S, Along>(geometry, tile, packed);
  } else if constexpr (S == Side::keys) {
    const Index stride = geometry.column_stride;
    for (Index t = 0; t < tile_tokens; t += block_tokens) {
      const std::byte* const block = tile.blocks[block_of(t)].codes;
      for (Index d = 0; d < geometry.dim; d += 2) {
        pair_cells(block + d * stride, block + (d + 1) * stride, block_tokens,
                   to + d / 2 * packed_key_stride + t);
      }
    }
  } else {
    for (Index t = 0; t < tile_tokens; t += 2) {
      const std::byte* const start = tile.blocks[0].codes;
      pair_cells(start + tile.offsets->codes[t], start + tile.offsets->codes[t + 1], geometry.dim,
                 to + t / 2 * padded_dim(geometry.dim));
    }
  }
}

/// The `i`-th unsigned code of each quad.
KVATTN_STEP Ints code_of(Ints quads, int i) {
  return simd::shift_right(quads, 8 * i) & simd::splat(0xff);
}

/// Calls `use(d, quads)` with the unsigned codes of each four dims of a group, for the vector of
/// keys from `t` on.
template <class F, class Loader, class Use>
KVATTN_STEP void for_key_quads(const Geometry& keys, const Tile& tile, Index t, Index group,
                               Use use) {
  const Loader loader(keys);
  const std::byte* const start = Loader::codes_of(tile, block_of(t)) + group * keys.group_stride;
  for (Index column = 0; column < keys.columns; column += 4 * Loader::steps) {
    Ints quads[Loader::steps];
    loader.load(start + column * loader.column_stride(),
                tile.offsets->codes + round_down(t, block_tokens), within_block(t), quads);
    unroll<Loader::steps, F::per_cell>([&](int step, int nibble) KVATTN_LAMBDA {
      use(group * keys.group + nibble * keys.columns + column + 4 * step,
          unsigned_codes<F>(quads[step], nibble));
    });
  }
}

/// For keys that have scales by token. If the packed tile has groups, it is complete after this:
/// its cells get pairs of the centred codes as int16, and its scales the rest. With `OffsetsApart`,
/// the cells lack the offsets of the centre codes, which go to its scales as [group][64].
template <class F, class Loader, bool OffsetsApart>
KVATTN_KERNEL void unpack_key_codes(const Geometry& given, const Tile& tile,
                                    const PackedTile& packed) {
  const Geometry keys = given;  // copies, which the stores below cannot alias
  const PackedTile to = packed;
  for (Index t = 0; t < tile.tokens; t += lanes) {
    const Planes block = tile.blocks[block_of(t)];
    for (Index group = 0; group < keys.groups; ++group) {
      Scaling by =
          load_centred<F>(block, group * keys.scale_group_stride + within_block(t) * scale_bytes);
      if (to.group > 0) {
        simd::store_floats(to.scales + 2 * group * tile_tokens + t, by.scale);
        simd::store_floats(to.scales + (2 * group + 1) * tile_tokens + t, by.offset);
      }
      if (OffsetsApart) {
        simd::store_floats(to.scales + group * tile_tokens + t, by.offset);
        by.offset = simd::zero();
      }
      const Floats offset = simd::fma(by.scale, simd::splat(float{-F::centre}), by.offset);
      const auto store = [&](Index d, Ints codes) KVATTN_LAMBDA {
        if (to.group > 0) {
          return unroll<2>([&](int k) KVATTN_LAMBDA {
            const Ints pair =
                code_of(codes, 2 * k) | simd::shift_left(code_of(codes, 2 * k + 1), 16);
            const Ints centred = simd::add_words(
                pair, simd::splat(0x10000 - F::centre) | simd::splat(-F::centre * 0x10000));
            simd::store_ints(to.cells + (d / 2 + k) * packed_key_stride + t, centred);
          });
        }
        unroll<4>([&](int i) KVATTN_LAMBDA {
          simd::store_floats(to.cells + (d + i) * packed_key_stride + t,
                             simd::fma(simd::to_floats(code_of(codes, i)), by.scale, offset));
        });
      };
      for_key_quads<F, Loader>(keys, tile, t, group, store);
    }
  }
}

/// Dequantizes by-channel keys. With `OffsetsApart`, those go to the tile's scales as [dim].
template <class F, class Loader, bool OffsetsApart>
KVATTN_KERNEL void unpack_channel_codes(const Geometry& given, const Tile& tile,
                                        const PackedTile& packed) {
  const Geometry keys = given;  // copies, which the stores below cannot alias
  const PackedTile to = packed;
  float* const scales = to.scales + padded_dim(keys.dim);
  float* const offsets = scales + padded_dim(keys.dim);
  for (Index d = 0; d < keys.dim; d += lanes) {
    const Scaling by = load_channels(tile.blocks, {d, keys.dim});
    const Floats centre = by.scale * simd::splat(float{F::centre});
    if (OffsetsApart) simd::store_floats(to.scales + d, by.offset + centre);
    simd::store_floats(scales + d, by.scale);
    simd::store_floats(offsets + d, OffsetsApart ? simd::zero() - centre : by.offset);
  }
  for (Index t = 0; t < tile.tokens; t += lanes) {
    for_key_quads<F, Loader>(keys, tile, t, 0, [&](Index d, Ints codes) KVATTN_LAMBDA {
      unroll<4>([&](int i) KVATTN_LAMBDA {
        simd::store_floats(to.cells + (d + i) * packed_key_stride + t,
                           simd::fma(simd::to_floats(code_of(codes, i)), simd::splat(scales[d + i]),
                                     simd::splat(offsets[d + i])));
      });
    });
  }
}

/// Dequantizes integer values. It goes through the dims in order, so what a vector writes past its
/// group is overwritten.
template <class F, class Loader>
KVATTN_KERNEL void unpack_value_codes(const Geometry& given, const Tile& tile,
                                      const PackedTile& packed) {
  const Geometry values = given;  // a copy, which the stores below cannot alias
  const Loader loader(values);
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
        const std::byte* const from = Loader::codes_of(tile, block_of(first)) +
                                      group * values.group_stride + column * loader.column_stride();
        float* const to = packed.cells + first * stride + piece * values.columns + column;
        for (Index t = 0; t < block_tokens; t += 4 * Loader::steps) {
          Ints quads[Loader::steps];
          loader.load(from, tile.offsets->codes + first, t, quads);
          unroll<Loader::steps, 4>([&](int step, int i) KVATTN_LAMBDA {
            const Index token = t + 4 * step + i;
            const Floats code = simd::to_floats(
                code_of(unsigned_codes<F>(quads[step], static_cast<int>(piece % F::per_cell)), i));
            simd::store_floats(to + token * stride, simd::fma(code, simd::splat(scales[token]),
                                                              simd::splat(offsets[token])));
          });
        }
      }
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
