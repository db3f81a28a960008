// The codec and the scores of by-channel keys: key[t][d] = codes[t][d] * scale[d] + offset[d].
//
//   scores[r][t] = sum over d of (queries[r][d] * scale[d]) * codes[t][d]
//                  + sum over d of queries[r][d] * offset[d]
//
// Each tile has its own scales and offsets, [D]; `channel_place` says where. The first term is what
// the by-token kernels compute from the scaled queries, given a scale of 1 and an offset of 0.
#pragma once

#include <kvattn/kernel/integer_score.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The scales or the offsets of up to a vector of dims, one at a time.
KVATTN_NOINLINE inline Floats gather_channels(const Planes* blocks, Plane plane, Range dims) {
  std::byte halves[lanes * scale_bytes] = {};
  for (Index i = 0; i < lesser(lanes, dims.size()); ++i) {
    const ChannelPlace at = channel_place(dims.first + i);
    std::memcpy(halves + i * scale_bytes, blocks[at.block].*plane + at.offset, scale_bytes);
  }
  return load_halves(halves);
}

/// The scales and the offsets of a vector of dims. Lanes past the last dim hold something finite.
KVATTN_INLINE Scaling load_channels(const Planes* blocks, Range dims) {
  if ((dims.first & (lanes - 1)) != 0) {
    return {gather_channels(blocks, &Planes::scales, dims),
            gather_channels(blocks, &Planes::offsets, dims)};
  }
  const ChannelPlace at = channel_place(dims.first);
  return {load_halves(blocks[at.block].scales + at.offset),
          load_halves(blocks[at.block].offsets + at.offset)};
}

/// Chooses and stores the scales and offsets of a vector of dims that range from `low` to `high`.
template <class F>
void store_channels(Floats low, Floats high, Range dims, const Planes* blocks, bool again) {
  GroupScales fitted;
  again ? fitted.nest<F>(low, high) : fitted.fit<F>(low, high);
  for (Index i = 0; i < lesser(lanes, dims.size()); ++i) {
    const ChannelPlace at = channel_place(dims.first + i);
    std::memcpy(blocks[at.block].scales + at.offset, &fitted.scale_bits[i], scale_bytes);
    std::memcpy(blocks[at.block].offsets + at.offset, &fitted.offset_bits[i], scale_bytes);
  }
}

template <class F>
class ChannelCodec {
 public:
  /// Values are rounded to f16 first, as those were that waited in the tail. So the codes do not
  /// depend on how the tokens were split among appends.
  KVATTN_KERNEL static void encode_tile(const Geometry& given, const Row* from,
                                        const Planes* blocks, bool again) {
    const Geometry geometry = given;  // a copy, which the stores below cannot alias
    for (Index column = 0; column < geometry.columns; column += lanes) {
      const CodeCells<F> cells{geometry, 0, column};
      Floats values[F::per_cell][tile_tokens];
      Scaling by[F::per_cell];
      for (int nibble = 0; nibble < F::per_cell; ++nibble) {
        const Range dims = cells.dims(nibble);
        for (Index t = 0; t < tile_tokens; ++t) {
          values[nibble][t] = simd::from_halves(simd::to_halves(load_dims(from[t], dims)));
        }
        fit(values[nibble], dims, blocks, again);
        by[nibble] = load_channels(blocks, dims);
      }
      for (Index t = 0; t < tile_tokens; ++t) {
        cells.encode([&](int nibble) KVATTN_LAMBDA { return values[nibble][t]; },
                     [&](int nibble) KVATTN_LAMBDA { return by[nibble]; },
                     token_in(geometry, blocks, t).codes);
      }
    }
  }

  KVATTN_KERNEL static void decode(const Geometry& given, const Planes* blocks, Index token,
                                   Row to) {
    const Geometry geometry = given;
    for (Index column = 0; column < geometry.columns; column += lanes) {
      const CodeCells<F> cells{geometry, 0, column};
      const auto by = [&](int nibble)
                          KVATTN_LAMBDA { return load_channels(blocks, cells.dims(nibble)); };
      cells.decode(token_in(geometry, blocks, token).codes, by, to);
    }
  }

 private:
  static void fit(const Floats (&values)[tile_tokens], Range dims, const Planes* blocks,
                  bool again) {
    Floats low = values[0];
    Floats high = low;
    for (const Floats& x : values) {
      low = simd::min(low, x);
      high = simd::max(high, x);
    }
    store_channels<F>(low, high, dims, blocks, again);
  }
};

/// Scores up to four `rows` with the `by_token` kernels. `Panel::prepared` is scratch here: first
/// what those kernels need, and then the scaled queries.
KVATTN_KERNEL KVATTN_NOINLINE inline void score_channels(const TileKernels& by_token, Index rows,
                                                         const Geometry& geometry, const Tile& tile,
                                                         const Panel& queries) {
  const Index dim = geometry.dim;
  const Panel from = queries;  // a copy, which the stores below cannot alias
  std::byte* const spare = from.prepared + set_strips * by_token.prepared_bytes(geometry);
  const Panel scaled{reinterpret_cast<float*>(spare), padded_dim(dim), from.scores, from.prepared};
  Floats sums[set_strips] = {simd::zero(), simd::zero(), simd::zero(), simd::zero()};
  for (Index d = 0; d < dim; d += lanes) {
    Scaling by = load_channels(tile.blocks, {round_down(d, lanes), dim});
    unroll<set_strips>([&](int r) KVATTN_LAMBDA {
      if (r >= rows) return;
      const Floats query = simd::load_floats(from.rows + r * from.stride + d);
      simd::store_floats(scaled.rows + r * scaled.stride + d, query * by.scale);
      sums[r] = simd::fma(query, by.offset, sums[r]);
    });
  }
  float offset_terms[lanes];
  simd::store_floats(offset_terms, reduce_rows(sums, simd::add_floats));

  // A block's scales of 1 and offsets of 0, as four halves to a word.
  constexpr std::uint64_t ones = 0x3c003c003c003c00;
  static constexpr std::uint64_t neutral[8] = {ones, ones, ones, ones};
  auto* const halves = reinterpret_cast<std::byte*>(const_cast<std::uint64_t*>(neutral));
  Planes blocks[tile_blocks];
  unroll<tile_blocks>([&](int b) KVATTN_LAMBDA {
    blocks[b] = {tile.blocks[b].codes, halves, halves + block_tokens * scale_bytes};
  });
  by_token.prepare(geometry, scaled, rows);
  by_token.panels[to_size(rows - 1)].multiply(geometry, {tile.tokens, blocks, tile.ahead}, scaled);

  for (Index r = 0; r < rows; ++r) {
    for (Index t = 0, end = tile.tokens; t < end; t += lanes) {
      add_to(from.scores + r * tile_tokens + t, simd::splat(offset_terms[r]));
    }
  }
}

template <class F, class Loader>
struct ChannelScore {
  static constexpr TileKernels by_token = IntegerScore<typename F::ByToken, Loader>::entry();

  /// The queries are rounded anew for each tile, so there is nothing to prepare.
  static constexpr TileKernels entry() {
    TileKernels kernels = by_token;
    kernels.panels = panels_of<ChannelScore, 1, 2, 3, 4>;
    kernels.prepared_bytes = [](const Geometry& geometry) {
      return by_token.prepared_bytes(geometry) + padded_dim(geometry.dim) * Index{sizeof(float)};
    };
    kernels.prepare = nullptr;
    return kernels;
  }

  template <int R>
  static void multiply(const Geometry& geometry, const Tile& tile, const Panel& queries) {
    score_channels(by_token, R, geometry, tile, queries);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
