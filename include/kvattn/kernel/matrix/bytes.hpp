// The int8 products of matrix kernels, as products.hpp has the others.
#pragma once

#include <kvattn/kernel/matrix/multiply.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A step multiplies four unsigned bytes of a row by four signed ones of each lane.
struct MatrixBytes {
  using Sum = Ints;
  static constexpr const char* name = "i8";
  static constexpr Index depth = 4;
  static constexpr float largest = 127;

  KVATTN_STEP static Sum zero() { return simd::splat(0); }
  KVATTN_STEP static Ints add(Floats row, Floats cells, Ints sum) {
    return simd::dot_bytes(sum, simd::as_ints(row), simd::as_ints(cells));
  }

  /// Each lane gets its four numbers, rounded.
  template <class Number>
  KVATTN_STEP static Ints to_quads(Number number) {
    const auto byte = [&](int i) KVATTN_LAMBDA { return simd::to_ints(number(i)); };
    const Ints low = simd::splat(0xff);
    return ((byte(0) & low) | simd::shift_left(byte(1) & low, 8)) |
           (simd::shift_left(byte(2) & low, 16) | simd::shift_left(byte(3), 24));
  }

  /// Magnitudes as their bits, made large enough for their inverses to be finite.
  KVATTN_STEP static Floats invertible(Ints tops) {
    return simd::as_floats(simd::max(tops, simd::as_ints(simd::splat(0x1p-110F))));
  }
};

/// How the vectors multiply them: in panels of so many `rows` and a `width`, and in multiples of so
/// many `steps`. The rows of factors must first pass `arrange`.
struct VectorBytes {
  static constexpr int rows = matrix_panel_rows;
  static constexpr int width = matrix_panel_width;
  static constexpr Index steps = 1;

  KVATTN_STEP static void arrange(float*, Index, Index, Index) {}

  template <int N>
  using Sums = MatrixSums<MatrixBytes, N>;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
