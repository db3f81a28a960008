// Scores from integer keys, without dequantizing them.
//
// For each group, q . k = scale * unit * (rounded q . centred codes) + middle * sum(q). Only the
// first term is rounded, so a bias in the keys costs no accuracy.
#pragma once

#include <kvattn/kernel/span.hpp>

#include <new>
#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// An int8 query would cost 8-bit keys their accuracy when a few of its channels are large.
template <Precision P, int R>
using QueryDot = std::conditional_t<traits(P).bits == 8, WordDot<R>, ByteDot>;

/// The queries' factors for some of one group's columns.
template <class Dot>
struct QueryPiece {
  const Span<Dot>* span;
  Index line;  // of the first row
  Index columns;
  Index high_factors;  // where those of the high nibbles start
  Index cells_at;      // bytes into a block's codes
  Index scales_at;
  bool last = false;
};

/// Rounds the queries, the same way for every arrangement. It leaves a list of pieces, and after it
/// the spans that they refer to.
template <Precision P, class Dot>
class RoundedQueries {
 public:
  using Entry = QueryPiece<Dot>;

  static Index bytes(const Geometry& geometry) {
    return list_bytes(geometry) + most_pieces(geometry) * Index{sizeof(Span<Dot>)};
  }

  KVATTN_KERNEL [[gnu::noinline]] static void prepare(const Geometry& geometry, const Panel& panel,
                                                      Index rows) {
    Next next{reinterpret_cast<Entry*>(panel.rounded),
              reinterpret_cast<Span<Dot>*>(panel.rounded + list_bytes(geometry))};
    for (Index group = 0; group < geometry.groups; group += span_groups(rows)) {
      const Index groups = lesser(span_groups(rows), geometry.groups - group);
      for (Index first = 0; first < geometry.columns; first += span_columns) {
        const Source source{panel.rows + group * geometry.group + first,
                            rows == 1 ? geometry.group : panel.stride, groups * rows,
                            lesser(geometry.columns - first, span_columns), geometry.columns};
        add_terms(source, rows, next, [&](const Span<Dot>& span, Index g) {
          const Index cells = (group + g) * geometry.group_stride + first * geometry.column_stride;
          const Index scales = (group + g) * geometry.scale_group_stride;
          return Entry{&span, g, source.columns, source.high_factors(), cells, scales};
        });
      }
    }
    next.piece[-1].last = true;
  }

 private:
  static constexpr int per_cell = traits(P).per_cell();
  static constexpr Index span_columns = span_length / per_cell;
  static constexpr bool refines = std::is_same_v<Dot, ByteDot>;

  static Index most_pieces(const Geometry& geometry) {
    return (refines ? 2 : 1) * geometry.groups * ceil_div(geometry.columns, span_columns);
  }
  static Index list_bytes(const Geometry& geometry) {
    return round_up(most_pieces(geometry) * Index{sizeof(Entry)}, cache_line);
  }

  /// The lines of a span.
  struct Source {
    const float* queries;
    Index stride;
    Index lines;
    Index columns;
    Index high_dims;  // from the dims of the low nibbles to those of the high ones

    KVATTN_STEP Index high_factors() const { return round_up(columns, lanes); }
    KVATTN_STEP Index length() const { return round_up(per_cell * high_factors(), block_tokens); }
  };

  struct Next {
    Entry* piece;
    Span<Dot>* span;
  };

  /// Adds a span, and `piece(span, g)` for each of its groups. Those that it rounds too coarsely
  /// get a second term, for what it left over.
  template <class MakePiece>
  KVATTN_STEP static void add_terms(Source source, Index rows, Next& next, MakePiece piece) {
    Unrounded unrounded;
    unsigned groups = rows == 1 ? (1U << source.lines) - 1 : 1;  // as bits
    for (bool is_first = true;; is_first = false) {
      Span<Dot>& span = *new (next.span++) Span<Dot>;
      round(source, span, unrounded);
      if (!is_first) simd::store(span.extra, simd::zero());  // the first has all of that
      for (; groups != 0; groups &= groups - 1) {
        new (next.piece++) Entry(piece(span, __builtin_ctz(groups)));
      }
      const unsigned coarse = refines && is_first ? coarse_lines(source, unrounded) : 0;
      if (coarse == 0) return;
      groups = rows == 1 ? coarse : 1;
      source = remainder(source, span, unrounded);
    }
  }

  KVATTN_STEP static void round(const Source& from, Span<Dot>& span, Unrounded& unrounded) {
    const Index high = from.high_factors();
    const auto vectors = [&](Index block, Index t, auto take) KVATTN_LAMBDA {
      const Index i = block + t;
      const Index column = per_cell == 2 && i >= high ? i - high : i;
      const float* const first = from.queries + (column < i ? from.high_dims + column : column);
      Scaling unscaled{simd::splat(1.0F), simd::splat(1.0F)};
      for_cells<span_lines, 1>([&](int line, int) KVATTN_LAMBDA {
        if (line > 0 && line >= from.lines) return;
        const Floats x = simd::load_floats(first + line * from.stride);
        take(line, simd::keep_first(x, from.columns - column, simd::zero()), unscaled);
      });
    };
    span.template measure<span_lines, true, refines>(from.length(), unrounded, vectors);
    span.template round<span_lines, traits(P).centre()>(from.lines, from.length(), unrounded);
  }

