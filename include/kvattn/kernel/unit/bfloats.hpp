// Scores and accumulates a packed tile on a matrix unit, in bf16, by matrix/multiply.hpp's
// formulas.
//
// Each number has one term, or two: itself rounded, and what that rounding lost. Three products of
// those terms keep 16 bits, as an int16 product does:
//
//   a * b = first(a) * first(b) + second(a) * first(b) + first(a) * second(b)
//
// Scales are multiplied into the cells, but the offsets of integer keys are not: key_offsets.hpp
// adds them afterwards. A row is [term][step], and cells are [step][term][result].
#pragma once

#include <kvattn/kernel/matrix/products.hpp>
#include <kvattn/kernel/unit/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The tokens that the panels of a tile of keys cover.
KVATTN_STEP Index scored_tokens(const PackedTile& keys) {
  return round_up(keys.tokens, MatrixUnit::width * lanes);
}

/// Products of two terms, for a packer.
struct MatrixTwoBFloats {
  static constexpr const char* name = "bf16x2";
  static constexpr Index depth = 2;
  static constexpr bool takes_offsets_apart = true;

  KVATTN_KERNEL static void round_keys(const PackedTile& keys) {
    split(keys.cells, packed_key_stride, keys.dim, scored_tokens(keys));
  }
  KVATTN_KERNEL static void round_values(const PackedTile& values) {
    split(values.cells, padded_dim(values.dim), values.tokens, values.dim);
  }

  KVATTN_STEP static simd::Words second_term(Floats x, simd::Words first) {
    return simd::round_factors(x - simd::from_bfloats(first));
  }

 private:
  KVATTN_STEP static void split(float* cells, Index stride, Index count, Index width) {
    for (Index k = 0; k < count; k += 2, cells += 2 * stride) {
      for (Index i = 0; i < width; i += lanes) {
        const Floats a = simd::load_floats(cells + i);
        const Floats b = k + 1 < count ? simd::load_floats(cells + stride + i) : simd::zero();
        const simd::Words first_a = simd::round_factors(a);
        const simd::Words first_b = simd::round_factors(b);
        simd::store_floats(cells + i, simd::pair_bfloats(first_a, first_b));
        simd::store_floats(cells + stride + i,
                           simd::pair_bfloats(second_term(a, first_a), second_term(b, first_b)));
      }
    }
  }
};

template <int Terms>
class UnitBFloats {
 public:
  static Index query_bytes(const Geometry& keys) {
    return round_up(Terms * steps_for(keys.dim) * Index{sizeof(float)}, cache_line);
  }

  KVATTN_KERNEL static void pack_queries(const Geometry& keys, const Panel& panel) {
    round_rows(panel.data, panel.stride, panel.rows, keys.dim,
               reinterpret_cast<float*>(panel.packed), panel.packed_stride / Index{sizeof(float)});
  }

  template <Side S>
  KVATTN_KERNEL static void arrange(const PackedTile& tile) {
    constexpr bool keys = S == Side::keys;
    const Index stride = keys ? packed_key_stride : padded_dim(tile.dim);
    for (Index term = 0; term < Terms; ++term) {
      arrange_cells(tile.cells + term * stride, Terms * stride,
                    ceil_div(keys ? tile.dim : tile.tokens, 2),
                    keys ? scored_tokens(tile) : tile.dim);
    }
  }

  KVATTN_KERNEL KVATTN_NOINLINE static void score(const PackedTile& packed, const Panel& given,
                                                  PrefetchQueue& queue) {
    const PackedTile keys = packed;  // copies, which the stores below cannot alias
    const Panel panel = given;
    const Index stride = panel.packed_stride / Index{sizeof(float)};
    const Index pace = pace_of(queue, panel.rows, keys.tokens);
    for (Index r = 0; r < panel.rows; r += rows) {
      const float* const queries = reinterpret_cast<float*>(panel.packed) + r * stride;
      for (Index t = 0; t < keys.tokens; t += width * lanes) {
        prefetch_steps(queue, pace);
        sum_panel<width, false>(panel.scores + r * tile_tokens + t, tile_tokens, panel.rows - r,
                                [&](auto& sums) KVATTN_LAMBDA {
                                  add(sums, queries, stride, keys.cells + t, packed_key_stride,
                                      steps_for(keys.dim));
                                });
      }
    }
  }

  KVATTN_KERNEL KVATTN_NOINLINE static void accumulate(const PackedTile& packed, const Panel& given,
                                                       PrefetchQueue& queue) {
    const PackedTile values = packed;
    const Panel panel = given;
    const Index pace = pace_of(queue, panel.rows, values.dim);
    constexpr Index stride = Terms * tile_tokens / 2;
    alignas(cache_line) float weights[rows * stride];  // past the last row, they go unused
    for (Index r = 0; r < panel.rows; r += rows) {
      round_rows(panel.scores + r * tile_tokens, tile_tokens, lesser(rows, panel.rows - r),
                 values.tokens, weights, stride);
      const auto add_dims = [&]<int N>(Constant<N>, Index d) KVATTN_LAMBDA {
        prefetch_steps(queue, pace);
        sum_panel<N, true>(panel.data + r * panel.stride + d, panel.stride, panel.rows - r,
                           [&](auto& sums) KVATTN_LAMBDA {
                             add(sums, weights, stride, values.cells + d, padded_dim(values.dim),
                                 steps_for(values.tokens));
                           });
      };
      for_whole_vectors<width>(0, round_up(values.dim, lanes), add_dims);
    }
  }

 private:
  static constexpr int rows = MatrixUnit::rows;
  static constexpr int width = MatrixUnit::width;

  KVATTN_STEP static Index steps_for(Index count) { return unit_steps(ceil_div(count, 2)); }

  KVATTN_STEP static Index pace_of(const PrefetchQueue& queue, Index all_rows, Index results) {
    return ceil_div(queue.steps(), ceil_div(all_rows, rows) * ceil_div(results, width * lanes));
  }

  /// Each row has `count` numbers, and zeros to the end of their last vector.
  template <class Unit = MatrixUnit>
  KVATTN_STEP static void round_rows(const float* from, Index from_stride, Index all_rows,
                                     Index count, float* to, Index to_stride) {
    const Index steps = steps_for(count);
    if constexpr (Unit::is_in_vectors && Terms == 1) {
      if (count == 2 * steps) {
        for (Index r = 0; r < all_rows; r += 2) {
          Unit::round_pair(from + r * from_stride, from + lesser(r + 1, all_rows - 1) * from_stride,
                           count, to + r * to_stride, to_stride);
        }
        return;
      }
    }
    for (Index r = 0; r < all_rows; ++r, from += from_stride) {
      float* const row = to + r * to_stride;
      const auto round = [&](Index k, Floats x) KVATTN_LAMBDA {
        const simd::Words first = simd::round_factors(x);
        simd::store_words(row + k, first);
        if (Terms > 1) simd::store_words(row + steps + k, MatrixTwoBFloats::second_term(x, first));
      };
      Index k = 0;
      for (; 2 * k < count; k += lanes / 2) round(k, simd::load_floats(from + 2 * k));
      for (; k < steps; k += lanes / 2) round(k, simd::zero());
    }
    arrange_rows(to, to_stride, all_rows, Terms * steps);
  }

  template <class Sums>
  KVATTN_STEP static void add(Sums& sums, const float* factors, Index stride, const float* cells,
                              Index cell_stride, Index steps) {
    for (Index product = 2 * Terms - 1; product-- > 0;) {  // the small ones first
      sums.add(factors + product % 2 * steps, stride, cells + product / 2 * cell_stride,
               Terms * cell_stride, steps);
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
