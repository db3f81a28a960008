// How kernels prefetch a later tile while they read this one.
//
// The caller says which lines, and in which order. A kernel sets only the pace: it takes one step,
// of four lines, for every four that it reads.
#pragma once

#include <kvattn/core/loops.hpp>
#include <kvattn/core/planes.hpp>
#include <kvattn/simd/prefetch.hpp>

#include <bit>

namespace kvattn::detail {

inline constexpr Index step_lines = 4;
inline constexpr Index full_rate = 256;

/// Evenly spaced lines. Strides are in bytes.
struct Lines {
  Index first = 0;
  Index steps = 0;
  Index line_stride = 0;  // within a step
  Index step_stride = 0;
};

/// Lines of a tile, of which the first is an offset from one plane of one of its blocks.
struct TileLines {
  Lines lines;
  Index plane;  // where that plane's pointer is, in bytes from the first block's `Planes`
  Index head_stride;
  Index third_line = 2 * lines.line_stride;  // as in `PrefetchQueue`
};

/// The lines that are still to be prefetched.
struct PrefetchQueue {
  Lines present = {};    // at their address; it has steps unless the queue is empty
  Index third_line = 0;  // from the first line of a step; it may start another stream
  const TileLines* next = nullptr;
  const TileLines* end = nullptr;
  const Planes* blocks = nullptr;
  Index head = 0;        // counted from that of the `blocks`
  bool into_l1 = false;  // or else into L2
  /// Of the steps that `keep_pace` is due to take, it takes this share. Several panels read the
  /// same tile, and the first would otherwise ask for lines faster than they can come.
  Index rate = full_rate;
  Index credit = 0;

  /// Makes the `next` lines the present ones.
  KVATTN_INLINE void advance() {
    present.steps = 0;
    if (next == end) return;
    const TileLines& own = *next++;
    const auto* const planes = reinterpret_cast<const std::byte*>(blocks);
    const Index start = address_of(*reinterpret_cast<std::byte* const*>(planes + own.plane));
    present = {start + head * own.head_stride + own.lines.first, own.lines.steps,
               own.lines.line_stride, own.lines.step_stride};
    third_line = own.third_line;
  }

  KVATTN_INLINE Index steps() const {
    Index total = present.steps;
    for (const TileLines* own = next; own != end; ++own) total += own->lines.steps;
    return total;
  }
};

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index prefetch_step_bytes = step_lines * cache_line;

/// The level is a branch that always goes the same way, so that kernels are compiled once for both.
KVATTN_INLINE void prefetch_lines(Index first, Index second, Index third, bool into_l1) {
  const Index lines[step_lines] = {first, first + second, first + third, first + (second + third)};
  if (into_l1) [[unlikely]] {
    unroll<step_lines>([&](int i) KVATTN_LAMBDA { simd::prefetch<1>(lines[i]); });
  } else {
    unroll<step_lines>([&](int i) KVATTN_LAMBDA { simd::prefetch<2>(lines[i]); });
  }
}

/// Takes one step, if one is left.
KVATTN_INLINE void prefetch_step(PrefetchQueue& ahead) {
  Lines& lines = ahead.present;
  if (lines.steps == 0) return;
  prefetch_lines(lines.first, lines.line_stride, ahead.third_line, ahead.into_l1);
  lines.first += lines.step_stride;
  if (--lines.steps == 0) ahead.advance();
}

/// Takes up to `count` iterations of so many `Steps`, each followed by `between(iteration)`.
/// Returns how many it took. The queue's state stays in registers meanwhile, which matters: where
/// the cache is hot already, prefetching is pure cost.
template <int Steps, class Between>
KVATTN_STEP Index prefetch_in_loop(PrefetchQueue& ahead, Index count, Between between) {
  Index done = 0;
  while (ahead.present.steps > 0 && done < count) {
    Index address = ahead.present.first;
    const Index line_stride = opaque(ahead.present.line_stride);
    const Index step_stride = opaque(ahead.present.step_stride);
    const Index third_line = opaque(ahead.third_line);
    const bool into_l1 = ahead.into_l1;
    const Index ready = lesser(ceil_div(ahead.present.steps, Steps), count - done);
    const Index end = done + ready;
    do {
      unroll<Steps>([&](int) KVATTN_LAMBDA {
        prefetch_lines(address, line_stride, third_line, into_l1);
        address = opaque(address + step_stride);
      });
      between(done);
    } while (++done < end);
    ahead.present.first = address;
    if ((ahead.present.steps -= ready * Steps) <= 0) ahead.advance();
  }
  return done;
}

KVATTN_STEP void prefetch_steps(PrefetchQueue& ahead, Index count) {
  if (count == 1) return prefetch_step(ahead);
  prefetch_in_loop<1>(ahead, count, [](Index) {});
}

KVATTN_KERNEL KVATTN_NOINLINE inline void prefetch_rest(PrefetchQueue& ahead) {
  prefetch_steps(ahead, INT64_MAX);
}

/// For iteration `i` of a loop that reads so many `Bytes` in each.
template <Index Bytes>
KVATTN_STEP void keep_pace(PrefetchQueue& ahead, Index i) {
  if ((i & (ceil_div(prefetch_step_bytes, Bytes) - 1)) != 0) [[likely]] {
    return;
  }
  if ((ahead.credit += ahead.rate) < full_rate) return;
  ahead.credit -= full_rate;
  for (Index k = 0; k < ceil_div(Bytes, prefetch_step_bytes); ++k) prefetch_step(ahead);
}

/// Calls `read(i)` for each i below `count`, and keeps pace if each reads so many `Bytes`. A loop
/// that does little but read is compiled `Twice`: with prefetches, and without. That gains a lone
/// row of floats a quarter.
template <Index Bytes, bool Twice = 2 * Bytes >= prefetch_step_bytes, class Read>
KVATTN_STEP void read_at_pace(PrefetchQueue& ahead, Index count, Read read) {
  constexpr int reads = ceil_div(prefetch_step_bytes, Bytes);
  Index i = 0;
  if constexpr (Twice) {
    i = reads * prefetch_in_loop<ceil_div(Bytes, prefetch_step_bytes)>(
                    ahead, floor_div(count, reads), [&](Index j) KVATTN_LAMBDA {
                      unroll<reads>([&](int k) KVATTN_LAMBDA { read(j * reads + k); });
                    });
  }
  for (; i < count; ++i) {
    if constexpr (!Twice) keep_pace<std::bit_floor(to_size(Bytes))>(ahead, i);
    read(i);
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
