// The products of float cells with factors, which are queries or weights, and the sums of those.
#pragma once

#include <kvattn/kernel/load/cells.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

// One step adds `depth` products to each lane: those of successive cells of the summed axis, of
// which `load` is told where each lies. Its factors take the 32 bits of one float.

template <class F>
struct FloatProducts {
  static constexpr const char* name = "f32";
  static constexpr Index depth = 1;

  KVATTN_STEP static Floats load(const std::byte* from, const std::byte*, std::integral auto... n) {
    return load_cells(F{}, from, n...);
  }
  KVATTN_STEP static Floats add(Floats a, Floats b, Floats sum) { return simd::fma(a, b, sum); }
};

/// Twice the products for each instruction, at the price of rounding the factors to bf16.
struct BFloatProducts {
  static constexpr const char* name = "bf16";
  static constexpr Index depth = 2;

  static Index query_bytes(const Geometry& keys) { return 2 * round_up(keys.dim, 2 * most_lanes); }

  KVATTN_KERNEL static void pack_queries(const Geometry& keys, const Panel& panel) {
    for (Index r = 0; r < panel.rows; ++r) {
      round(panel.data + r * panel.stride, panel.packed + r * panel.packed_stride, keys.dim);
    }
  }

  /// In place.
  KVATTN_STEP static void pack_weights(float* weights, Index rows, Index tokens) {
    for (; rows-- > 0; weights += tile_tokens) round(weights, float_row(weights).data, tokens);
  }

  KVATTN_STEP static Floats load(const std::byte* from, const std::byte* next,
                                 std::integral auto... n) {
    return simd::pair_bfloats(simd::load_words(from, n...), simd::load_words(next, n...));
  }
  KVATTN_STEP static Floats add(Floats a, Floats b, Floats sum) {
    return simd::dot_bfloats(a, b, sum);
  }

 private:
  /// Rounds `count` factors, padded to whole vectors.
  KVATTN_STEP static void round(const float* from, std::byte* to, Index count) {
    for (Index i = 0; i < count; i += lanes) {
      simd::store_words(to + 2 * i, simd::round_factors(simd::load_floats(from + i)));
    }
  }
};

template <class F>
using FastestProducts = std::conditional_t<std::is_same_v<F, BF16Traits> && simd::has_bfloat_dots,
                                           BFloatProducts, FloatProducts<F>>;

/// R rows of N vectors.
template <class Products, int R, int N>
struct FloatSums {
  Floats at[R][N];

  KVATTN_STEP FloatSums() {
    unroll<R, N>([&](int r, int n) KVATTN_LAMBDA { at[r][n] = simd::zero(); });
  }

  /// at[r][n] += factor(r) * load(n)
  template <class Factor, class Load>
  KVATTN_STEP void add(Factor factor, Load load) {
    Floats cells[N];
    unroll<N>([&](int n) KVATTN_LAMBDA { cells[n] = load(n); });
    unroll<R>([&](int r) KVATTN_LAMBDA {
      Floats by = factor(r);
      unroll<N>([&](int n) KVATTN_LAMBDA { at[r][n] = Products::add(by, cells[n], at[r][n]); });
    });
  }

  /// The same, where factor(r) is factors[r * stride] in every lane.
  template <class Load>
  KVATTN_STEP void add_splat(const float* factors, Index stride, Load load) {
    add([&](int r) KVATTN_LAMBDA { return simd::splat(factors[r * stride]); }, load);
  }

  /// Calls `use(r, n, total)` with the total of each sum's lanes.
  template <class Use>
  KVATTN_STEP void reduce(Use use) const {
    unroll<(R * N + 3) / 4>([&](int four) KVATTN_LAMBDA {
      const int first = 4 * four;
      const auto sum = [&](int i)
                           KVATTN_LAMBDA { return at[(first + i) / N % R][(first + i) % N]; };
      float totals[lanes];
      simd::store_floats(
          totals, reduce_rows<4, Floats>({sum(0), sum(1), sum(2), sum(3)}, simd::add_floats));
      unroll<4>([&](int i) KVATTN_LAMBDA {
        if (first + i < R * N) use((first + i) / N, (first + i) % N, totals[i]);
      });
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
