// Keeps a thread's prefetch queue aimed at what its pipeline reads next.
#pragma once

#include <kvattn/attention/prefetch.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// One side of a tile in one head of a split: what a kernel is called for.
struct Turn {
  const LocatedTile* tile = nullptr;  // null if there is no such turn
  Side side = Side::keys;
  Index head = 0;

  const TilePlace& place() const { return tile->places[side]; }
};

class Lookahead {
 public:
  /// `scratch` has room for `PrefetchPlan::most_lines`.
  Lookahead(const PrefetchPlan& plan, TileLines* scratch) : plan_(plan), scratch_(scratch) {
    queue_.into_l1 = plan.into_l1();
  }

  PrefetchQueue& queue() { return queue_; }

  /// Prefetches what is left of the queue.
  KVATTN_INLINE void finish() {
    if (queue_.present.steps > 0) prefetch_rest(queue_);
  }

  /// Has the present turn prefetch the `next`. A tile's turns start with head 0.
  KVATTN_INLINE void aim(const Turn& next) {
    if (next.tile == nullptr) return;
    finish();
    const Planes* const blocks = next.place().blocks;
    if (next.head == 0 || queue_.blocks != blocks) lines_ = lines_of(next);
    start(lines_, blocks, next.head);
  }

  /// Has it prefetch the second half of the `next` and the first half of the one `after`, if each
  /// is one range of addresses. Two such streams, far apart, come from DRAM a tenth faster than
  /// one.
  KVATTN_INLINE void aim_at_both(const Turn& next, const Turn& after) {
    if (!is_one_range(next) || !is_one_range(after)) return aim(next);
    finish();
    const Lines late = start(lines_of(next).last(1), next.place().blocks, next.head);
    lines_ = lines_of(after);
    const Lines early = start(lines_.last(1), after.place().blocks, after.head);
    const Index half_step = prefetch_step_bytes / 2;
    const Index middle = late.first + late.steps * half_step;
    queue_.present = {middle, late.steps, cache_line, half_step};
    queue_.third_line = early.first - middle;
    queue_.next = lines_.data();  // its scales
    --queue_.end;
  }

  /// Spreads the queue over kernels that will read so many `bytes` in all, and ends a little early.
  void spread_over(Index bytes) {
    queue_.rate = lesser(
        full_rate, queue_.steps() * (full_rate + full_rate / 4) * prefetch_step_bytes / bytes + 1);
  }

 private:
  bool is_one_range(const Turn& turn) const {
    return turn.tile != nullptr && plan_.is_one_range(turn.place(), turn.side);
  }

  std::span<const TileLines> lines_of(const Turn& turn) const {
    return plan_.lines_of(*turn.tile, turn.side, scratch_);
  }

  KVATTN_INLINE Lines start(std::span<const TileLines> lines, const Planes* blocks, Index head) {
    queue_.next = lines.data();
    queue_.end = lines.data() + lines.size();
    queue_.blocks = blocks;
    queue_.head = head;
    queue_.rate = full_rate;
    queue_.advance();
    return queue_.present;
  }

  const PrefetchPlan& plan_;
  TileLines* scratch_;
  std::span<const TileLines> lines_;  // of the tile whose blocks the queue has
  PrefetchQueue queue_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
