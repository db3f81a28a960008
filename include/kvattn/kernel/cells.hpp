// Moves vectors of floats from and to memory of any float type and stride.
#pragma once

#include <kvattn/kernel/panels.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

template <Precision P>
struct FloatCells {
  static constexpr Index size = traits(P).cell_bytes();

  /// A whole vector of adjacent cells or, given `n`, only its first lanes.
  template <class... Count>
  KVATTN_INLINE static Floats load(const std::byte* from, Count... n) {
    if constexpr (P == Precision::f32) {
      return simd::load_floats(from, n...);
    } else if constexpr (P == Precision::f16) {
      return simd::from_halves(simd::load_words(from, n...));
    } else {
      return simd::from_bfloats(simd::load_words(from, n...));
    }
  }

  KVATTN_INLINE static void store(std::byte* to, Floats x) {
    if constexpr (P == Precision::f32) {
      simd::store(to, x);
    } else {
      simd::store_words(to, P == Precision::f16 ? simd::to_halves(x) : simd::to_bfloats(x));
    }
  }

  /// Up to a vector of `n` cells, `stride` bytes apart. Other lanes are zero.
  KVATTN_INLINE static Floats gather(const std::byte* from, Index stride, Index n) {
    return stride == size && n >= lanes ? load(from) : gather_each(from, stride, n);
  }

  KVATTN_INLINE static void scatter(std::byte* to, Index stride, Index n, Floats x) {
    return stride == size && n >= lanes ? store(to, x) : scatter_each(to, stride, n, x);
  }

 private:
  [[gnu::noinline]] static void scatter_each(std::byte* to, Index stride, Index n, Floats x) {
    std::byte cells[lanes * size];
    store(cells, x);
    copy_cells<size>(to, stride, cells, size, lesser(n, lanes));
  }

  [[gnu::noinline]] static Floats gather_each(const std::byte* from, Index stride, Index n) {
    std::byte cells[lanes * size] = {};
    copy_cells<size>(cells, size, from, stride, lesser(n, lanes));
    return load(cells);
  }
};

/// Calls `use(FloatCells<P>{})` for a precision that is known only at run time.
template <class Use>
KVATTN_STEP auto with_cells(Precision precision, Use use) {
  if (precision == Precision::f32) return use(FloatCells<Precision::f32>{});
  if (precision == Precision::f16) return use(FloatCells<Precision::f16>{});
  return use(FloatCells<Precision::bf16>{});
}

/// Up to a vector of the dims from `first` to `end`. Other lanes are zero.
KVATTN_STEP Floats load_dims(const Row& row, Index first, Index end) {
  return with_cells(row.precision, [&](auto cells) KVATTN_LAMBDA {
    return cells.gather(row.data + first * row.stride, row.stride, end - first);
  });
}

KVATTN_STEP void store_dims(const Row& row, Index first, Index end, Floats x) {
  with_cells(row.precision, [&](auto cells) KVATTN_LAMBDA {
    cells.scatter(row.data + first * row.stride, row.stride, end - first, x);
  });
}

/// Copies `dim` values, converting them.
KVATTN_KERNEL inline void convert_row(Row from, Row to, Index dim) {
  for (Index d = 0; d < dim; d += lanes) store_dims(to, d, dim, load_dims(from, d, dim));
}

/// Calls `use(cells, r, d, at, stride, n)` for each vector of each row r, where n is what is left
/// from dim d on. For whole vectors of adjacent cells, the last two are constants.
template <class Use>
KVATTN_STEP void for_vectors(RowList rows, Index dim, Use use) {
  with_cells(rows.precision, [&](auto cells) KVATTN_LAMBDA {
    const Index whole = rows.stride == cells.size ? round_down(dim, lanes) : 0;
    for (Index r = 0; r < rows.count; ++r) {
      std::byte* const start = rows.starts[r];
      for (Index d = 0; d < whole; d += lanes) {
        use(cells, r, d, start + d * cells.size, cells.size, lanes);
      }
    }
    for (Index r = 0; whole < dim && r < rows.count; ++r) {
      for (Index d = whole; d < dim; d += lanes) {
        use(cells, r, d, rows.starts[r] + d * rows.stride, rows.stride, dim - d);
      }
    }
  });
}

/// From rows, times `factor`, to floats that are padded with zeros to whole vectors.
KVATTN_KERNEL [[gnu::noinline]] inline void load_rows(const RowList& from, Index dim, float factor,
                                                      float* to, Index stride) {
  for_vectors(from, dim, [&](auto cells, Index r, Index d, auto... where) KVATTN_LAMBDA {
    simd::store(to + r * stride + d, cells.gather(where...) * simd::splat(factor));
  });
}

/// From such floats, times a factor for each, to rows.
KVATTN_KERNEL inline void store_rows(const float* from, Index stride, Index dim,
                                     const float* factors, const RowList& to) {
  for_vectors(to, dim, [&](auto cells, Index r, Index d, auto... where) KVATTN_LAMBDA {
    cells.scatter(where..., simd::load_floats(from + r * stride + d) * simd::splat(factors[r]));
  });
}

/// Whether every value is a number of at most this magnitude.
KVATTN_KERNEL inline bool is_within(const Row& row, Index dim, float limit) {
  Ints top = simd::splat(0);
  for_vectors(as_list(row), dim, [&](auto cells, Index, Index, auto... where) KVATTN_LAMBDA {
    top = simd::max(top, simd::magnitude(cells.gather(where...)));
  });
  std::int32_t folded[lanes];
  simd::store(folded, simd::fold({top, top, top, top}, simd::max_ints));
  return folded[0] <= __builtin_bit_cast(std::int32_t, limit);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
