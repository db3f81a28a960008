// Keeps a sequence's exact tokens whole when it is forked or cut.
#pragma once

#include <kvattn/view/runs.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// From this position on, a sequence of that `length` holds its tokens as they were appended. If
/// both sides have a tail, the keys' is no longer than the values'.
inline Index first_original(const CacheView& view, const History& history, Index length) {
  const StoreView& store = view.keys.info->exact.tail > 0 ? view.keys : view.values;
  return greater(tail_start(store.info->exact, length), history.decoded_end);
}

/// The most tokens, up to `wanted`, to which a sequence can be cut without any being encoded twice.
/// Finished tiles that are read from the tail may then be only as accurate as their codes.
inline Index lossless_prefix(const CacheView& view, const History& history, Index length,
                             Index wanted) {
  if (wanted >= first_original(view, history, length)) return wanted;
  for (const FormatInfo* const info : {view.keys.info, view.values.info}) {
    const Index whole = greater(info->exact.head, round_down(wanted, info->stripe()));
    wanted = lesser(wanted, whole);
  }
  return wanted;
}

/// Whether a sequence of that `length`, cut to `wanted` tokens, reads as if it had never been
/// longer.
inline bool cuts_losslessly(const CacheView& view, const History& history, Index length,
                            Index wanted) {
  for (const FormatInfo* const info : {view.keys.info, view.values.info}) {
    const ExactTokens& exact = info->exact;
    const Index first_read = greater(exact.head, round_down(wanted, tile_tokens) - exact.lag);
    if (exact.tail == 0 || first_read >= wanted) continue;
    if (first_read < greater(tail_start(exact, length), history.decoded_end)) return false;
  }
  return true;
}

/// Copies the exact tokens that a sequence of that `length` has, and touches no other memory.
inline void copy_exact_tokens(const CacheView& view, std::byte* to, const std::byte* from,
                              Index length, const History& history) {
  for (const StoreView* const store : {&view.keys, &view.values}) {
    const auto copy = [&](Index first, Index tokens) {
      const Index each = store->heads * store->dim() * Index{sizeof(Half)};
      const Index start = store->exact_start + first * each;
      if (tokens > 0) std::memcpy(to + start, from + start, to_size(tokens * each));
    };
    const ExactTokens& exact = store->info->exact;
    copy(0, exact.head + lesser(length, exact.tail));
    for (Index i = 0; store->has_pins && i < most_pins; ++i) {
      const Range pin = history.pins[i];
      copy(exact.size() + i * tile_tokens + pin.first % tile_tokens, pin.size());
    }
  }
}

/// Calls `visit(position, head)` for each head of those `positions` that a run holds.
template <class Visit>
void for_held_tokens(const Run& run, Range positions, Visit visit) {
  for (const Range held : run.blocks_of(run.sequence->extent)) {
    const Range some = held.within(positions);
    for (Index position = some.first; position < some.end; ++position) {
      for (Index head = 0; head < run.store->heads; ++head) visit(position, head);
    }
  }
}

/// Fills the tail up to position `end`, from pins and codes.
inline void refill_tail(const Runs& runs, Index end) {
  const simd::DefaultFloatMode mode;
  for_held_tokens(runs.tail(), {0, end}, [&](Index position, Index head) {
    runs.recall(position, head, runs.tail().row(position, head));
  });
}

/// Pins the decoded keys of the unfinished tile, which are in the tail.
inline void pin_last_tile(const StoreView& keys, const SequenceMap& sequence) {
  History& history = *sequence.history;
  const Index start = round_down(sequence.extent.length, tile_tokens);
  const Range decoded{greater(start, keys.info->exact.head), history.decoded_end};
  if (!keys.has_pins || decoded.empty()) return;
  const Index number = history.pin_for(decoded.first, sequence.extent.stored(tile_tokens).freed);
  const Range added{std::exchange(history.pins[number], decoded).end, decoded.end};
  const Runs runs(keys, sequence);
  const Run pin = runs.pin(number);
  for_held_tokens(pin, added, [&](Index position, Index head) {
    runs.read_halves(position, head, pin.row(position, head));
  });
}

/// For a sequence that was cut from a `longer` one. Its tails may hold positions that they had let
/// go of.
KVATTN_NOINLINE inline void mend_after_cut(const CacheView& view, const SequenceMap& sequence,
                                           Index longer) {
  History& history = *sequence.history;
  KVATTN_ASSERT(sequence.extent.length <= longer);
  if (sequence.extent.length == longer) return;
  if (has_exact_tokens(view)) history.decoded_end = first_original(view, history, longer);
  history.cut(sequence.extent.length);
  if (!has_exact_tokens(view)) return;
  for (const StoreView* const store : {&view.keys, &view.values}) {
    refill_tail({*store, sequence}, tail_start(store->info->exact, longer));
  }
  pin_last_tile(view.keys, sequence);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
