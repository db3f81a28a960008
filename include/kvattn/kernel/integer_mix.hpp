// Weighted sums of integer values, without dequantizing them.
//
// For each group, w . v = unit * (rounded (w * scale) . centred codes) + w . middle. The scale
// joins the weight before rounding, so a token with a large weight and a tiny value does not take
// the others' precision.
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

  [[gnu::noinline]] static void round(const GroupScales<P>& scales, const float* weights,
                                      Index rows, Span<Dot>& span) {
    // Only a format without an offset may have negative scales.
    span.template round<traits(P).centre(), !traits(P).offset>(
        rows, [&](Index r, Index t) KVATTN_LAMBDA {
          const Floats weight = simd::load_floats(weights + r * tile_tokens + t);
          return Factors{
              weight * simd::load_floats(scales.scale + t),
              traits(P).offset ? weight * simd::load_floats(scales.middle + t) : simd::zero()};
        });
  }
};

template <Precision P, class Reader>
class IntegerMix {
 public:
  static bool fits(const Geometry& geometry) {
    // Groups this small store so exactly that int8 weights would cost more than the format does.
    if (std::is_same_v<Dot, ByteDot> && geometry.group < 8) return false;
    // Only `Tiled` leaves room for a vector to run past its group's last column.
    return geometry.arrangement == Arrangement::tiled || geometry.columns % lanes == 0;
  }

  static void mix(const Geometry& geometry, const Tile& tile, const float* weights,
                  const Matrix& outputs) {
    // Rounding ends in a long chain of dependent steps. Doing several groups in a row overlaps
    // them.
    constexpr Index together = 4;
    for (Index first = 0; first < geometry.groups; first += together) {
      const Index count = lesser(together, geometry.groups - first);
      GroupScales<P> scales[together];
      for (Index g = 0; g < count; ++g) scales[g].load(geometry, tile, first + g);
      for_row_panels(outputs.rows, [&](auto rows, Index row) KVATTN_LAMBDA {
        Span<Dot> spans[together];
        for (Index g = 0; g < count; ++g) {
          RoundedWeights<P>::round(scales[g], weights + row * tile_tokens, rows, spans[g]);
        }
        for (Index g = 0; g < count; ++g) {
          add_group<rows>(geometry, tile, first + g, spans[g], outputs.data + row * outputs.stride,
                          outputs.stride);
        }
      });
    }
  }

 private:
  using Dot = typename RoundedWeights<P>::Dot;
  static constexpr int per_cell = traits(P).per_cell();
  static constexpr int width = panel_sums / panel_rows / per_cell;

  template <int R>
  [[gnu::noinline]] static void add_group(const Geometry& geometry, const Tile& tile, Index group,
                                          const Span<Dot>& span, float* outputs, Index stride) {
    const Index rest = for_vector_panels<width>(
        0, geometry.columns, [&](auto vectors, Index column) KVATTN_LAMBDA {
          panel<R, vectors, false>(geometry, tile, group, column, span, outputs, stride);
        });
    if constexpr (std::is_same_v<Reader, TiledReader>) {
      if (rest < geometry.columns)
        panel<R, 1, true>(geometry, tile, group, rest, span, outputs, stride);
    }
  }

  template <int R, int N, bool Ragged>
  KVATTN_INLINE static void panel(const Geometry& geometry, const Tile& tile, Index group,
                                  Index column, const Span<Dot>& span, float* outputs,
                                  Index row_stride) {
    const Index lane_stride = Reader::lane_stride(geometry.column_stride);
    const Index stride = geometry.token_stride;
    const Index at = group * geometry.group_stride + column * lane_stride;
    IntegerSums<Dot, R, N * per_cell> sums(span);
    for (Index first = 0; first < tile.tokens; first += block_tokens) {
      const std::byte* const start = tile.blocks[block_of(first)].codes + at;
      keep_pace<N * lanes * block_tokens>(tile, first / block_tokens);
      for (Index token = 0; token < block_tokens; token += 4 * Reader::steps) {
        Ints quads[N][Reader::steps];
        for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
          const std::byte* const cells = start + token * stride + n * lanes * lane_stride;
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
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const Floats unit = simd::splat(span.unit[r]);
      const Floats middle = simd::splat(span.extra[r]);
      for_cells<N, per_cell>([&](int n, int part) KVATTN_LAMBDA {
        Floats x = simd::fma(sums.total(r, n * per_cell + part), unit, middle);
        if constexpr (Ragged) x = simd::keep_first(x, columns - column, simd::zero());
        add_to(outputs + r * row_stride + part * columns + n * lanes, x);
      });
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