  /// As bits, the lines whose factors average under an eighth of the largest, not counting two
  /// such. They then keep too few bits, and the format's own error cannot be relied on to hide
  /// that: a large query channel picks the keys that are extreme there, and extremes are stored
  /// exactly.
  static unsigned coarse_lines(const Source& source, const Unrounded& unrounded) {
    const auto others = static_cast<float>(per_cell * source.columns - 2);
    unsigned coarse = 0;
    for (Index line = 0; line < source.lines; ++line) {
      const float total = unrounded.magnitudes[line] * unrounded.inverse[line];
      if (total > 0 && total < (2 + others / 8) * Dot::largest_factor) coarse |= 1U << line;
    }
    return coarse;
  }

  /// Leaves a span's rounding errors in place of its unrounded factors.
  static Source remainder(const Source& source, const Span<Dot>& span, Unrounded& unrounded) {
    for (Index line = 0; line < source.lines; ++line) {
      for (Index i = 0; i < source.length(); i += lanes) {
        const Floats x = simd::load_floats(unrounded.values[line] + i);
        const Floats rounded = simd::nearest(x * simd::splat(unrounded.inverse[line]));
        simd::store(unrounded.values[line] + i, x - rounded * simd::splat(span.unit[line]));
      }
    }
    return {unrounded.values[0], span_length, source.lines, source.columns, source.high_factors()};
  }
};

template <Precision P>
void round_queries(const Geometry& geometry, const Panel& panel, Index rows) {
  // Their memory is sized for one of the two.
  static_assert(sizeof(Span<QueryDot<P, 1>>) == sizeof(Span<QueryDot<P, panel_rows>>));
  if (rows == 1) return RoundedQueries<P, QueryDot<P, 1>>::prepare(geometry, panel, rows);
  RoundedQueries<P, QueryDot<P, panel_rows>>::prepare(geometry, panel, rows);
}

template <Precision P, class Reader>
class IntegerScore {
 public:
  static bool fits(const Geometry& geometry) { return geometry.columns % run == 0; }

  template <int R>
  KVATTN_KERNEL static void score(const Geometry& geometry, const Tile& tile, const Panel& panel) {
    using Dot = QueryDot<P, R>;
    const auto* const pieces = reinterpret_cast<const QueryPiece<Dot>*>(panel.rounded);
    float* const scores = panel.scores;
    const Index lane_stride = Reader::lane_stride(geometry.token_stride);
    const Index stride = Reader::key_stride(geometry.column_stride);
    const auto score_vectors = [&]<int N>(Constant<N>, Index token) KVATTN_LAMBDA {
      const Vectors<N> vectors{tile.blocks + block_of(token),
                               N < per_block ? within_block(token) : 0};
      for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA {
        simd::store(scores + r * tile_tokens + token + n * lanes, simd::zero());
      });
      const QueryPiece<Dot>* piece = pieces;
      do {
        IntegerSums<Dot, R, N> sums(*piece->span, piece->line);
        multiply(sums, tile, *piece, vectors, lane_stride, stride);
        add_scores(sums, vectors, piece->scales_at, scores + token);
      } while (!piece++->last);
    };
    constexpr int most = integer_panel_width<Dot>(R);
    constexpr int least = lesser(most, 2 * per_block);
    for_vector_panels<most, least>(0, round_up(tile.tokens, least * lanes), score_vectors);
  }

 private:
  static constexpr int per_block = block_tokens / lanes;
  static constexpr Index run = 4 * Reader::steps;  // the columns in one step

  /// Where N vectors of tokens start.
  template <int N>
  struct Vectors {
    const Planes* blocks;
    Index first;  // in the first block

    KVATTN_STEP const Planes& block(int n) const { return blocks[n / per_block]; }
    KVATTN_STEP Index token(int n) const { return first + n % per_block * lanes; }
  };

  template <class Dot, int R, int N>
  KVATTN_STEP static void multiply(IntegerSums<Dot, R, N>& sums, const Tile& tile,
                                   const QueryPiece<Dot>& piece, Vectors<N> vectors,
                                   Index lane_stride, Index stride) {
    const std::byte* starts[N];
    for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
      starts[n] = vectors.block(n).codes + vectors.token(n) * lane_stride;
    });
    Index at = piece.cells_at;
    const Index high = piece.high_factors;
    for_steps<N * lanes * run>(tile, ceil_div(piece.columns, run), [&](Index) KVATTN_LAMBDA {
      Ints quads[N][Reader::steps];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        Reader::load(starts[n] + at, lane_stride, stride, quads[n]);
      });
      for_cells<Reader::steps, traits(P).per_cell()>([&](int step, int part) KVATTN_LAMBDA {
        sums.add(part * high + Index{4} * step,
                 [&](int n) KVATTN_LAMBDA { return unsigned_codes<P>(quads[n][step], part); });
      });
      sums.skip(run);
      at = opaque(at + run * stride);
    });
  }

  template <class Dot, int R, int N>
  KVATTN_STEP static void add_scores(const IntegerSums<Dot, R, N>& sums, Vectors<N> vectors,
                                     Index at, float* scores) {
    Scaling by[N];
    for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
      by[n] = load_scaling<P>(vectors.block(n), at + vectors.token(n) * scale_bytes);
    });
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const Floats unit = sums.unit(r);
      const Floats query_sum = sums.extra(r);
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        float* const score = scores + r * tile_tokens + n * lanes;
        Floats sum = simd::fma(sums.total(r, n) * unit, by[n].scale, simd::load_floats(score));
        if (traits(P).offset) sum = simd::fma(by[n].middle, query_sum, sum);
        simd::store(score, sum);
      });
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
