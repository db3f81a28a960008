// Weighted sums of integer values, without dequantizing them.
//
// For each group, w . v = unit * (rounded (w * scale) . centred codes) + w . middle. The scale
// joins the weight before rounding, so a token with a large weight and a tiny value does not take
// the others' precision.
#pragma once

#include <kvattn/kernel/dot.hpp>

#include <span>
#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// Rounds a tile's weights, the same way for every arrangement.
template <Precision P>
struct RoundedWeights {
  /// Int8 weights need the offset, which carries what a token's dims have in common past the
  /// rounding. S4 has none.
  using Dot = std::conditional_t<P == Precision::u4, ByteDot, WordDot>;

  /// Each pass ends in a long chain of dependent steps, and several groups in a row overlap them.
  static constexpr Index together = 4;

  /// Makes a span for each of `count` groups, from `first` on.
  template <int R>
  KVATTN_KERNEL [[gnu::noinline]] static void round(const Geometry& geometry, const Tile& tile,
                                                    Index first, Index count, const float* weights,
                                                    Span<Dot>* spans) {
    const Index tokens = tile.tokens;
    const Index length = round_up(tokens, block_tokens);
    const Planes* const blocks = tile.blocks;
    Unrounded unrounded[together];
    for (Index g = 0; g < count; ++g) {
      const Index at = (first + g) * geometry.scale_group_stride;
      const auto weight = [&](int r, Index t) KVATTN_LAMBDA {
        return simd::load_floats(weights + r * tile_tokens + t);
      };
      const auto scaling = [&](Index block, Index t) KVATTN_LAMBDA {
        Scaling by = load_scaling<P>(blocks[block_of(block)], at + t * scale_bytes);
        if (block + block_tokens > tokens) [[unlikely]] {
          // A weight of zero would not cancel a NaN in spare memory.
          by.scale = simd::keep_first(by.scale, tokens - block - t, simd::zero());
          by.middle = simd::keep_first(by.middle, tokens - block - t, simd::zero());
        }
        return Scaling{by.scale, by.middle};
      };
      prefetch_bursts(*tile.ahead);
      // Only a format without an offset may have negative scales.
      spans[g].template measure<R, !traits(P).offset>(length, weight, scaling, unrounded[g]);
    }
    for (Index g = 0; g < count; ++g) {
      prefetch_bursts(*tile.ahead);
      spans[g].template round<R, traits(P).centre()>(length, unrounded[g]);
    }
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

  template <int R>
  KVATTN_KERNEL static void mix(const Geometry& geometry, const Tile& tile, const Panel& panel) {
    constexpr Index together = RoundedWeights<P>::together;
    for (Index first = 0; first < geometry.groups; first += together) {
      const Index count = lesser(together, geometry.groups - first);
      Span<Dot> spans[together];
      RoundedWeights<P>::template round<R>(geometry, tile, first, count, panel.scores, spans);
      add_groups<R>(geometry, tile, first, {spans, to_size(count)}, panel.rows, panel.stride);
    }
  }

 private:
  using Dot = typename RoundedWeights<P>::Dot;
  static constexpr int per_cell = traits(P).per_cell();
  /// Where byte products cannot overflow, the high nibbles are not unpacked: their sum follows from
  /// that of the whole cells, less that of the low nibbles.
  static constexpr bool whole_cells =
      std::is_same_v<Dot, ByteDot> && simd::byte_codes == simd::ByteCodes::any_unsigned;

  /// For the groups from `first` on, one for each span.
  template <int R>
  KVATTN_STEP static void add_groups(const Geometry& geometry, const Tile& tile, Index first,
                                     std::span<const Span<Dot>> spans, float* outputs,
                                     Index row_stride) {
    const Index columns = geometry.columns;
    const Index lane_stride = Reader::lane_stride(geometry.column_stride);
    const Index stride = geometry.token_stride;
    const Index tokens = tile.tokens;
    Index at = first * geometry.group_stride;
    outputs += first * geometry.group;
    for (const Span<Dot>& span : spans) {
      const auto panel = [&]<int N>(Constant<N>, Index column, auto... count) KVATTN_LAMBDA {
        IntegerSums<Dot, R, N * per_cell> sums(span);
        for_steps<N * lanes * block_tokens>(
            tile, ceil_div(tokens, block_tokens), [&](Index b) KVATTN_LAMBDA {
              multiply<N>(sums, b * block_tokens, tile.blocks[b].codes + at + column * lane_stride,
                          lane_stride, stride);
            });
        add_outputs<R, N>(sums, span, outputs + column, row_stride, columns, count...);
      };
      constexpr int most = integer_panel_width<Dot>(R) / per_cell;
      if constexpr (std::is_same_v<Reader, TiledReader>) {
        cover_with_panels<most, lesser(most, 2)>(columns, panel);
      } else {
        for_vector_panels<most>(0, columns, panel);
      }
      at += geometry.group_stride;
      outputs += per_cell * columns;
    }
  }

  /// Sums over a block, whose weights start at `first`.
  template <int N, class Sums>
  KVATTN_STEP static void multiply(Sums& sums, Index first, const std::byte* cells,
                                   Index lane_stride, Index stride) {
    for (Index token = 0; token < block_tokens; token += 4 * Reader::steps) {
      Ints quads[N][Reader::steps];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        Reader::load(cells + token * stride + n * lanes * lane_stride, lane_stride, stride,
                     quads[n]);
      });
      for_cells<Reader::steps, 1>([&](int step, int) KVATTN_LAMBDA {
        sums.add(first + token + Index{4} * step, [&](int i) KVATTN_LAMBDA {
          const Ints cells_of_lane = quads[i / per_cell][step];
          return whole_cells && i % 2 == 1 ? cells_of_lane
                                           : unsigned_codes<P>(cells_of_lane, i % per_cell);
        });
      });
    }
  }

  /// The dims of the high nibbles lie `columns` after those of the low ones. A `count`, if there is
  /// one, is the number of lanes that belong to the group.
  template <int R, int N, class Sums, class... Count>
  KVATTN_STEP static void add_outputs(const Sums& sums, const Span<Dot>& span, float* outputs,
                                      Index row_stride, Index columns, Count... count) {
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const Floats unit = simd::splat(span.unit[r]);
      const Floats middle = simd::splat(span.extra[r]);
      for_cells<N, per_cell>([&](int n, int part) KVATTN_LAMBDA {
        Floats total = sums.total(r, n * per_cell + part);
        if constexpr (whole_cells) {
          if (part == 1) total = sums.high_total(r, 2 * n + 1, 2 * n);
        }
        Floats x = simd::fma(total, unit, middle);
        if constexpr (sizeof...(count) > 0) x = simd::keep_first(x, count..., simd::zero());
        add_to(outputs + part * columns + n * lanes, x);
      });
      outputs += row_stride;
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
