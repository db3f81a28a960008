// Scores a full tile of keys for hundreds of rows, in int8.
//
//   scores[r][t] = queries[r] . mean + unit[r] * scale[t] * (rounded[r] . codes[t])
//
// `mean` is the tile's mean key, so a bias that the keys share costs no accuracy. The rest of each
// key, and each query, is rotated before it is rounded, which spreads a large dim over the others.
// That is codec/rotation.hpp's rotation, of each `part` of a head.
#pragma once

#include <kvattn/kernel/codec/rotation.hpp>
#include <kvattn/kernel/matrix/bytes.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class ByteKeys {
 public:
  static bool fits(const Geometry& keys) {
    return keys.dim % block_tokens == 0 && keys.dim <= most_dims;
  }

  /// A rounded query is its bytes, each 128 more than its number, and then two floats: its unit,
  /// and its product with the mean.
  template <class On>
  static Index query_bytes(const Geometry& keys) {
    return round_up(keys.dim + 8, greater(cache_line / 4, 4 * On::steps));
  }

  template <class On>
  KVATTN_KERNEL static void pack_queries(const Geometry& keys, const Panel& panel) {
    const Index dim = keys.dim;
    const Index part = part_of(dim);
    const Rotation rotation(part);
    for (Index r = 0; r < panel.rows; ++r) {
      alignas(cache_line) float rotated[most_dims + most_lanes];
      for (Index first = 0; first < dim; first += part) {
        rotation.to_query(panel.data + r * panel.stride + first, rotated + first);
      }
      Ints tops = simd::splat(0);
      for (Index d = 0; d < dim; d += lanes) {
        tops = simd::max(tops, simd::magnitude(simd::load_floats(rotated + d)));
      }
      const float top = simd::reduce(MatrixBytes::invertible(tops), simd::max_ints);
      const Floats inverse = simd::splat(MatrixBytes::largest / top);
      std::byte* const to = panel.packed + r * panel.packed_stride;
      for (Index d = 0; d < dim; d += lanes) {
        const Ints rounded = simd::to_ints(simd::load_floats(rotated + d) * inverse);
        simd::store_bytes(to + d, (rounded + simd::splat(128)) & simd::splat(0xff));
      }
      reinterpret_cast<float*>(to + dim)[0] = top / MatrixBytes::largest;
    }
    On::arrange(reinterpret_cast<float*>(panel.packed), panel.packed_stride / 4, panel.rows,
                dim / 4);
  }

  /// Turns a tile of floats into quads of codes. Its `scales` get each key's scale, what its sums
  /// start from, and then the mean.
  KVATTN_KERNEL KVATTN_NOINLINE static void round(const PackedTile& given) {
    const PackedTile keys = given;  // a copy, which the stores below cannot alias
    find_mean(keys);
    const Index part = part_of(keys.dim);
    for (Index t = 0; t < tile_tokens; t += lanes) {
      Ints tops = simd::splat(0);
      for (Index first = 0; first < keys.dim; first += part) {
        float* const cells = keys.cells + first * packed_key_stride + t;
        for (Index d = 0; d < part; d += 8) rotate_eight(cells, mean_of(keys) + first, d);
        with_constant<4>(trailing_zeros(to_size(part)) - 3, [&]<int N>(Constant<N>) KVATTN_LAMBDA {
          for (Index d = 0; d < 8; ++d) rotate_across<1 << N>(cells + d * packed_key_stride, tops);
        });
      }
      round_vector(keys, t, MatrixBytes::invertible(tops));
    }
  }

  template <class On>
  KVATTN_KERNEL KVATTN_NOINLINE static void multiply(const PackedTile& packed, const Panel& given,
                                                     PrefetchQueue& queue) {
    const PackedTile keys = packed;  // copies, which the stores below cannot alias
    const Panel panel = given;
    constexpr Index width = On::width * lanes;
    const Index pace =
        ceil_div(queue.steps(), ceil_div(panel.rows, On::rows) * (tile_tokens / width));
    for (Index t = 0; t < tile_tokens; t += width) {
      for (Index r = 0; r < panel.rows; r += On::rows) {
        prefetch_steps(queue, pace);
        const Panel own = panel.part({r, lesser(r + On::rows, panel.rows)});
        for (Index i = 0; t == 0 && i < own.rows; i += mean_rows) {
          multiply_by_mean(keys, own.part({i, lesser(i + mean_rows, own.rows)}));
        }
        score_panel<On>(keys, t, own);
      }
    }
  }

 private:
  static constexpr Index most_dims = 1024;
  static constexpr Index most_part = 128;
  static constexpr int mean_rows = 6;  // that meet the mean together

  KVATTN_STEP static Index part_of(Index dim) { return lesser(dim & -dim, most_part); }
  KVATTN_STEP static float* starts_of(const PackedTile& keys) { return keys.scales + tile_tokens; }
  KVATTN_STEP static float* mean_of(const PackedTile& keys) {
    return keys.scales + 2 * tile_tokens;
  }
  KVATTN_STEP static float* floats_of(const PackedTile& keys, const Panel& panel, Index r) {
    return reinterpret_cast<float*>(panel.packed + r * panel.packed_stride + keys.dim);
  }

  KVATTN_STEP static void find_mean(const PackedTile& keys) {
    for (Index d = 0; d < keys.dim; d += 4) {
      Floats sums[4];
      unroll<tile_tokens / lanes, 4>([&](int v, int i) KVATTN_LAMBDA {
        const Floats x = simd::load_floats(keys.cells + (d + i) * packed_key_stride + v * lanes);
        sums[i] = v == 0 ? x : sums[i] + x;
      });
      simd::store_floats(mean_of(keys) + d,
                         reduce_rows(sums, simd::add_floats) * simd::splat(1.0F / tile_tokens));
    }
  }

  /// The Hadamard transform of N vectors.
  template <int N, int Distance = 1>
  KVATTN_STEP static void transform(Floats (&x)[N]) {
    unroll<N>([&](int i) KVATTN_LAMBDA {
      if ((i & Distance) != 0) return;
      const Floats other = x[(i + Distance) % N];
      x[(i + Distance) % N] = x[i] - other;
      x[i] = x[i] + other;
    });
    if constexpr (2 * Distance < N) transform<N, 2 * Distance>(x);
  }

  /// The rotation's first stages, for dims `d` and on of a part.
  KVATTN_STEP static void rotate_eight(float* cells, const float* mean, Index d) {
    Floats x[8];
    unroll<8>([&](int i) KVATTN_LAMBDA {
      const Floats cell = simd::load_floats(cells + (d + i) * packed_key_stride);
      x[i] = Rotation::with_sign(cell - simd::splat(mean[d + i]), d + i);
    });
    transform(x);
    unroll<8>([&](int i)
                  KVATTN_LAMBDA { simd::store_floats(cells + (d + i) * packed_key_stride, x[i]); });
  }

  /// Its last ones, for every eighth dim.
  template <int N>
  KVATTN_STEP static void rotate_across(float* cells, Ints& tops) {
    Floats x[N];
    unroll<N>([&](int i)
                  KVATTN_LAMBDA { x[i] = simd::load_floats(cells + 8 * packed_key_stride * i); });
    transform(x);
    Ints own = simd::splat(0);
    unroll<N>([&](int i) KVATTN_LAMBDA {
      simd::store_floats(cells + 8 * packed_key_stride * i, x[i]);
      own = simd::max(own, simd::magnitude(x[i]));
    });
    tops = simd::max(tops, own);
  }

  KVATTN_STEP static void round_vector(const PackedTile& keys, Index t, Floats tops) {
    const Floats inverse = simd::splat(MatrixBytes::largest) / tops;
    Ints sums = simd::splat(0);
    for (Index d = 0; d < keys.dim; d += 4) {
      const Ints quads = MatrixBytes::to_quads([&](int i) KVATTN_LAMBDA {
        return simd::load_floats(keys.cells + (d + i) * packed_key_stride + t) * inverse;
      });
      simd::store_ints(keys.cells + d / 4 * packed_key_stride + t, quads);
      sums = simd::dot_bytes(sums, simd::splat(0x01010101), quads);
    }
    const auto part = static_cast<float>(part_of(keys.dim));  // by which rotating twice multiplies
    simd::store_floats(keys.scales + t, tops * simd::splat(1 / (MatrixBytes::largest * part)));
    simd::store_ints(starts_of(keys) + t, sums * simd::splat(-128));
  }

  KVATTN_STEP static void multiply_by_mean(const PackedTile& keys, const Panel& panel) {
    FloatSums<FloatProducts<F32Traits>, mean_rows, 1> sums;
    for (Index d = 0; d < keys.dim; d += lanes) {
      sums.add(
          [&](int r) KVATTN_LAMBDA {
            return simd::load_floats(panel.data + lesser(r, panel.rows - 1) * panel.stride + d);
          },
          [&](int) KVATTN_LAMBDA { return simd::load_floats(mean_of(keys) + d); });
    }
    sums.reduce([&](int r, int, float total) KVATTN_LAMBDA {
      floats_of(keys, panel, lesser(r, panel.rows - 1))[1] = total;
    });
  }

  template <class On>
  KVATTN_STEP static void score_panel(const PackedTile& keys, Index t, const Panel& panel) {
    const typename On::template Sums<On::width> sums(
        reinterpret_cast<float*>(panel.packed), panel.packed_stride / 4, panel.rows, keys.cells + t,
        packed_key_stride, keys.dim / 4);
    Floats scales[On::width];
    unroll<On::width>(
        [&](int n) KVATTN_LAMBDA { scales[n] = simd::load_floats(keys.scales + t + n * lanes); });
    Floats unit = simd::zero();
    Floats with_mean = simd::zero();
    sums.for_each(panel.rows, [&](int r, int n, Ints sum) KVATTN_LAMBDA {
      if (n == 0) {
        unit = simd::splat(floats_of(keys, panel, r)[0]);
        with_mean = simd::splat(floats_of(keys, panel, r)[1]);
      }
      const Index at = t + n * lanes;
      const Floats product =
          simd::to_floats(sum + simd::load_ints(starts_of(keys) + at)) * scales[n];
      simd::store_floats(panel.scores + r * tile_tokens + at, simd::fma(product, unit, with_mean));
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
