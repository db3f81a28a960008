// Weighted sums of integer values, without dequantizing them.
//
// For each group, w . v = unit * (rounded (w * scale) . centred codes) + w . middle. The scale joins
// the weight before rounding, so a token with a large weight and a tiny value does not take the
// others' precision.
#pragma once

#include <kvattn/kernel/codes.hpp>
#include <kvattn/kernel/dot.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// Rounds a tile's weights for one group, the same way for every arrangement.
template <Precision P>
struct RoundedWeights {
  /// Int8 weights need the offset, which carries what a token's dims have in common past the
  /// rounding. S4 has none.
  using Dot = std::conditional_t<P == Precision::u4, ByteDot, WordDot>;

  template <int R>
  [[gnu::noinline]] static void round(const Geometry& geometry, const Tile& tile, Index group,
                                      const float* weights, Span<Dot>& span) {
    alignas(cache_line) float products[R][span_length];
    Floats sums[4] = {simd::zero(), simd::zero(), simd::zero(), simd::zero()};
    Index token = 0;
    for (; token < tile.tokens; token += lanes) {
      GroupScales values = load_scales<P>(geometry, tile, token, group);
      if (token + lanes > tile.tokens) [[unlikely]] {
        values.scale = simd::keep_first(values.scale, tile.tokens - token, simd::zero());
        values.middle = simd::keep_first(values.middle, tile.tokens - token, simd::zero());
      }
      for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
        const Floats weight = simd::load_floats(weights + r * tile_tokens + token);
        simd::store(products[r] + token, weight * values.scale);
        if (traits(P).offset) sums[r] = simd::fma(weight, values.middle, sums[r]);
      });
    }
    for (; token < tile_tokens; token += lanes) {
      for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA { simd::store(products[r] + token, simd::zero()); });
    }
    const Ints bits[4] = {simd::as_ints(sums[0]), simd::as_ints(sums[1]), simd::as_ints(sums[2]),
                          simd::as_ints(sums[3])};
    simd::store(span.extra, simd::as_floats(simd::fold(bits, simd::add_floats)));
    span.template round<R, traits(P).centre()>(products);
  }
};

template <Precision P, class Reader>
class IntegerMix {
 public:
  /// Only `Tiled` leaves room for a vector to run past its group's last column.
  static bool fits(const Geometry& geometry) {
    return geometry.arrangement == Arrangement::tiled || geometry.columns % lanes == 0;
  }

  static void mix(const Geometry& geometry, const Tile& tile, const float* weights,
                  const Matrix& outputs) {
    for_row_panels(outputs.rows, [&](auto rows, Index row) {
      mix_rows<rows>(geometry, tile, weights + row * tile_tokens,
                     outputs.data + row * outputs.stride, outputs.stride);
    });
  }

 private:
  using Dot = typename RoundedWeights<P>::Dot;
  static constexpr int per_cell = traits(P).per_cell();
  static constexpr int width = panel_sums / panel_rows / per_cell;

  template <int R>
  static void mix_rows(const Geometry& geometry, const Tile& tile, const float* weights,
                       float* outputs, Index stride) {
    // Rounding ends in a long chain of dependent steps. Staying a group ahead hides it.
    Span<Dot> spans[2];
    RoundedWeights<P>::template round<R>(geometry, tile, 0, weights, spans[0]);
    for (Index group = 0; group < geometry.groups; ++group) {
      if (group + 1 < geometry.groups) {
        RoundedWeights<P>::template round<R>(geometry, tile, group + 1, weights, spans[~group & 1]);
      }
      for_vector_panels<width>(0, round_up(geometry.columns, lanes), [&](auto vectors, Index column) {
        panel<R, vectors>(geometry, tile, group, column, spans[group & 1], outputs, stride);
      });
    }
  }

  template <int R, int N>
  KVATTN_INLINE static void panel(const Geometry& geometry, const Tile& tile, Index group,
                                  Index column, const Span<Dot>& span, float* outputs,
                                  Index row_stride) {
    const Index lane_stride = Reader::lane_stride(geometry.column_stride);
    const Index stride = geometry.token_stride;
    const Index at = group * geometry.group_stride + column * lane_stride;
    IntegerSums<Dot, R, N * per_cell> sums(span);
    for (Index first = 0; first < tile.tokens; first += block_tokens) {
      const std::byte* const start = tile.blocks[block_of(first)].codes + at;
      const Index ahead = tile.codes_ahead[block_of(first)];
      for (Index token = 0; token < block_tokens; token += 4 * Reader::steps) {
        Ints quads[N][Reader::steps];
        for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
          const std::byte* const cells = start + token * stride + n * lanes * lane_stride;
          if (starts_lines<Reader>(n)) Reader::prefetch(cells, lane_stride, stride, ahead);
          Reader::load(cells, lane_stride, stride, quads[n]);
        });
        for_cells<Reader::steps, 1>([&](int step, int) KVATTN_LAMBDA {
          sums.add(first + token + Index{4} * step, [&](int i) KVATTN_LAMBDA {
            return unsigned_codes<P>(quads[i / per_cell][step], i % per_cell);
          });
        });
      }
    }
    const Index columns = geometry.columns;
    outputs += group * geometry.group + column;
    for_cells<N * per_cell, R>([&](int i, int r) KVATTN_LAMBDA {
      const Index first = i / per_cell * lanes;
      Floats x = simd::fma(sums.total(r, i), simd::splat(span.unit[r]), simd::splat(span.extra[r]));
      if (i / per_cell == N - 1 && column + N * lanes > columns) [[unlikely]] {
        x = simd::keep_first(x, columns - column - first, simd::zero());
      }
      add_to(outputs + r * row_stride + i % per_cell * columns + first, x);
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
