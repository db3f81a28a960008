// Scores from integer keys, without dequantizing them.
//
// For each group, q . k = scale * unit * (rounded q . centred codes) + middle * sum(q). Only the
// first term is rounded, so a bias in the keys costs no accuracy.
#pragma once

#include <kvattn/kernel/codes.hpp>
#include <kvattn/kernel/dot.hpp>

#include <new>
#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// Rounds the queries, the same way for every arrangement.
template <Precision P>
class RoundedQueries {
 public:
  /// An int8 query would cost 8-bit keys their accuracy when a few of its channels are large.
  using Dot = std::conditional_t<traits(P).bits == 8, WordDot, ByteDot>;

  static constexpr int per_cell = traits(P).per_cell();

  /// A span covers this many columns of a group. Its factors are those of the low nibbles, then
  /// those of the high ones.
  static constexpr Index span_columns = span_length / per_cell;

  static Index bytes(const Geometry& geometry, Index rows) {
    const Index spans = geometry.groups * ceil_div(geometry.columns, span_columns);
    return spans * ceil_div(rows, panel_rows) * Index{sizeof(Span<Dot>)};
  }

  /// The spans lie as [group][span within the group][panel of rows].
  static void prepare(const Geometry& geometry, const Queries& queries) {
    auto* span = reinterpret_cast<Span<Dot>*>(queries.rounded);
    const Matrix& values = queries.values;
    for (Index group = 0; group < geometry.groups; ++group) {
      for (Index column = 0; column < geometry.columns; column += span_columns) {
        for (Index row = 0; row < values.rows; row += panel_rows) {
          round_span(values.data + row * values.stride + group * geometry.group + column,
                     lesser(values.rows - row, panel_rows), values.stride, geometry.columns,
                     lesser(geometry.columns - column, span_columns), *new (span++) Span<Dot>);
        }
      }
    }
  }

 private:
  static void round_span(const float* queries, Index rows, Index row_stride, Index part_stride,
                         Index columns, Span<Dot>& span) {
    span.template round<traits(P).centre(), true>(rows, [&](Index r, Index i) KVATTN_LAMBDA {
      const Index column = lesser(i % span_columns, columns);
      const float* const from = queries + r * row_stride + i / span_columns * part_stride + column;
      const Floats x = simd::keep_first(simd::load_floats(from), columns - column, simd::zero());
      return Factors{x, x};
    });
  }
};

template <Precision P, class Reader>
class IntegerScore {
 public:
  static bool fits(const Geometry& geometry) { return geometry.columns % (4 * Reader::steps) == 0; }

  static void score(const Geometry& geometry, const Tile& tile, const Queries& queries,
                    float* scores) {
    const auto* span = reinterpret_cast<const Span<Dot>*>(queries.rounded);
    for (Index i = 0; i < queries.values.rows * tile_tokens; i += tile_tokens) {
      for_cells<1, tile_tokens / lanes>(
          [&](int, int v) KVATTN_LAMBDA { simd::store(scores + i + v * lanes, simd::zero()); });
    }
    for (Index group = 0; group < geometry.groups; ++group) {
      GroupScales<P> scales;
      scales.load(geometry, tile, group);
      for (Index first = 0; first < geometry.columns; first += Rounded::span_columns) {
        const Index at = group * geometry.group_stride + first * geometry.column_stride;
        const Index columns = lesser(geometry.columns - first, Rounded::span_columns);
        for_row_panels(queries.values.rows, [&](auto rows, Index row) KVATTN_LAMBDA {
          add_span<rows>(geometry, tile, {at, columns, *span++, scales},
                         scores + row * tile_tokens);
        });
      }
    }
  }

 private:
  using Rounded = RoundedQueries<P>;
  using Dot = typename Rounded::Dot;
  static constexpr int width = panel_sums / panel_rows;
  static constexpr int per_block = block_tokens / lanes;

  /// A span, and the keys' columns that it meets.
  struct Operands {
    Index at;  // bytes into each token
    Index columns;
    const Span<Dot>& span;
    const GroupScales<P>& scales;
  };

  template <int R>
  [[gnu::noinline]] static void add_span(const Geometry& geometry, const Tile& tile,
                                         const Operands& operands, float* scores) {
    const Index end = round_up(tile.tokens, block_tokens);
    const Operands in = operands;
    for_vector_panels<width, lesser(width, per_block)>(
        0, end, [&](auto vectors, Index token) KVATTN_LAMBDA {
          IntegerSums<Dot, R, vectors> sums(in.span);
          multiply(sums, geometry, tile, token, in.at, in.columns);
          Floats scale[vectors];
          Floats middle[vectors];
          for_cells<1, vectors>([&](int, int n) KVATTN_LAMBDA {
            scale[n] = simd::load_floats(in.scales.scale + token + n * lanes);
            if (traits(P).offset)
              middle[n] = simd::load_floats(in.scales.middle + token + n * lanes);
          });
          for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
            const Floats unit = simd::splat(in.span.unit[r]);
            const Floats query_sum = simd::splat(in.span.extra[r]);
            for_cells<1, vectors>([&](int, int n) KVATTN_LAMBDA {
              float* const score = scores + r * tile_tokens + token + n * lanes;
              Floats sum = simd::load_floats(score);
              if (traits(P).offset) sum = simd::fma(middle[n], query_sum, sum);
              simd::store(score, simd::fma(sums.total(r, n), scale[n] * unit, sum));
            });
          });
        });
  }

  /// Sums over the `columns` that start `at` bytes into each token.
  template <int R, int N>
  KVATTN_INLINE static void multiply(IntegerSums<Dot, R, N>& sums, const Geometry& geometry,
                                     const Tile& tile, Index token, Index at, Index columns) {
    const Index lane_stride = Reader::lane_stride(geometry.token_stride);
    const Index stride = geometry.column_stride;
    if (N < per_block) at += within_block(token) * lane_stride;
    const std::byte* cells[N];
    for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
      cells[n] = tile.blocks[block_of(token) + to_size(n / per_block)].codes + at +
                 n % per_block * lanes * lane_stride;
    });
    constexpr Index run = 4 * Reader::steps;
    for_steps<N * lanes * run>(tile, ceil_div(columns, run), [&](Index i) KVATTN_LAMBDA {
      const Index column = i * run;
      Ints quads[N][Reader::steps];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        Reader::load(cells[n] + column * stride, lane_stride, stride, quads[n]);
      });
      for_cells<Reader::steps, Rounded::per_cell>([&](int step, int part) KVATTN_LAMBDA {
        sums.add(part * Rounded::span_columns + column + Index{4} * step,
                 [&](int n) KVATTN_LAMBDA { return unsigned_codes<P>(quads[n][step], part); });
      });
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
