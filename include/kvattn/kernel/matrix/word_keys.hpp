// Packs a full tile of float keys as int16 in one go, to the same bits as `unpack_floats` and
// `MatrixWords::round_keys` do in two. A tile of floats would not stay in the first-level cache, so
// this gains an indexer's lone query a quarter of its time.
#pragma once

#include <kvattn/kernel/matrix/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

template <class F>
class WordKeys {
 public:
  static bool takes(const Geometry& keys, const Tile& tile) {
    return tile.tokens == tile_tokens && keys.dim % square_dims == 0;
  }

  /// For token-innermost keys.
  KVATTN_KERNEL static void pack_across(const Geometry& keys, const Tile& tile,
                                        const PackedTile& packed) {
    const PackedTile to = packed;  // copies, which the stores below cannot alias
    const Index stride = keys.column_stride;
    for (Index t = 0; t < tile_tokens; t += lanes) {
      const std::byte* const start = tile.blocks[block_of(t)].codes + within_block(t) * size;
      const auto load = [&](Index d) KVATTN_LAMBDA { return load_cells(F{}, start + d * stride); };
      Ints tops[4];
      find_tops(tops, to.dim, 4, [&](int i, Index d) KVATTN_LAMBDA { return load(d + i); });
      const Floats inverse = MatrixWords::scale_keys(
          to, t, simd::max(simd::max(tops[0], tops[1]), simd::max(tops[2], tops[3])));
      for (Index d = 0; d < to.dim; d += 2) {
        simd::store_floats(to.cells + d / 2 * packed_key_stride + t,
                           MatrixWords::round_pair(load(d) * inverse, load(d + 1) * inverse));
      }
    }
  }

  /// For dim-innermost keys. They are rounded first, which leaves half as much to transpose.
  KVATTN_KERNEL static void pack_along(const Tile& tile, const PackedTile& packed) {
    const PackedTile to = packed;
    const std::byte* const start = tile.blocks[0].codes;
    const Index* const offsets = tile.offsets->codes;
    const auto load = [&](Index t, Index d)
                          KVATTN_LAMBDA { return load_cells(F{}, start + offsets[t] + d * size); };
    alignas(cache_line) float inverses[tile_tokens + lanes];  // and before that, the tops
    for (Index t = 0; t < tile_tokens; t += 4) {
      Ints tops[4];
      find_tops(tops, to.dim, lanes, [&](int i, Index d) KVATTN_LAMBDA { return load(t + i, d); });
      simd::store_ints(inverses + t, reduce_rows(tops, simd::max_ints));
    }
    for (Index t = 0; t < tile_tokens; t += lanes) {
      simd::store_floats(inverses + t,
                         MatrixWords::scale_keys(to, t, simd::load_ints(inverses + t)));
    }
    for (Index t = 0; t < tile_tokens; t += block_tokens) {
      for (Index d = 0; d < to.dim; d += square_dims) {
        alignas(cache_line) float pairs[block_tokens][block_tokens];
        for (Index i = 0; i < block_tokens; ++i) {
          unroll<square_dims / lanes>([&](int v) KVATTN_LAMBDA {
            MatrixWords::store_rounded(pairs[i] + v * lanes / 2,
                                       load(t + i, d + v * lanes) * simd::splat(inverses[t + i]));
          });
        }
        transpose_square(pairs, to.cells + d / 2 * packed_key_stride + t, packed_key_stride);
      }
    }
  }

 private:
  static constexpr Index size = FloatCells<F>::size;
  static constexpr Index square_dims = 2 * block_tokens;

  /// tops[i] gets the largest magnitudes of `load(i, d)`, over every `step`th dim.
  template <class Load>
  KVATTN_STEP static void find_tops(Ints (&tops)[4], Index dim, Index step, Load load) {
    unroll<4>([&](int i) KVATTN_LAMBDA { tops[i] = simd::splat(0); });
    for (Index d = 0; d < dim; d += step) {
      unroll<4>([&](int i)
                    KVATTN_LAMBDA { tops[i] = simd::max(tops[i], simd::magnitude(load(i, d))); });
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
