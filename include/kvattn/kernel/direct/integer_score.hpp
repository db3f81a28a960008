// Scores integer keys, without dequantizing them. Each group adds:
//
//   scores[r][t] += scale[t] * unit[r] * sum over d of factors[r][d] * (codes[t][d] - centre)
//                   + offset[t] * sum over d of queries[r][d]
//   factors[r][d] = round(queries[r][d] / unit[r])
//
// queries are [R][D] and scores [R][64]; scales and offsets are [group][token]. Only the first term
// is rounded, so a bias in the keys costs no accuracy.
#pragma once

#include <kvattn/kernel/direct/factors.hpp>

#include <new>
#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// An int8 query would cost 8-bit keys their accuracy when a few of its channels are large.
template <class F, int R, class Unit>
using QueryDot = std::conditional_t<F::per_cell == 1, WordDot<R, Unit>, ByteDot>;

/// The queries' factors for some of one group's columns.
template <class Dot>
struct QueryPiece {
  const FactorSet<Dot>* set;
  Index slice;  // of the first row
  Index columns;
  Index high_factors;  // where those of the high nibbles start
  Index cells_at;      // bytes into a block's codes
  Index scales_at;
  bool last = false;
};

/// Rounds the queries, the same way for every arrangement. `Panel::packed` gets a list of pieces,
/// and after it the sets that they refer to.
template <class F, class Dot>
class RoundedQueries {
 public:
  using Entry = QueryPiece<Dot>;

  /// For each of a panel's four rows.
  static Index bytes(const Geometry& keys) {
    return (list_bytes(keys) + most_pieces(keys) * Index{sizeof(FactorSet<Dot>)}) / set_slices;
  }

  KVATTN_KERNEL KVATTN_NOINLINE static void pack(const Geometry& keys, const Panel& panel) {
    const Index rows = panel.rows;
    Next next{reinterpret_cast<Entry*>(panel.packed),
              reinterpret_cast<FactorSet<Dot>*>(panel.packed + list_bytes(keys))};
    for (Index group = 0; group < keys.groups; group += groups_per_set(rows)) {
      const Index groups = lesser(groups_per_set(rows), keys.groups - group);
      for (Index first = 0; first < keys.columns; first += slice_columns) {
        const Source source{panel.data + group * keys.group + first,
                            groups > 1 ? keys.group : panel.stride, groups * rows,
                            lesser(keys.columns - first, slice_columns), keys.columns};
        add_terms(source, groups, next, [&](const FactorSet<Dot>& set, Index g) {
          const Index cells = (group + g) * keys.group_stride + first * keys.column_stride;
          const Index scales = (group + g) * keys.scale_group_stride;
          return Entry{&set, g, source.columns, source.high_factors(), cells, scales};
        });
      }
    }
    next.piece[-1].last = true;
  }

 private:
  static constexpr int per_cell = F::per_cell;
  static constexpr Index slice_columns = slice_length / per_cell;
  static constexpr bool refines = std::is_same_v<Dot, ByteDot>;

  static Index most_pieces(const Geometry& keys) {
    return (refines ? 2 : 1) * keys.groups * ceil_div(keys.columns, slice_columns);
  }
  static Index list_bytes(const Geometry& keys) {
    return round_up(most_pieces(keys) * Index{sizeof(Entry)}, cache_line);
  }

  /// The queries for the slices of a set.
  struct Source {
    const float* queries;
    Index stride;
    Index slices;
    Index columns;
    Index high_dims;  // from the dims of the low nibbles to those of the high ones

    KVATTN_STEP Index high_factors() const { return round_up(columns, lanes); }
    KVATTN_STEP Index length() const { return round_up(per_cell * high_factors(), block_tokens); }
  };

  struct Next {
    Entry* piece;
    FactorSet<Dot>* set;
  };

  /// Adds a set for `count` groups, and `piece(set, g)` for each. Groups that it rounds too
  /// coarsely get a second set, which holds the rounding errors of the first.
  template <class MakePiece>
  KVATTN_STEP static void add_terms(Source source, Index count, Next& next, MakePiece piece) {
    Unrounded unrounded;
    unsigned groups = (1U << count) - 1;  // as bits
    for (bool is_first = true;; is_first = false) {
      FactorSet<Dot>& set = *new (next.set++) FactorSet<Dot>;
      round(source, set, unrounded);
      if (!is_first) simd::store_floats(set.offset_term, simd::zero());  // the first has it all
      for (; groups != 0; groups &= groups - 1) {
        new (next.piece++) Entry(piece(set, trailing_zeros(groups)));
      }
      const unsigned coarse = refines && is_first ? coarse_slices(source, unrounded) : 0;
      if (coarse == 0) return;
      groups = count > 1 ? coarse : 1;
      source = remainder(source, set, unrounded);
    }
  }

