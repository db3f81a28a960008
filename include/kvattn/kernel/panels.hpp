// Cuts a kernel's work into panels whose size is a constant, so that their sums stay in registers.
#pragma once

#include <kvattn/kernel/tile.hpp>
#include <kvattn/simd/simd.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

using simd::Floats;
using simd::Ints;
using simd::lanes;

/// The vectors of sums in each row of a panel. The other registers are for operands.
constexpr int panel_width(int rows) { return rows <= 2 || simd::registers >= 32 ? 4 : 2; }

template <int N>
using Constant = std::integral_constant<int, N>;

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

/// Calls `cell(r, n)` for each cell of an R x N panel, unrolled.
template <int R, int N, class Cell>
KVATTN_STEP void for_cells(Cell cell) {
  KVATTN_UNROLL
  for (int r = 0; r < R; ++r) {
    KVATTN_UNROLL
    for (int n = 0; n < N; ++n) cell(r, n);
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

/// Takes `Count` bursts, if so many are left.
template <int Count = 1>
KVATTN_STEP void prefetch_bursts(Lookahead& ahead) {
  const Burst* const bursts = ahead.next;
  if (Count == 1 ? bursts == ahead.end : ahead.end - bursts < Count) return;
  ahead.next = bursts + Count;
  for (int b = 0; b < Count; ++b) {
    const Burst& burst = bursts[b];
    const auto* const planes = reinterpret_cast<const std::byte*>(ahead.blocks);
    const Index start =
        address_of(*reinterpret_cast<std::byte* const*>(planes + burst.plane)) + burst.offset;
    for_cells<1, burst_lines>([&](int, int i)
                                  KVATTN_LAMBDA { simd::prefetch(start + i * burst.stride); });
  }
}

/// Prefetches as fast as a loop reads, if each of its steps reads `Bytes`.
template <Index Bytes>
KVATTN_STEP void keep_pace(const Tile& tile, Index step) {
  constexpr Index burst = burst_lines * cache_line;
  if ((step & (ceil_div(burst, Bytes) - 1)) != 0) [[likely]] {
    return;
  }
  prefetch_bursts<ceil_div(Bytes, burst)>(*tile.ahead);
}

/// Calls `step(i)` for each i below a positive `count`, at that pace.
template <Index Bytes, class Step>
KVATTN_STEP void for_steps(const Tile& tile, Index count, Step step) {
  if (count < 1) __builtin_unreachable();
  for (Index i = 0; i < count; ++i) {
    keep_pace<Bytes>(tile, i);
    step(i);
  }
}

KVATTN_INLINE void add_to(float* sum, Floats x) { simd::store(sum, simd::load_floats(sum) + x); }

/// Tokens are never negative; saying so turns the division into a shift.
KVATTN_INLINE std::size_t block_of(Index token) { return to_size(token) / block_tokens; }
KVATTN_INLINE Index within_block(Index token) { return token & (block_tokens - 1); }

}  // namespace kvattn::detail::inline KVATTN_ABI
