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

  static Index spans_per_panel(const Geometry& geometry) {
    return geometry.groups * ceil_div(geometry.columns, span_columns);
  }

  static Index bytes(const Geometry& geometry, Index rows) {
    return ceil_div(rows, panel_rows) * spans_per_panel(geometry) * Index{sizeof(Span<Dot>)};
  }

  static void prepare(const Geometry& geometry, const Queries& queries) {
    auto* span = reinterpret_cast<Span<Dot>*>(queries.rounded);
    for_row_panels(queries.values.rows, [&](auto rows, Index row) {
      for (Index group = 0; group < geometry.groups; ++group) {
        const float* const start =
            queries.values.data + row * queries.values.stride + group * geometry.group;
        for (Index column = 0; column < geometry.columns; column += span_columns) {
          round_span<rows>(start + column, queries.values.stride, geometry.columns,
                           lesser(geometry.columns - column, span_columns), *new (span++) Span<Dot>);
        }
      }
    });
  }

 private:
  template <int R>
  static void round_span(const float* queries, Index row_stride, Index part_stride, Index columns,
                         Span<Dot>& span) {
    alignas(cache_line) float values[R][span_length];
    Ints sums[4] = {};
    for (int r = 0; r < R; ++r) {
      Floats sum = simd::zero();
      for (Index i = 0; i < span_length; i += lanes) {
        const Index column = i % span_columns;
        Floats x = simd::zero();
        if (column < columns) {
          const float* const from = queries + r * row_stride + i / span_columns * part_stride;
          x = simd::keep_first(simd::load_floats(from + column), columns - column, x);
        }
        simd::store(values[r] + i, x);
        sum = sum + x;
      }
      sums[r] = simd::as_ints(sum);
    }
    simd::store(span.extra, simd::as_floats(simd::fold(sums, simd::add_floats)));
    span.template round<R, traits(P).centre()>(values);
  }
};

template <Precision P, class Reader>
class IntegerScore {
 public:
  static bool fits(const Geometry& geometry) { return geometry.columns % (4 * Reader::steps) == 0; }

  static void score(const Geometry& geometry, const Tile& tile, const Queries& queries,
                    float* scores) {
    const auto* spans = reinterpret_cast<const Span<Dot>*>(queries.rounded);
    const Index end = round_up(tile.tokens, block_tokens);
    for_row_panels(queries.values.rows, [&](auto rows, Index row) {
      for_vector_panels<width, lesser(width, per_block)>(0, end, [&](auto vectors, Index token) {
        panel<rows, vectors>(geometry, tile, token, spans, scores + row * tile_tokens + token);
      });
      spans += Rounded::spans_per_panel(geometry);
    });
  }

 private:
  using Rounded = RoundedQueries<P>;
  using Dot = typename Rounded::Dot;
  static constexpr int width = panel_sums / panel_rows;
  static constexpr int per_block = block_tokens / lanes;

  template <int R, int N>
  static void panel(const Geometry& geometry, const Tile& tile, Index token, const Span<Dot>* span,
                    float* scores) {
    Floats totals[R][N];
    for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA { totals[r][n] = simd::zero(); });
    for (Index group = 0; group < geometry.groups; ++group) {
      for (Index first = 0; first < geometry.columns; first += Rounded::span_columns, ++span) {
        IntegerSums<Dot, R, N> sums(*span);
        multiply(sums, geometry, tile, token,
                 group * geometry.group_stride + first * geometry.column_stride,
                 lesser(geometry.columns - first, Rounded::span_columns));
        KVATTN_UNROLL
        for (int n = 0; n < N; ++n) {
          const GroupScales keys = load_scales<P>(geometry, tile, token + n * lanes, group);
          for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
            Floats& total = totals[r][n];
            total = simd::fma(sums.total(r, n), keys.scale * simd::splat(span->unit[r]), total);
            if (traits(P).offset) total = simd::fma(keys.middle, simd::splat(span->extra[r]), total);
          });
        }
      }
    }
    for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA {
      simd::store(scores + r * tile_tokens + n * lanes, totals[r][n]);
    });
  }

  /// Sums over the `columns` that start `at` bytes into each token.
  template <int R, int N>
  KVATTN_INLINE static void multiply(IntegerSums<Dot, R, N>& sums, const Geometry& geometry,
                                     const Tile& tile, Index token, Index at, Index columns) {
    const Index lane_stride = Reader::lane_stride(geometry.token_stride);
    const Index stride = geometry.column_stride;
    at += within_block(token) * lane_stride;
    for (Index column = 0; column < columns; column += 4 * Reader::steps) {
      Ints quads[N][Reader::steps];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        const std::size_t block = block_of(token) + to_size(n / per_block);
        const std::byte* const cells =
            tile.blocks[block].codes + at + column * stride + n % per_block * lanes * lane_stride;
        if (starts_lines<Reader>(n % per_block)) {
          Reader::prefetch(cells, lane_stride, stride, tile.codes_ahead[block]);
        }
        Reader::load(cells, lane_stride, stride, quads[n]);
      });
      for_cells<Reader::steps, Rounded::per_cell>([&](int step, int part) KVATTN_LAMBDA {
        sums.add(part * Rounded::span_columns + column + Index{4} * step,
                 [&](int n) KVATTN_LAMBDA { return unsigned_codes<P>(quads[n][step], part); });
      });
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