  KVATTN_STEP static void round(const Source& from, FactorSet<Dot>& set, Unrounded& unrounded) {
    const Index high = from.high_factors();
    const auto vectors = [&](Index block, Index t, auto take) KVATTN_LAMBDA {
      const Index i = block + t;
      const Index column = per_cell == 2 && i >= high ? i - high : i;
      const float* const first = from.queries + (column < i ? from.high_dims + column : column);
      Scaling unscaled{simd::splat(1.0F), simd::splat(1.0F)};
      unroll<set_slices>([&](int slice) KVATTN_LAMBDA {
        if (slice > 0 && slice >= from.slices) return;
        const Floats x = simd::load_floats(first + slice * from.stride);
        take(slice, simd::keep_first(x, from.columns - column, simd::zero()), unscaled);
      });
    };
    set.template measure<set_slices, true, refines>(from.length(), unrounded, vectors);
    set.template round<set_slices, F::centre>(from.slices, from.length(), unrounded);
  }

  /// As bits, the slices whose factors average under an eighth of the largest, not counting two
  /// such. They then keep too few bits, and the format's own error cannot be relied on to hide
  /// that: a large query channel picks the keys that are extreme there, and extremes are stored
  /// exactly.
  static unsigned coarse_slices(const Source& source, const Unrounded& unrounded) {
    const auto others = static_cast<float>(per_cell * source.columns - 2);
    unsigned coarse = 0;
    for (Index slice = 0; slice < source.slices; ++slice) {
      const float total = unrounded.magnitudes[slice] * unrounded.inverse[slice];
      if (total > 0 && total < (2 + others / 8) * Dot::largest_factor) coarse |= 1U << slice;
    }
    return coarse;
  }

  /// Leaves a set's rounding errors in place of its unrounded factors.
  static Source remainder(const Source& source, const FactorSet<Dot>& set, Unrounded& unrounded) {
    for (Index slice = 0; slice < source.slices; ++slice) {
      for (Index i = 0; i < source.length(); i += lanes) {
        const Floats x = simd::load_floats(unrounded.values[slice] + i);
        const Floats rounded = simd::nearest(x * simd::splat(unrounded.inverse[slice]));
        simd::store_floats(unrounded.values[slice] + i, x - rounded * simd::splat(set.unit[slice]));
      }
    }
    return {unrounded.values[0], slice_length, source.slices, source.columns,
            source.high_factors()};
  }
};

template <class F, class Unit>
void round_queries(const Geometry& keys, const Panel& panel) {
  // Their memory is sized for one of the two.
  static_assert(sizeof(FactorSet<QueryDot<F, 1, Unit>>) == sizeof(FactorSet<QueryDot<F, 4, Unit>>));
  if (panel.rows == 1) return RoundedQueries<F, QueryDot<F, 1, Unit>>::pack(keys, panel);
  RoundedQueries<F, QueryDot<F, 4, Unit>>::pack(keys, panel);
}

template <class F, class Loader, class Unit = void>
class IntegerScore {
 public:
  static constexpr TileKernel describe() {
    return {.product = QueryDot<F, 1, Unit>::name,
            .shape = integer_shape,
            .panels = panels_of<IntegerScore, 1, 2, 3, 4>,
            .fits = fits,
            .pack_queries = round_queries<F, Unit>,
            .packed_query_bytes = RoundedQueries<F, QueryDot<F, 1, Unit>>::bytes};
  }

