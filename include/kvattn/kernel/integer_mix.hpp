// Weighted sums of integer values, without dequantizing them.
//
// For each group, w . v = unit * (rounded (w * scale) . centred codes) + w . middle. The scale
// joins the weight before rounding, so a token with a large weight and a tiny value does not take
// the others' precision. Weights become int16 in every format: in int8, all that are under 1/254 of
// a tile's largest would be lost, and together those can be a fifth of it.
#pragma once

#include <kvattn/kernel/span.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// A tile's weights for some groups, rounded the same way for every arrangement.
template <Precision P, int R>
class RoundedWeights {
 public:
  using Dot = WordDot<R>;

  /// Each pass ends in a long chain of dependent steps, and several spans in a row overlap them.
  /// For one row, a single span is as a rule the whole head.
  static constexpr Index most_groups = R == 1 ? span_lines : 8;

  KVATTN_KERNEL [[gnu::noinline]] RoundedWeights(const Geometry& geometry, const Tile& tile,
                                                 Range groups, const float* weights) {
    const Index tokens = tile.tokens;
    const Index count = groups.end - groups.first;
    const Index stride = geometry.scale_group_stride;
    const Planes* const blocks = tile.blocks;
    if (count < 1 || count > most_groups) __builtin_unreachable();
    Unrounded unrounded[most_groups / G];
    for (Index s = 0; s * G < count; ++s) {
      prefetch_bursts<G>(*tile.ahead);
      measure({blocks, tokens, (groups.first + s * G) * stride, stride, count - s * G}, weights,
              spans_[s], unrounded[s]);
    }
    for (Index s = 0; s * G < count; ++s) {
      prefetch_bursts<G>(*tile.ahead);
      spans_[s].template round<G * R, traits(P).centre(), /*Dithered=*/true>(
          G == 1 ? R : count - s * G, round_up(tokens, block_tokens), unrounded[s]);
    }
  }

  /// For group `i` of them.
  template <int N>
  KVATTN_STEP IntegerSums<Dot, R, N> sums(Index i) const {
    return {spans_[R == 1 ? 0 : i], i};
  }

 private:
  static constexpr int G = span_groups(R);

  /// The scales for one span. Those of its first group start `at` bytes into each block's.
  struct SpanScales {
    const Planes* blocks;
    Index tokens;
    Index at;
    Index stride;
    Index groups;  // that are left
  };

  KVATTN_STEP static void measure(SpanScales from, const float* weights, Span<Dot>& span,
                                  Unrounded& to) {
    const auto vectors = [&](Index block, Index t, auto take) KVATTN_LAMBDA {
      Floats x[R];
      for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
        x[r] = simd::load_floats(weights + r * tile_tokens + block + t);
      });
      for_cells<G, 1>([&](int g, int) KVATTN_LAMBDA {
        if (g > 0 && g >= from.groups) return;
        Scaling by = load_scaling<P>(*from.blocks, from.at + g * from.stride + t * scale_bytes);
        if (block == round_down(from.tokens, block_tokens)) [[unlikely]] {
          // A weight of zero would not cancel a NaN in spare memory.
          by.scale = simd::keep_first(by.scale, within_block(from.tokens) - t, simd::zero());
          by.middle = simd::keep_first(by.middle, within_block(from.tokens) - t, simd::zero());
        }
        for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA { take(g * R + r, x[r], by); });
      });
      if (t + lanes == block_tokens) ++from.blocks;
    };
    // Only a format without an offset may have negative scales.
    span.template measure<G * R, !traits(P).offset>(round_up(from.tokens, block_tokens), to,
                                                    vectors);
  }

  Span<Dot> spans_[most_groups / G];
};

template <Precision P, class Reader>
class IntegerMix {
 public:
  static bool fits(const Geometry& geometry) {
    // Only `Tiled` leaves room for a vector to run past its group's last column.
    return tiled || geometry.columns % lanes == 0;
  }

