// Packs a tile of f16 keys as int16, without a tile of floats in between. That would not stay in
// the first-level cache, and would cost an indexer's lone query a quarter of its time. The squares
// of f16 numbers fit in floats, so their lengths take one pass.
#pragma once

#include <kvattn/kernel/matrix/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class WordKeys {
 public:
  static bool takes(const Geometry& keys) { return keys.dim % square_dims == 0; }

  /// For token-innermost keys.
  KVATTN_KERNEL static void pack_across(const Geometry& keys, const Tile& tile,
                                        const PackedTile& packed) {
    const PackedTile to = packed;  // copies, which the stores below cannot alias
    const Index stride = keys.column_stride;
    const auto pack = [&](Constant<1>, Index t, auto... count) KVATTN_LAMBDA {
      const std::byte* const start = tile.blocks[block_of(t)].codes + within_block(t) * size;
      const auto load = [&](Index d) KVATTN_LAMBDA {
        return load_cells(F16Traits{}, start + d * stride, count...);
      };
      Floats sums[4];
      add_squares(sums, to.dim, 4, [&](int i, Index d) KVATTN_LAMBDA { return load(d + i); });
      const Floats inverse = scale(to, t, (sums[0] + sums[1]) + (sums[2] + sums[3]));
      for (Index d = 0; d < to.dim; d += 2) {
        simd::store_floats(to.cells + d / 2 * packed_key_stride + t,
                           MatrixWords::round_pair(load(d) * inverse, load(d + 1) * inverse));
      }
    };
    for_all_vectors<1, 1>(to.tokens, pack);
  }

  /// For dim-innermost keys. They are rounded first, which leaves half as much to transpose.
  KVATTN_KERNEL static void pack_along(const Tile& tile, const PackedTile& packed) {
    const PackedTile to = packed;
    const Index end = round_up(to.tokens, block_tokens);
    const std::byte* starts[tile_tokens];  // past the last token, that one again
    for (Index t = 0; t < end; ++t) starts[t] = tile.codes_of(lesser(t, to.tokens - 1));
    const auto load = [&](Index t, Index d)
                          KVATTN_LAMBDA { return load_cells(F16Traits{}, starts[t] + d * size); };
    alignas(cache_line) float squares[tile_tokens + lanes];
    alignas(cache_line) float inverses[tile_tokens];
    for (Index t = 0; t < end; t += 4) {
      Floats sums[4];
      add_squares(sums, to.dim, lanes,
                  [&](int i, Index d) KVATTN_LAMBDA { return load(t + i, d); });
      simd::store_floats(squares + t, reduce_rows(sums, simd::add_floats));
    }
    for (Index t = 0; t < end; t += lanes) {
      simd::store_floats(inverses + t, scale(to, t, simd::load_floats(squares + t)));
    }
    for (Index t = 0; t < end; t += block_tokens) {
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
  static constexpr Index size = sizeof(Half);
  static constexpr Index square_dims = 2 * block_tokens;

  /// sums[i] gets the squares of `load(i, d)`, over every `step`th dim.
  template <class Load>
  KVATTN_STEP static void add_squares(Floats (&sums)[4], Index dim, Index step, Load load) {
    unroll<4>([&](int i) KVATTN_LAMBDA { sums[i] = simd::zero(); });
    for (Index d = 0; d < dim; d += step) {
      unroll<4>([&](int i) KVATTN_LAMBDA {
        const Floats x = load(i, d);
        sums[i] = simd::fma(x, x, sums[i]);
      });
    }
  }

  KVATTN_STEP static Floats scale(const PackedTile& keys, Index t, Floats squares) {
    return MatrixWords::scale_keys(keys, t, simd::sqrt(squares));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
