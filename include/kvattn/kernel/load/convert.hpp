// Converts between the caller's rows, whose type is known only at run time, and floats.
#pragma once

#include <kvattn/kernel/load/cells.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Calls `use(FloatCells<F>{})` for the type of a row's elements.
template <class Use>
KVATTN_STEP auto with_cells(Precision precision, Use use) {
  if (precision == Precision::f32) return use(FloatCells<F32Traits>{});
  if (precision == Precision::f16) return use(FloatCells<F16Traits>{});
  return use(FloatCells<BF16Traits>{});
}

/// Up to a vector of some `dims`, from the first on. Other lanes are zero.
KVATTN_STEP Floats load_dims(const Row& row, Range dims) {
  return with_cells(row.precision, [&](auto cells) KVATTN_LAMBDA {
    return cells.gather(row.data + dims.first * row.stride, row.stride, dims.end - dims.first);
  });
}

KVATTN_STEP void store_dims(const Row& row, Range dims, Floats x) {
  with_cells(row.precision, [&](auto cells) KVATTN_LAMBDA {
    cells.scatter(row.data + dims.first * row.stride, row.stride, dims.end - dims.first, x);
  });
}

/// Calls `use(cells, r, d, at, stride, n)` for each vector of each row r, where n is what is left
/// from dim d on. For whole vectors of adjacent cells, the last two are constants.
template <class Use>
KVATTN_STEP void for_vectors(RowList rows, Index dim, Use use) {
  with_cells(rows.precision, [&](auto cells) KVATTN_LAMBDA {
    const Index whole = rows.stride == cells.size ? round_down(dim, lanes) : 0;
    for (Index r = 0; r < rows.count; ++r) {
      std::byte* const start = rows.starts[r];
      for_whole_vectors<4>(0, whole, [&]<int N>(Constant<N>, Index first) KVATTN_LAMBDA {
        unroll<N>([&](int n) KVATTN_LAMBDA {
          const Index d = first + n * lanes;
          use(cells, r, d, start + d * cells.size, cells.size, lanes);
        });
      });
    }
    for (Index r = 0; whole < dim && r < rows.count; ++r) {
      for (Index d = whole; d < dim; d += lanes) {
        use(cells, r, d, rows.starts[r] + d * rows.stride, rows.stride, dim - d);
      }
    }
  });
}

/// to[r][d] = factor * from[r][d]. Each row of `to` is padded with zeros to whole vectors.
KVATTN_KERNEL KVATTN_NOINLINE inline void load_rows(const RowList& from, Index dim, float factor,
                                                    float* to, Index stride) {
  for_vectors(from, dim, [&](auto cells, Index r, Index d, auto... where) KVATTN_LAMBDA {
    simd::store_floats(to + r * stride + d, cells.gather(where...) * simd::splat(factor));
  });
}

/// to[r][d] = factors[r] * from[r][d], where the rows of `from` are padded to whole vectors.
KVATTN_KERNEL inline void store_rows(const float* from, Index stride, Index dim,
                                     const float* factors, const RowList& to) {
  for_vectors(to, dim, [&](auto cells, Index r, Index d, auto... where) KVATTN_LAMBDA {
    cells.scatter(where..., simd::load_floats(from + r * stride + d) * simd::splat(factors[r]));
  });
}

/// Whether every value is a number of at most this magnitude.
KVATTN_KERNEL inline bool is_within(const Row& row, Index dim, float limit) {
  Ints top = simd::splat(0);
  const auto take = [&](Floats x) KVATTN_LAMBDA { top = simd::max(top, simd::magnitude(x)); };
  with_cells(row.precision, [&](auto cells) KVATTN_LAMBDA {
    Index d = 0;
    for (; row.stride == cells.size && d + 4 * lanes <= dim; d += 4 * lanes) {
      unroll<4>([&](int i) KVATTN_LAMBDA {
        take(cells.gather(row.data + (d + i * lanes) * cells.size, cells.size, lanes));
      });
    }
    for (; d < dim; d += lanes) take(cells.gather(row.data + d * row.stride, row.stride, dim - d));
  });
  const float largest = simd::reduce(simd::as_floats(top), simd::max_ints);  // as bits
  return bits_as<std::int32_t>(largest) <= bits_as<std::int32_t>(limit);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
