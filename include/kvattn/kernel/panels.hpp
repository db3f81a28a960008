// Cuts a kernel's work into panels whose size is a constant, so that their sums stay in registers.
#pragma once

#include <kvattn/kernel/loops.hpp>
#include <kvattn/simd/simd.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

using simd::Floats;
using simd::Ints;
using simd::lanes;

/// The vectors of sums in each row of a panel. The other registers are for operands.
constexpr int panel_width(int rows) { return rows <= 2 || simd::registers >= 32 ? 4 : 2; }

/// Covers [first, end) with `panel(Constant<N>, start)`, each for N vectors. N is `Most` while that
/// fits, and then halves, down to `Least`. Returns where the last panel ended.
template <int Most, int Least = 1, class Use>
KVATTN_STEP Index for_vector_panels(Index first, Index end, Use panel) {
  for (; first + Most * lanes <= end; first += Most * lanes) panel(Constant<Most>{}, first);
  if constexpr (Most > Least) return for_vector_panels<Most / 2, Least>(first, end, panel);
  return first;
}

/// Covers all of [0, end): the rest with `panel(Constant<1>, start, count)`, each for the first
/// `count` lanes of one vector.
template <int Most, int Least, class Use>
KVATTN_STEP void cover_with_panels(Index end, Use panel) {
  for (Index first = for_vector_panels<Most, Least>(0, end, panel); first < end; first += lanes) {
    panel(Constant<1>{}, first, lesser(end - first, lanes));
  }
}

/// Lane r is all lanes of rows[r], joined by `op`, for r below R. Repeats spare some shuffles.
template <int R, class Vector, class Op>
KVATTN_STEP Ints fold_rows(const Vector (&rows)[R], Op op) {
  const auto bits = [&](int r) KVATTN_LAMBDA {
    if constexpr (std::is_same_v<Vector, Ints>) {
      return rows[r % R];
    } else {
      return simd::as_ints(rows[r % R]);
    }
  };
  return simd::fold({bits(0), bits(1), bits(2), bits(3)}, op);
}

KVATTN_INLINE void add_to(float* sum, Floats x) { simd::store(sum, simd::load_floats(sum) + x); }

}  // namespace kvattn::detail::inline KVATTN_ABI
