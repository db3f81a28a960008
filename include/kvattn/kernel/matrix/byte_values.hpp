// Accumulates a full tile of values for hundreds of rows, in int8.
//
//   outputs[r][d] += unit[r] * scale[d] * (rounded[r] . codes[d]) + lost[r] * mean[d]
//
// A row's largest weight becomes 255. What rounding has `lost` of its sum goes to the tile's mean
// value, so that many small weights keep their share.
#pragma once

#include <kvattn/kernel/matrix/bytes.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class ByteValues {
 public:
  /// Turns a tile of floats into quads of codes. Its `scales` get each dim's scale, and then its
  /// mean.
  KVATTN_KERNEL KVATTN_NOINLINE static void round(const PackedTile& given) {
    const PackedTile values = given;  // a copy, which the stores below cannot alias
    for_whole_vectors<matrix_panel_width>(0, round_up(values.dim, lanes),
                                          [&]<int N>(Constant<N>, Index d)
                                              KVATTN_LAMBDA { round_dims<N>(values, d); });
  }

  KVATTN_KERNEL KVATTN_NOINLINE static void multiply(const PackedTile& packed, const Panel& given,
                                                     PrefetchQueue& queue) {
    const PackedTile values = packed;  // copies, which the stores below cannot alias
    const Panel panel = given;
    const Index panels =
        ceil_div(panel.rows, matrix_panel_rows) * ceil_div(values.dim, matrix_panel_width * lanes);
    const Index pace = ceil_div(queue.steps(), panels);
    for (Index first = 0; first < panel.rows; first += rounded_rows) {
      const Panel some = panel.part({first, lesser(first + rounded_rows, panel.rows)});
      Factors factors;
      round_weights(some, factors);
      const auto add_dims = [&]<int N>(Constant<N>, Index d) KVATTN_LAMBDA {
        for (Index r = 0; r < some.rows; r += matrix_panel_rows) {
          prefetch_steps(queue, pace);
          add_panel<N>(values, d, some, factors, r);
        }
      };
      for_whole_vectors<matrix_panel_width>(0, round_up(values.dim, lanes), add_dims);
    }
  }

 private:
  static constexpr float largest_weight = 255;
  /// So many rows are rounded together, which overlaps their long chains of dependent steps.
  static constexpr Index rounded_rows = 24;

  struct alignas(cache_line) Factors {
    float weights[rounded_rows][tile_tokens / 4];  // as bytes
    float units[rounded_rows + lanes];
    float lost[rounded_rows + lanes];
  };

  KVATTN_STEP static float* mean_of(const PackedTile& values) {
    return values.scales + padded_dim(values.dim);
  }

  template <int N>
  KVATTN_STEP static void round_dims(const PackedTile& values, Index d) {
    const Index stride = padded_dim(values.dim);
    const auto at = [&](Index t, int n)
                        KVATTN_LAMBDA { return values.cells + t * stride + d + n * lanes; };
    Ints tops[N];
    Floats means[N];
    unroll<N>([&](int n) KVATTN_LAMBDA {
      tops[n] = simd::splat(0);
      means[n] = simd::zero();
    });
    for (Index t = 0; t < tile_tokens; ++t) {
      unroll<N>([&](int n) KVATTN_LAMBDA {
        const Floats x = simd::load_floats(at(t, n));
        tops[n] = simd::max(tops[n], simd::magnitude(x));
        means[n] = simd::fma(x, simd::splat(1.0F / tile_tokens), means[n]);
      });
    }
    Floats inverses[N];
    unroll<N>([&](int n) KVATTN_LAMBDA {
      const Floats top = MatrixBytes::invertible(tops[n]);
      inverses[n] = simd::splat(MatrixBytes::largest) / top;
      simd::store_floats(values.scales + d + n * lanes,
                         top * simd::splat(1 / MatrixBytes::largest));
      simd::store_floats(mean_of(values) + d + n * lanes, means[n]);
    });
    for (Index t = 0; t < tile_tokens; t += 4) {
      unroll<N>([&](int n) KVATTN_LAMBDA {
        simd::store_ints(at(t / 4, n), MatrixBytes::to_quads([&](int i) KVATTN_LAMBDA {
                           return simd::load_floats(at(t + i, n)) * inverses[n];
                         }));
      });
    }
  }

  /// Rows past the last repeat it.
  KVATTN_STEP static void round_weights(const Panel& panel, Factors& to) {
    const auto load = [&](Index r, int v) KVATTN_LAMBDA {
      return simd::load_floats(panel.scores + lesser(r, panel.rows - 1) * tile_tokens + v * lanes);
    };
    float inverses[rounded_rows + lanes];
    for (Index first = 0; first < panel.rows; first += 4) {
      Floats tops[4];  // a NaN may be lost here, but shows in the softmax's sum
      unroll<tile_tokens / lanes, 4>([&](int v, int r) KVATTN_LAMBDA {
        tops[r] = v == 0 ? load(first + r, v) : simd::max(tops[r], load(first + r, v));
      });
      const Floats top = MatrixBytes::invertible(simd::as_ints(reduce_rows(tops, simd::max_ints)));
      simd::store_floats(to.units + first, top * simd::splat(1 / largest_weight));
      simd::store_floats(inverses + first, simd::splat(largest_weight) / top);
    }
    for (Index first = 0; first < panel.rows; first += 4) {
      Floats rests[4];
      unroll<4, tile_tokens / lanes / 4>([&](int r, int four) KVATTN_LAMBDA {
        Ints rounded[4];
        unroll<4>([&](int v) KVATTN_LAMBDA {
          // Less 128, as the bytes are packed with signs.
          const Floats x = simd::fma(load(first + r, 4 * four + v),
                                     simd::splat(inverses[first + r]), simd::splat(-128.0F));
          rounded[v] = simd::to_ints(x);
          const Floats rest = x - simd::to_floats(rounded[v]);
          rests[r] = four + v == 0 ? rest : rests[r] + rest;
        });
        simd::store_ints(
            to.weights[first + r] + four * lanes,
            simd::pack_bytes(rounded) ^ simd::splat(bits_as<std::int32_t>(0x80808080U)));
      });
      simd::store_floats(to.lost + first, reduce_rows(rests, simd::add_floats));
    }
  }

  /// For the rows of a panel from the `first` on.
  template <int N>
  KVATTN_STEP static void add_panel(const PackedTile& values, Index d, const Panel& panel,
                                    const Factors& factors, Index first) {
    const MatrixSums<MatrixBytes, N> sums(factors.weights[first], tile_tokens / 4,
                                          panel.rows - first, values.cells + d,
                                          padded_dim(values.dim), tile_tokens / 4);
    Floats scales[N];
    unroll<N>([&](int n)
                  KVATTN_LAMBDA { scales[n] = simd::load_floats(values.scales + d + n * lanes); });
    Floats unit = simd::zero();
    Floats lost = simd::zero();
    sums.for_each(panel.rows - first, [&](int r, int n, Ints sum) KVATTN_LAMBDA {
      if (n == 0) {
        unit = simd::splat(factors.units[first + r]);
        lost = simd::splat(factors.lost[first + r]) * unit;
      }
      float* const output = panel.data + (first + r) * panel.stride + d + n * lanes;
      const Floats rest = simd::fma(lost, simd::load_floats(mean_of(values) + d + n * lanes),
                                    simd::load_floats(output));
      simd::store_floats(output, simd::fma(simd::to_floats(sum) * unit, scales[n], rest));
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
