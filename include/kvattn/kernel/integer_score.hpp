// Scores from integer keys, without dequantizing them.
//
// For each group, q . k = scale * unit * (rounded q . centred codes) + middle * sum(q). Only the
// first term is rounded, so a bias in the keys costs no accuracy.
#pragma once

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

  /// A span of queries, and the keys' columns that it meets.
  struct Piece {
    Span<Dot> span;
    Index columns;
    Index high_factors;  // where those of the high nibbles start
    Index cells_at;      // bytes into a block's codes
    Index scales_at;
    bool last;
  };

  static Index bytes(const Geometry& geometry) {
    const Index spans = geometry.groups * ceil_div(geometry.columns, span_columns);
    return (refines ? 2 : 1) * spans * Index{sizeof(Piece)};
  }

  /// Makes a piece for each span of each group. One that rounds too coarsely is followed by
  /// another, for what it left over.
  static void prepare(const Geometry& geometry, const Panel& panel, Index rows) {
    auto* next = reinterpret_cast<Piece*>(panel.rounded);
    for (Index group = 0; group < geometry.groups; ++group) {
      for (Index first = 0; first < geometry.columns; first += span_columns) {
        Piece& piece = *new (next++) Piece;
        piece.columns = lesser(geometry.columns - first, span_columns);
        piece.high_factors = round_up(piece.columns, lanes);
        piece.cells_at = group * geometry.group_stride + first * geometry.column_stride;
        piece.scales_at = group * geometry.scale_group_stride;
        piece.last = false;
        Unrounded unrounded;
        round({panel.rows + group * geometry.group + first, panel.stride, rows, geometry.columns},
              piece, unrounded);
        if constexpr (refines) {
          if (has_outliers(piece, rows, unrounded)) {
            round_remainder(*new (next++) Piece(piece), rows, unrounded);
          }
        }
      }
    }
    next[-1].last = true;
  }

 private:
  static constexpr Index span_columns = span_length / per_cell;
  static constexpr bool refines = std::is_same_v<Dot, ByteDot>;

  KVATTN_STEP static Index length_of(const Piece& piece) {
    return round_up(per_cell * piece.high_factors, block_tokens);
  }

  struct Source {
    const float* queries;
    Index stride;
    Index rows;
    Index high_dims;  // from the dims of the low nibbles to those of the high ones
  };

  /// Two or three rows are rounded as four, of which the last are repeats: that is less to compile.
  static void round(const Source& from, Piece& piece, Unrounded& unrounded) {
    if (from.rows == 1) return round_rows<1>(from, piece, unrounded);
    round_rows<panel_rows>(from, piece, unrounded);
  }

  template <int R>
  KVATTN_KERNEL static void round_rows(const Source& from, Piece& piece, Unrounded& unrounded) {
    const Index columns = piece.columns;
    const Index high = piece.high_factors;
    const auto query = [&](int r, Index i) KVATTN_LAMBDA {
      const Index column = per_cell == 2 && i >= high ? i - high : i;
      const Index dim = column < i ? from.high_dims + column : column;
      const float* const row = from.queries + (r < 2 ? r : lesser(r, from.rows - 1)) * from.stride;
      return simd::keep_first(simd::load_floats(row + dim), columns - column, simd::zero());
    };
    const auto unscaled = [](Index, Index) KVATTN_LAMBDA {
      return Scaling{simd::splat(1.0F), simd::splat(1.0F)};
    };
    const Index length = length_of(piece);
    piece.span.template measure<R, true, refines>(length, query, unscaled, unrounded);
    piece.span.template round<R, traits(P).centre()>(length, unrounded);
  }

  /// Whether, in some row, the factors average under an eighth of the largest, not counting two
  /// such. They then keep too few bits, and the format's own error cannot be relied on to hide
  /// that: a large query channel picks the keys that are extreme there, and extremes are stored
  /// exactly.
  static bool has_outliers(const Piece& piece, Index rows, const Unrounded& unrounded) {
    const auto others = static_cast<float>(per_cell * piece.columns - 2);
    for (Index r = 0; r < rows; ++r) {
      const float total = unrounded.magnitudes[r] * unrounded.inverse[r];
      if (total > 0 && total < (2 + others / 8) * Dot::largest_factor) return true;
    }
    return false;
  }

  /// Turns a copy of a piece into one for its rounding errors.
  static void round_remainder(Piece& piece, Index rows, Unrounded& unrounded) {
    for (Index r = 0; r < rows; ++r) {
      for (Index i = 0; i < length_of(piece); i += lanes) {
        const Floats x = simd::load_floats(unrounded.values[r] + i);
        const Floats rounded = simd::nearest(x * simd::splat(unrounded.inverse[r]));
        simd::store(unrounded.values[r] + i, x - rounded * simd::splat(piece.span.unit[r]));
      }
    }
    round({unrounded.values[0], span_length, rows, piece.high_factors}, piece, unrounded);
    simd::store(piece.span.extra, simd::zero());  // the first piece has all of that
  }
};

