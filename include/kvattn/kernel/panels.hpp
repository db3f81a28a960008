// Cuts a kernel's work into pieces of a constant size, so that their sums stay in registers.
//
// A panel has R rows. Its kernel goes over the results, which are tokens or dims, N vectors at a
// time, with R x N sums.
#pragma once

#include <kvattn/kernel/descriptors.hpp>
#include <kvattn/simd/simd.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

using simd::Floats;
using simd::Ints;
using simd::lanes;

/// N, for a panel of so many rows. The other registers are for operands.
constexpr int panel_width(int rows) { return rows <= 2 || simd::registers >= 32 ? 4 : 2; }

/// For `TileKernel::panels`: `Kernel::multiply<R>` for each R.
template <class Kernel, int... R>
inline constexpr PanelKernel panels_of[] = {{R, Kernel::template multiply<R>}...};

/// Covers [first, end) with `use(Constant<N>, start)`, each for N vectors. N is `Most` while that
/// fits, and then halves, down to `Least`. Returns where the last call ended.
template <int Most, int Least = 1, class Use>
KVATTN_STEP Index for_whole_vectors(Index first, Index end, Use use) {
  for (; first + Most * lanes <= end; first = opaque(first + Most * lanes)) {
    use(Constant<Most>{}, first);
  }
  if constexpr (Most > Least) return for_whole_vectors<Most / 2, Least>(first, end, use);
  return first;
}

/// The same for the vectors that reach `count`, and no more: those after the last `Least` go in one
/// call. A lone row gains a tenth by that, on a sequence of a few blocks.
template <int Most, int Least, class Use>
KVATTN_STEP void for_each_vector(Index count, Use use) {
  const Index end = round_up(count, lanes);
  const Index first = for_whole_vectors<Most, Least>(0, end, use);
  with_constant<Least - 1>(floor_div(end - first, lanes),
                           [&](auto n) KVATTN_LAMBDA { use(n, first); });
}

/// Covers all of [0, end). The rest goes to `use(Constant<1>, start, count)`, each for the first
/// `count` lanes of one vector. It is not compiled if the caller knows that there is no `Rest`.
template <int Most, int Least, bool Rest = true, class Use>
KVATTN_STEP void for_all_vectors(Index end, Use use) {
  Index first = for_whole_vectors<Most, Least>(0, end, use);
  if constexpr (Rest) {
    for (; first < end; first += lanes) use(Constant<1>{}, first, lesser(end - first, lanes));
  }
}

/// Lane r is all lanes of rows[r], joined by `op`, for R of at most 4. Repeats spare some shuffles.
template <int R, class Vector, class Op>
KVATTN_STEP Vector reduce_rows(const Vector (&rows)[R], Op op) {
  if constexpr (std::is_same_v<Vector, Ints>) {
    return simd::reduce_four({rows[0], rows[1 % R], rows[2 % R], rows[3 % R]}, op);
  } else {
    const auto bits = [&](int r) KVATTN_LAMBDA { return simd::as_ints(rows[r % R]); };
    return simd::as_floats(simd::reduce_four({bits(0), bits(1), bits(2), bits(3)}, op));
  }
}

KVATTN_INLINE void add_to(float* sum, Floats x) {
  simd::store_floats(sum, simd::load_floats(sum) + x);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
