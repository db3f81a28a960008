// The products of float cells with factors: queries, or weights.
#pragma once

#include <kvattn/kernel/cells.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

// A step takes `depth` successive cells of the summed axis for each lane, the last of them `next`
// bytes after the first. After `round`, float i of a row of factors is what step i multiplies by.

template <Precision P>
struct FloatProducts {
  static constexpr const char* name = "f32";
  static constexpr Index depth = 1;

  KVATTN_STEP static void round(float*, Index) {}

  template <class... Count>
  KVATTN_STEP static Floats load(const std::byte* from, Index, Count... n) {
    return FloatCells<P>::load(from, n...);
  }
  KVATTN_STEP static Floats add(Floats a, Floats b, Floats sum) { return simd::fma(a, b, sum); }
};

/// Twice the products for each instruction, at the price of rounding the factors to bf16.
struct BFloatProducts {
  static constexpr const char* name = "bf16";
  static constexpr Index depth = 2;

  /// In place, for `count` factors that are padded to whole vectors.
  KVATTN_STEP static void round(float* factors, Index count) {
    for (Index i = 0; i < count; i += lanes) {
      simd::store_words(factors + i / 2, simd::round_factors(simd::load_floats(factors + i)));
    }
  }

  template <class... Count>
  KVATTN_STEP static Floats load(const std::byte* from, Index next, Count... n) {
    return simd::pair_bfloats(simd::load_words(from, n...), simd::load_words(from + next, n...));
  }
  KVATTN_STEP static Floats add(Floats a, Floats b, Floats sum) {
    return simd::dot_bfloats(a, b, sum);
  }
};

template <Precision P>
using FastestProducts = std::conditional_t<P == Precision::bf16 && simd::has_bfloat_dots,
                                           BFloatProducts, FloatProducts<P>>;

}  // namespace kvattn::detail::inline KVATTN_ABI