  template <int R>
  KVATTN_KERNEL static void mix(const Geometry& geometry, const Tile& tile, const Panel& panel) {
    using Weights = RoundedWeights<P, R>;
    constexpr int most = integer_panel_width<typename Weights::Dot>(R) / per_cell;
    for (Index first = 0; first < geometry.groups; first += Weights::most_groups) {
      const Range groups{first, lesser(first + Weights::most_groups, geometry.groups)};
      const Weights weights(geometry, tile, groups, panel.scores);
      const auto add = [&]<int N>(Constant<N>, Index column, auto... count) KVATTN_LAMBDA {
        add_columns<N, per_cell>(geometry, tile, panel, groups, weights, column, count...);
      };
      if constexpr (tiled && per_cell == 2) {
        if (geometry.group == lanes) {  // its low and its high nibbles fill one vector together
          add_columns<1, 1>(geometry, tile, panel, groups, weights, 0);
          continue;
        }
      }
      if constexpr (tiled) {
        cover_with_panels<most, 1>(geometry.columns, add);
      } else {
        for_vector_panels<most>(0, geometry.columns, add);
      }
    }
  }

 private:
  static constexpr int per_cell = traits(P).per_cell();
  static constexpr bool tiled = std::is_same_v<Reader, TiledReader>;
  /// The high nibbles are not unpacked: their sum follows from that of the whole cells, less that
  /// of the low nibbles. That needs products which take the cells as unsigned.
  static constexpr bool whole_cells =
      per_cell == 2 && simd::byte_codes != simd::ByteCodes::any_signed;

  /// N vectors of each group's cells, from `column` on, each for so many `Parts`: vectors of dims.
  /// A `count`, if there is one, is the number of lanes that belong to the group.
  template <int N, int Parts, int R, class... Count>
  KVATTN_STEP static void add_columns(const Geometry& geometry, const Tile& tile,
                                      const Panel& panel, Range groups,
                                      const RoundedWeights<P, R>& weights, Index column,
                                      Count... count) {
    const Index lane_stride = Reader::lane_stride(geometry.column_stride);
    const Index stride = geometry.token_stride;
    const Planes* const blocks = tile.blocks;
    const Index used = ceil_div(tile.tokens, block_tokens);
    for (Index group = groups.first; group < groups.end; ++group) {
      auto sums = weights.template sums<N * Parts>(group - groups.first);
      const Index at = group * geometry.group_stride + column * lane_stride;
      for_steps<N * Parts * lanes * block_tokens / per_cell>(
          tile, used, [&](Index b) KVATTN_LAMBDA {
            multiply<N, Parts>(sums, blocks[b].codes + at, lane_stride, stride);
            sums.skip(block_tokens);
          });
      add_outputs<R, N, Parts>(sums, panel.rows + group * geometry.group + column, panel.stride,
                               geometry.columns, count...);
    }
  }

  /// Sums over a block.
  template <int N, int Parts, class Sums>
  KVATTN_STEP static void multiply(Sums& sums, const std::byte* cells, Index lane_stride,
                                   Index stride) {
    // Unrolled, emulated dot products would run out of registers.
#pragma GCC unroll(simd::emulates_dots ? 1 : 4)
    for (Index token = 0; token < block_tokens; token += 4 * Reader::steps) {
      Ints quads[N][Reader::steps];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        const std::byte* const from = cells + token * stride + n * lanes * lane_stride;
        if constexpr (Parts < per_cell) {
          quads[n][0] = load_both_nibbles(from);
        } else {
          Reader::load(from, lane_stride, stride, quads[n]);
        }
      });
      for_cells<Reader::steps, 1>([&](int step, int) KVATTN_LAMBDA {
        sums.add(token + Index{4} * step, [&](int i) KVATTN_LAMBDA {
          const Ints cells_of_lane = quads[i / Parts][step];
          return whole_cells && i % 2 == 1 ? cells_of_lane
                                           : unsigned_codes<P>(cells_of_lane, i % Parts);
        });
      });
    }
  }

  /// The dims of the high nibbles lie `columns` after those of the low ones.
  template <int R, int N, int Parts, class Sums, class... Count>
  KVATTN_STEP static void add_outputs(const Sums& sums, float* outputs, Index row_stride,
                                      Index columns, Count... count) {
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const Floats unit = sums.unit(r);
      const Floats middle = sums.extra(r);
      for_cells<N, Parts>([&](int n, int part) KVATTN_LAMBDA {
        Floats total = sums.total(r, n * Parts + part);
        if constexpr (whole_cells && Parts == 2) {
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
