// Brings operands into the form that a matrix unit reads, and its sums to the caller's rows.
#pragma once

#include <kvattn/kernel/panels.hpp>
#include <kvattn/simd/matrix_unit.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

using simd::MatrixUnit;

KVATTN_STEP Index unit_steps(Index steps) { return round_up(steps, MatrixUnit::steps); }

/// Calls `join(a, b)` on the vectors of each two of `count` lines, which have `length` floats.
template <class Join>
KVATTN_STEP void join_lines(float* lines, Index stride, Index count, Index length, Join join) {
  for (Index line = 0; line < count; line += 2, lines += 2 * stride) {
    for (Index i = 0; i < length; i += lanes) {
      Ints a = simd::load_ints(lines + i);
      Ints b = simd::load_ints(lines + stride + i);
      join(a, b);
      simd::store_ints(lines + i, a);
      simd::store_ints(lines + stride + i, b);
    }
  }
}

/// For cells that are [step][result]. It adds steps of zeros, as the unit takes no fewer.
template <class Unit = MatrixUnit>
KVATTN_STEP void arrange_cells(float* cells, Index stride, Index steps, Index results) {
  for (Index k = steps; k < unit_steps(steps); ++k) {
    for (Index i = 0; i < results; i += lanes) {
      simd::store_floats(cells + k * stride + i, simd::zero());
    }
  }
  if constexpr (Unit::is_in_vectors) {
    join_lines(cells, stride, unit_steps(steps), results,
               [](Ints& a, Ints& b) KVATTN_LAMBDA { Unit::join_steps(a, b); });
  }
}

/// For factors that are [row][step], in memory for whole panels.
template <class Unit = MatrixUnit>
KVATTN_STEP void arrange_rows([[maybe_unused]] float* factors, [[maybe_unused]] Index stride,
                              [[maybe_unused]] Index rows, [[maybe_unused]] Index steps) {
  if constexpr (Unit::is_in_vectors) {
    join_lines(factors, stride, rows, steps,
               [](Ints& a, Ints& b) KVATTN_LAMBDA { Unit::join_rows(a, b); });
  }
}

/// Has `multiply(sums)` add to N vectors of a panel's first `rows`, which start as zeros unless it
/// `Adds`. The unit moves whole panels, so the last rows of a job pass through spare memory.
template <int N, bool Adds, class Multiply>
KVATTN_STEP void sum_panel(float* to, Index stride, Index rows, Multiply multiply) {
  constexpr Index length = N * lanes;
  alignas(cache_line) float spare[MatrixUnit::rows * length];
  const bool is_whole = rows >= MatrixUnit::rows;
  for (Index r = 0; Adds && !is_whole && r < MatrixUnit::rows; ++r) {
    std::memcpy(spare + r * length, to + lesser(r, rows - 1) * stride, length * sizeof(float));
  }
  float* const at = is_whole ? to : spare;
  MatrixUnit::Sums<false, N> sums;
  Adds ? sums.load(at, is_whole ? stride : length) : sums.clear();
  multiply(sums);
  sums.store(at, is_whole ? stride : length);
  for (Index r = 0; !is_whole && r < rows; ++r) {
    std::memcpy(to + r * stride, spare + r * length, length * sizeof(float));
  }
}

/// How a unit multiplies bytes, as `VectorBytes` says.
struct UnitBytes {
  static constexpr int rows = MatrixUnit::rows;
  static constexpr int width = MatrixUnit::width;
  static constexpr Index steps = MatrixUnit::steps;

  KVATTN_STEP static void arrange(float* factors, Index stride, Index count, Index length) {
    arrange_rows(factors, stride, count, length);
  }

  template <int N>
  class Sums {
   public:
    KVATTN_STEP Sums(const float* factors, Index stride, Index /*rows*/, const float* cells,
                     Index cell_stride, Index count) {
      MatrixUnit::Sums<true, N> sums;
      sums.clear();
      sums.add(factors, stride, cells, cell_stride, count);
      sums.store(at_, N * lanes);
    }

    template <class Use>
    KVATTN_STEP void for_each(Index count, Use use) const {
      const auto row = [&](int r) KVATTN_LAMBDA {
        if (r >= count) return;
        unroll<N>([&](int n)
                      KVATTN_LAMBDA { use(r, n, simd::load_ints(at_ + (r * N + n) * lanes)); });
      };
      if constexpr (MatrixUnit::is_in_vectors) {
        unroll<rows>(row);  // so that the sums stay in their registers
      } else {
        for (int r = 0; r < rows; ++r) row(r);
      }
    }

   private:
    alignas(cache_line) float at_[rows * N * lanes];
  };
};

}  // namespace kvattn::detail::inline KVATTN_ABI