  static bool fits(const Geometry& keys) { return keys.columns % step_columns == 0; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& keys, const Tile& tile, const Panel& panel) {
    KVATTN_ASSERT(panel.rows == R && fits(keys));
    using Dot = QueryDot<F, R, Unit>;
    const auto* const pieces = reinterpret_cast<const QueryPiece<Dot>*>(panel.packed);
    float* const scores = panel.scores;
    const Loader loader(keys);
    const auto score_vectors = [&]<int N>(Constant<N>, Index token) KVATTN_LAMBDA {
      const Vectors<N> vectors{tile, block_of(token), N < per_block ? within_block(token) : 0};
      unroll<R, N>([&](int r, int n) KVATTN_LAMBDA {
        simd::store_floats(scores + r * tile_tokens + token + n * lanes, simd::zero());
      });
      const QueryPiece<Dot>* piece = pieces;
      do {
        IntegerSums<Dot, R, N> sums(*piece->set, piece->slice);
        if (long_step > step_columns && piece->columns % long_step == 0) {
          add_piece<long_step>(sums, loader, *piece, vectors);
        } else {
          add_piece<step_columns>(sums, loader, *piece, vectors);
        }
        add_scores(sums, vectors, piece->scales_at, scores + token);
      } while (!piece++->last);
    };
    constexpr int most = integer_panel_width<Dot>(R);
    if constexpr (R == 1 && Loader::is_tiled) {
      for_each_vector<most, most>(tile.tokens, score_vectors);
    } else {
      constexpr int least = lesser(most, 2 * per_block);
      for_whole_vectors<most, least>(0, round_up(tile.tokens, least * lanes), score_vectors);
    }
  }

 private:
  static constexpr int per_block = block_tokens / lanes;
  static constexpr Index load_columns = 4 * Loader::steps;
  static constexpr Index step_columns = greater(load_columns, QueryDot<F, 1, Unit>::depth);
  static constexpr Index long_step = simd::has_short_steps ? 16 : step_columns;

  /// Where N vectors of tokens start.
  template <int N>
  struct Vectors {
    const Tile& tile;
    std::size_t first_block;
    Index first;  // in that block

    KVATTN_STEP std::size_t block(int n) const { return first_block + to_size(n / per_block); }
    KVATTN_STEP Index token(int n) const { return first + n % per_block * lanes; }
  };

  /// In steps of so many `Columns`.
  template <Index Columns, class Dot, int R, int N>
  KVATTN_STEP static void add_piece(IntegerSums<Dot, R, N>& sums, const Loader& loader,
                                    const QueryPiece<Dot>& piece, Vectors<N> vectors) {
    const std::byte* starts[N];
    unroll<N>([&](int n)
                  KVATTN_LAMBDA { starts[n] = Loader::codes_of(vectors.tile, vectors.block(n)); });
    const Index* const offsets = vectors.tile.offsets->codes;
    Index at = piece.cells_at;
    const Index high = piece.high_factors;
    const auto step = [&](Index) KVATTN_LAMBDA {
      unroll<Columns / load_columns>([&](int load) KVATTN_LAMBDA {
        const Index column = load * load_columns;
        Ints quads[N][Loader::steps];
        unroll<N>([&](int n) KVATTN_LAMBDA {
          loader.load(starts[n] + at + column * loader.column_stride(),
                      offsets + vectors.block(n) * block_tokens, vectors.token(n), quads[n]);
        });
        unroll<Loader::steps, F::per_cell>([&](int i, int nibble) KVATTN_LAMBDA {
          sums.add(nibble * high + column + Index{4} * i,
                   [&](int n) KVATTN_LAMBDA { return unsigned_codes<F>(quads[n][i], nibble); });
        });
      });
      sums.skip(Columns);
      at = opaque(at + Columns * loader.column_stride());
    };
    constexpr Index bytes = N * lanes * Columns;
    constexpr bool is_light =
        Loader::is_tiled && Columns == step_columns && 2 * bytes >= prefetch_step_bytes;
    read_at_pace<bytes, is_light>(*vectors.tile.ahead, ceil_div(piece.columns, Columns), step);
  }

  template <class Dot, int R, int N>
  KVATTN_STEP static void add_scores(const IntegerSums<Dot, R, N>& sums, Vectors<N> vectors,
                                     Index at, float* scores) {
    Scaling by[N];
    unroll<N>([&](int n) KVATTN_LAMBDA {
      by[n] = load_centred<F>(vectors.tile.blocks[vectors.block(n)],
                              at + vectors.token(n) * scale_bytes);
    });
    unroll<R>([&](int r) KVATTN_LAMBDA {
      const Floats unit = sums.unit(r);
      const Floats query_sum = sums.offset_term(r);
      unroll<N>([&](int n) KVATTN_LAMBDA {
        float* const score = scores + r * tile_tokens + n * lanes;
        Floats sum = simd::fma(sums.total(r, n) * unit, by[n].scale, simd::load_floats(score));
        if (F::has_offsets) sum = simd::fma(by[n].offset, query_sum, sum);
        simd::store_floats(score, sum);
      });
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