template <Precision P, class Reader>
class IntegerScore {
 public:
  static bool fits(const Geometry& geometry) { return geometry.columns % run == 0; }

  template <int R>
  KVATTN_KERNEL static void score(const Geometry& geometry, const Tile& tile, const Panel& panel) {
    const auto* const pieces = reinterpret_cast<const Piece*>(panel.rounded);
    float* const scores = panel.scores;
    const Index lane_stride = Reader::lane_stride(geometry.token_stride);
    const Index stride = Reader::key_stride(geometry.column_stride);
    const auto score_vectors = [&]<int N>(Constant<N>, Index token) KVATTN_LAMBDA {
      // Where each vector's tokens start. Those past the tile repeat its last block.
      Planes starts[N];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        const Planes& block =
            tile.blocks[block_of(lesser(token + n / per_block * block_tokens, tile.tokens - 1))];
        const Index t = (N < per_block ? within_block(token) : 0) + n % per_block * lanes;
        starts[n] = {block.codes + t * lane_stride, block.scales + t * scale_bytes,
                     block.offsets + t * scale_bytes};
      });
      for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA {
        simd::store(scores + r * tile_tokens + token + n * lanes, simd::zero());
      });
      const Piece* piece = pieces;
      do {
        IntegerSums<Dot, R, N> sums(piece->span);
        multiply(sums, tile, *piece, starts, lane_stride, stride);
        add_scores(sums, piece->span, starts, piece->scales_at, scores + token);
      } while (!piece++->last);
    };
    constexpr int most = integer_panel_width<Dot>(R);
    constexpr int least = lesser(most, 2 * per_block);
    for_vector_panels<most, least>(0, round_up(tile.tokens, least * lanes), score_vectors);
  }

 private:
  using Rounded = RoundedQueries<P>;
  using Dot = typename Rounded::Dot;
  using Piece = typename Rounded::Piece;
  static constexpr int per_block = block_tokens / lanes;
  static constexpr Index run = 4 * Reader::steps;  // the columns in one step

  template <int R, int N>
  KVATTN_STEP static void multiply(IntegerSums<Dot, R, N>& sums, const Tile& tile,
                                   const Piece& piece, const Planes (&starts)[N], Index lane_stride,
                                   Index stride) {
    const Index at = piece.cells_at;
    const Index high = piece.high_factors;
    for_steps<N * lanes * run>(tile, ceil_div(piece.columns, run), [&](Index i) KVATTN_LAMBDA {
      const Index column = i * run;
      Ints quads[N][Reader::steps];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        Reader::load(starts[n].codes + at + column * stride, lane_stride, stride, quads[n]);
      });
      for_cells<Reader::steps, Rounded::per_cell>([&](int step, int part) KVATTN_LAMBDA {
        sums.add(part * high + column + Index{4} * step,
                 [&](int n) KVATTN_LAMBDA { return unsigned_codes<P>(quads[n][step], part); });
      });
    });
  }

  template <int R, int N>
  KVATTN_STEP static void add_scores(const IntegerSums<Dot, R, N>& sums, const Span<Dot>& span,
                                     const Planes (&starts)[N], Index at, float* scores) {
    Scaling by[N];
    for_cells<1, N>([&](int, int n) KVATTN_LAMBDA { by[n] = load_scaling<P>(starts[n], at); });
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const Floats unit = simd::splat(span.unit[r]);
      const Floats query_sum = simd::splat(span.extra[r]);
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
