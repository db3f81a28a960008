// Loads and stores vectors of floats, in the cells of any float format and at any stride.
#pragma once

#include <kvattn/kernel/panels.hpp>

#include <cstring>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

/// Whether adjacent cells belong to one sum: keys sum over dims, and values over tokens.
constexpr bool is_summed_along(Side side, Arrangement arrangement) {
  return arrangement ==
         (side == Side::keys ? Arrangement::dim_innermost : Arrangement::token_innermost);
}

// Every float format has a load: of a whole vector of adjacent cells or, given a count `n`, of its
// first lanes only, with zeros in the others.

KVATTN_INLINE Floats load_cells(F32Traits, const std::byte* from, std::integral auto... n) {
  return simd::load_floats(from, n...);
}
KVATTN_INLINE Floats load_cells(F16Traits, const std::byte* from, std::integral auto... n) {
  return simd::from_halves(simd::load_words(from, n...));
}
KVATTN_INLINE Floats load_cells(BF16Traits, const std::byte* from, std::integral auto... n) {
  return simd::from_bfloats(simd::load_words(from, n...));
}

// A format that has no store of its own takes the last one, which encodes a lane at a time.

KVATTN_INLINE void store_cells(F32Traits, std::byte* to, Floats x) { simd::store_floats(to, x); }
KVATTN_INLINE void store_cells(F16Traits, std::byte* to, Floats x) {
  simd::store_words(to, simd::to_halves(x));
}
KVATTN_INLINE void store_cells(BF16Traits, std::byte* to, Floats x) {
  simd::store_words(to, simd::to_bfloats(x));
}
template <class F>
KVATTN_INLINE void store_cells(F, std::byte* to, Floats x) {
  float values[lanes];
  simd::store_floats(values, x);
  for (const float value : values) {
    const auto cell = F::encode(value);
    std::memcpy(std::exchange(to, to + sizeof cell), &cell, sizeof cell);
  }
}

template <class F>
struct FloatCells {
  static_assert(
      requires(const std::byte* from) { load_cells(F{}, from) + load_cells(F{}, from, 1); },
      "a float format needs a vector load: add a `load_cells` for it to kernel/load/cells.hpp");
  static constexpr Index size = F::packing.cell_bytes();

  /// Up to a vector of `n` cells, `stride` bytes apart. Other lanes are zero.
  KVATTN_INLINE static Floats gather(const std::byte* from, Index stride, Index n) {
    return stride == size && n >= lanes ? load_cells(F{}, from) : gather_each(from, stride, n);
  }

  KVATTN_INLINE static void scatter(std::byte* to, Index stride, Index n, Floats x) {
    return stride == size && n >= lanes ? store_cells(F{}, to, x) : scatter_each(to, stride, n, x);
  }

 private:
  KVATTN_NOINLINE static void scatter_each(std::byte* to, Index stride, Index n, Floats x) {
    std::byte cells[lanes * size];
    store_cells(F{}, cells, x);
    copy_cells<size>(to, stride, cells, size, lesser(n, lanes));
  }

  KVATTN_NOINLINE static Floats gather_each(const std::byte* from, Index stride, Index n) {
    if (stride == size && n > 0) return load_cells(F{}, from, n);
    std::byte cells[lanes * size] = {};
    copy_cells<size>(cells, size, from, stride, lesser(n, lanes));
    return load_cells(F{}, cells);
  }
};

KVATTN_INLINE Floats load_halves(const std::byte* from) { return load_cells(F16Traits{}, from); }

/// The scale and the offset of each lane.
struct Scaling {
  Floats scale;
  Floats offset;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
