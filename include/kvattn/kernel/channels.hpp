// By-channel keys: encodes a tile, decodes a token, and folds a tile's scales into the queries.
//
// q . k = (q * scales) . codes + q . offsets. So the kernels that score a token's groups serve here
// too, given the scaled queries, a scale of 1 and an offset of 0.
#pragma once

#include <kvattn/kernel/codec.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The scales or the offsets of up to a vector of dims, one at a time.
[[gnu::noinline]] inline Floats gather_channels(const Planes* blocks, std::byte* Planes::*plane,
                                                Range dims) {
  std::byte halves[lanes * scale_bytes] = {};
  for (Index i = 0; i < lesser(lanes, dims.size()); ++i) {
    const ChannelPlace at = channel_place(dims.first + i);
    std::memcpy(halves + i * scale_bytes, blocks[at.block].*plane + at.offset, scale_bytes);
  }
  return FloatCells<Precision::f16>::load(halves);
}

/// Lanes past the last dim hold something finite.
KVATTN_INLINE Steps load_channels(const Planes* blocks, Range dims) {
  if ((dims.first & (lanes - 1)) != 0) {
    return {gather_channels(blocks, &Planes::scales, dims),
            gather_channels(blocks, &Planes::offsets, dims)};
  }
  const ChannelPlace at = channel_place(dims.first);
  return {FloatCells<Precision::f16>::load(blocks[at.block].scales + at.offset),
          FloatCells<Precision::f16>::load(blocks[at.block].offsets + at.offset)};
}

KVATTN_KERNEL inline void fold_channels(const Geometry& geometry, const Planes* blocks,
                                        const Panel& queries, Index rows, float* scaled,
                                        float* sums) {
  const Index dim = geometry.dim;
  const Index stride = queries.stride;
  const float* const unscaled = queries.rows;
  for (Index first = 0; first < rows; first += panel_rows) {
    const Index count = lesser(rows - first, panel_rows);
    Floats totals[panel_rows] = {simd::zero(), simd::zero(), simd::zero(), simd::zero()};
    for (Index d = 0; d < dim; d += lanes) {
      Steps by = load_channels(blocks, {round_down(d, lanes), dim});
      for_cells<panel_rows, 1>([&](int r, int) KVATTN_LAMBDA {
        if (r >= count) return;
        const Index at = (first + r) * stride + d;
        const Floats query = simd::load_floats(unscaled + at);
        simd::store(scaled + at, query * by.scale);
        totals[r] = simd::fma(query, by.offset, totals[r]);
      });
    }
    simd::store(sums + first, fold_rows(totals, simd::add_floats));
  }
}

inline void shift_scores(const Panel& queries, Index rows, Index tokens, const float* sums) {
  for (Index r = 0; r < rows; ++r) {
    for (Index t = 0; t < tokens; t += lanes) {
      add_to(queries.scores + r * tile_tokens + t, simd::splat(sums[r]));
    }
  }
}

template <Precision P>
class ChannelCodec {
 public:
  /// Values are rounded to f16 first, as those are that waited in the tail. So the codes do not
  /// depend on how the tokens were split among appends.
  KVATTN_KERNEL static void encode(const Geometry& layout, const Row (&from)[tile_tokens],
                                   const Planes* blocks) {
    const Geometry geometry = layout;  // a copy, which the stores below cannot alias
    for (Index column = 0; column < geometry.columns; column += lanes) {
      const CodeCells<P> cells(geometry, 0, column);
      Floats values[CodeCells<P>::per_cell][tile_tokens];
      Steps steps[CodeCells<P>::per_cell];
      for (int part = 0; part < CodeCells<P>::per_cell; ++part) {
        const Range dims = cells.dims(part);
        for (Index t = 0; t < tile_tokens; ++t) {
          values[part][t] =
              simd::from_halves(simd::to_halves(load_dims(from[t], dims.first, dims.end)));
        }
        fit(values[part], dims, blocks);
        steps[part] = load_channels(blocks, dims);
      }
      for (Index t = 0; t < tile_tokens; ++t) {
        cells.encode([&](int part) KVATTN_LAMBDA { return values[part][t]; },
                     [&](int part) KVATTN_LAMBDA { return steps[part]; },
                     codes_of(geometry, blocks, t));
      }
    }
  }

  KVATTN_KERNEL static void decode(const Geometry& layout, const Planes* blocks, Index token,
                                   const Row& to) {
    const Geometry geometry = layout;
    for (Index column = 0; column < geometry.columns; column += lanes) {
      const CodeCells<P> cells(geometry, 0, column);
      const auto steps = [&](int part)
                             KVATTN_LAMBDA { return load_channels(blocks, cells.dims(part)); };
      cells.decode(codes_of(geometry, blocks, token), steps, to);
    }
  }

 private:
  KVATTN_INLINE static std::byte* codes_of(const Geometry& geometry, const Planes* blocks,
                                           Index token) {
    return blocks[block_of(token)].codes + token_offset(geometry, within_block(token));
  }

  /// Stores the scales and offsets of a vector of dims.
  static void fit(const Floats (&values)[tile_tokens], Range dims, const Planes* blocks) {
    Floats low = values[0];
    Floats high = low;
    for (const Floats& x : values) {
      low = simd::min(low, x);
      high = simd::max(high, x);
    }
    GroupScales fitted;
    fitted.fit<P>(low, high);
    for (Index i = 0; i < lesser(lanes, dims.size()); ++i) {
      const ChannelPlace at = channel_place(dims.first + i);
      std::memcpy(blocks[at.block].scales + at.offset, &fitted.scale_bits[i], scale_bytes);
      std::memcpy(blocks[at.block].offsets + at.offset, &fitted.offset_bits[i], scale_bytes);
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
