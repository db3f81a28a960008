// Scores and accumulates a packed tile for hundreds of rows, as a matrix product in panels of six.
//
//   scores[r][t]   = sum over d of queries[r][d] * cells[d][t]      queries, outputs: [rows][D]
//   outputs[r][d] += sum over t of weights[r][t] * cells[t][d]      scores, weights:  [rows][64]
//
// The outer loop takes a few vectors of results, whose cells then stay in the first-level cache
// while all rows meet them. products.hpp has the types of the products, and their units.
#pragma once

#include <kvattn/kernel/matrix/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr int matrix_panel_rows = 6;
inline constexpr int matrix_panel_width = panel_width(matrix_panel_rows);

/// The sums of one panel, over N vectors of results.
template <class Products, int N>
struct MatrixSums {
  typename Products::Sum at[matrix_panel_rows][N];

  /// Over so many `steps`, for up to six `rows` of factors. Any further rows repeat the last.
  KVATTN_STEP MatrixSums(const float* factors, Index stride, Index rows, const float* cells,
                         Index cell_stride, Index steps) {
    const float* starts[matrix_panel_rows];
    unroll<matrix_panel_rows>(
        [&](int r) KVATTN_LAMBDA { starts[r] = opaque(factors + lesser(r, rows - 1) * stride); });
    unroll<matrix_panel_rows, N>([&](int r, int n) KVATTN_LAMBDA { at[r][n] = Products::zero(); });
    Index k = 0;
    do {
      Floats loaded[N];
      unroll<N>([&](int n) KVATTN_LAMBDA { loaded[n] = simd::load_floats(cells + n * lanes); });
      unroll<matrix_panel_rows>([&](int r) KVATTN_LAMBDA {
        const Floats factor = simd::splat(starts[r][k]);
        unroll<N>([&](int n)
                      KVATTN_LAMBDA { at[r][n] = Products::add(factor, loaded[n], at[r][n]); });
      });
      cells += cell_stride;
    } while (++k < steps);
  }

  /// Calls `use(r, n, sum)` for the sums of the first `rows`.
  template <class Use>
  KVATTN_STEP void for_each(Index rows, Use use) const {
    unroll<matrix_panel_rows>([&](int r) KVATTN_LAMBDA {
      if (r > 0 && r >= rows) return;
      unroll<N>([&](int n) KVATTN_LAMBDA { use(r, n, at[r][n]); });
    });
  }
};

template <class Products>
struct MatrixScore {
  KVATTN_KERNEL KVATTN_NOINLINE static void multiply(const PackedTile& packed, const Panel& given,
                                                     PrefetchQueue& queue) {
    const Index rows = given.rows;
    const PackedTile keys = packed;  // copies, which the stores below cannot alias
    Panel panel = given;
    if constexpr (Products::depth > 1) {
      panel.data = reinterpret_cast<float*>(panel.packed);
      panel.stride = panel.packed_stride / Index{sizeof(float)};
    }
    const Index panels =
        ceil_div(rows, matrix_panel_rows) * ceil_div(keys.tokens, matrix_panel_width * lanes);
    const Index pace = ceil_div(queue.steps(), panels);
    for (Index t = 0; t < keys.tokens; t += matrix_panel_width * lanes) {
      for (Index r = 0; r < rows; r += matrix_panel_rows) {
        prefetch_steps(queue, pace);
        score_panel(keys, t, panel.data + r * panel.stride, panel.stride, rows - r,
                    panel.scores + r * tile_tokens + t);
      }
    }
  }

 private:
  using Sums = MatrixSums<Products, matrix_panel_width>;
  /// A float sum drifts as terms pile up, so a large head is summed in parts.
  static constexpr Index most_steps = 128;

  KVATTN_STEP static void score_panel(const PackedTile& keys, Index t, const float* queries,
                                      Index stride, Index rows, float* scores) {
    if constexpr (!Products::is_integer) {
      const Index steps = ceil_div(keys.dim, Products::depth);
      for (Index k = 0; k < steps; k += most_steps) {
        const Sums sums(queries + k, stride, rows, keys.cells + k * packed_key_stride + t,
                        packed_key_stride, lesser(steps - k, most_steps));
        if (k == 0) {
          sums.for_each(rows, [&](int r, int n, Floats sum) KVATTN_LAMBDA {
            simd::store_floats(scores + r * tile_tokens + n * lanes, sum);
          });
        } else {
          sums.for_each(rows, [&](int r, int n, Floats sum) KVATTN_LAMBDA {
            add_to(scores + r * tile_tokens + n * lanes, sum);
          });
        }
      }
    } else {
      const Index steps = ceil_div(Products::group_of(keys), 2);
      const float* units = queries + Products::units_start(keys);
      const float* scales = keys.scales + t;
      for (Index k = 0; 2 * k < keys.dim; k += steps, units += 2, scales += 2 * tile_tokens) {
        const Sums sums(queries + k, stride, rows, keys.cells + k * packed_key_stride + t,
                        packed_key_stride, steps);
        const auto add = [&](auto earlier) KVATTN_LAMBDA {
          sums.for_each(rows, [&](int r, int n, Ints sum) KVATTN_LAMBDA {
            float* const score = scores + r * tile_tokens + n * lanes;
            const Floats offset = simd::load_floats(scales + tile_tokens + n * lanes);
            const Floats rest =
                simd::fma(offset, simd::splat(units[r * stride + 1]), earlier(score));
            const Floats product = simd::to_floats(sum) * simd::splat(units[r * stride]);
            simd::store_floats(score,
                               simd::fma(product, simd::load_floats(scales + n * lanes), rest));
          });
        };
        if (k == 0) {
          add([](const float*) KVATTN_LAMBDA { return simd::zero(); });
        } else {
          add([](const float* score) KVATTN_LAMBDA { return simd::load_floats(score); });
        }
      }
    }
  }
};

template <class Products>
struct MatrixAccumulate {
  KVATTN_KERNEL KVATTN_NOINLINE static void multiply(const PackedTile& packed, const Panel& given,
                                                     PrefetchQueue& queue) {
    const Index rows = given.rows;
    const PackedTile values = packed;  // copies, which the stores below cannot alias
    const Panel panel = given;
    if constexpr (Products::depth > 1) Products::round_weights(values, panel.scores, rows);
    const Index steps = ceil_div(values.tokens, Products::depth);
    const Index panels =
        ceil_div(rows, matrix_panel_rows) * ceil_div(values.dim, matrix_panel_width * lanes);
    const Index pace = ceil_div(queue.steps(), panels);
    const auto add_dims = [&]<int N>(Constant<N>, Index d) KVATTN_LAMBDA {
      for (Index first = 0; first < rows; first += matrix_panel_rows) {
        prefetch_steps(queue, pace);
        const float* const weights = panel.scores + first * tile_tokens;
        float* const outputs = panel.data + first * panel.stride + d;
        const MatrixSums<Products, N> sums(weights, tile_tokens, rows - first, values.cells + d,
                                           padded_dim(values.dim), steps);
        sums.for_each(rows - first, [&](int r, int n, auto sum) KVATTN_LAMBDA {
          float* const output = outputs + r * panel.stride + n * lanes;
          if constexpr (Products::is_integer) {
            const Floats unit = simd::splat(weights[r * tile_tokens + tile_tokens - 1]);
            simd::store_floats(output,
                               simd::fma(simd::to_floats(sum), unit, simd::load_floats(output)));
          } else {
            add_to(output, sum);
          }
        });
      }
    };
    for_whole_vectors<matrix_panel_width>(0, round_up(values.dim, lanes), add_dims);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
