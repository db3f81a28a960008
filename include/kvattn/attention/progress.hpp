// What the threads of a plan tell each other: which splits are taken, and which are finished.
#pragma once

#include <kvattn/core/buffer.hpp>

#include <atomic>

namespace kvattn::detail::inline KVATTN_ABI {

/// Every count returns to zero by the end of a call, so a plan can be used again.
class Progress {
 public:
  /// Also forgets a call that was abandoned halfway.
  void reset(int threads, Index heads) {
    taken_.zero(threads);
    finished_.zero(heads + 1);
  }

  /// Calls `work(index)` for the splits that fall to this thread. It starts with its own share of
  /// them, which lie together in memory, and then helps the others: cores differ in speed, by
  /// design or by what shares them.
  template <class Work>
  void take_splits(int thread, int threads, Index splits, Work work) {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (thread + turn) % threads;
      std::atomic<Index>& taken = taken_[owner].count;
      if (turn > 0 && taken.load(std::memory_order_relaxed) == 0) continue;  // yet to start
      const Index first = splits * owner / threads;
      const Index end = splits * (owner + 1) / threads;
      for (Index i = first;; ++i) {
        if (threads > 1) i = first + taken.fetch_add(1, std::memory_order_relaxed);
        if (i >= end) break;
        work(i);
      }
    }
    if (threads == 1 || !finished_[finished_.size() - 1].is_last_of(threads)) return;
    for (int owner = 0; owner < threads; ++owner) {
      taken_[owner].count.store(0, std::memory_order_relaxed);
    }
  }

  /// Reports one of the `splits` of the band that starts with `head` as finished. The last caller
  /// sees all that the others wrote.
  bool finishes_band(Index head, Index splits) { return finished_[head].is_last_of(splits); }

 private:
  struct Counter {
    std::atomic<Index> count = 0;

    bool is_last_of(Index total) {
      if (count.fetch_add(1, std::memory_order_acq_rel) + 1 < total) return false;
      count.store(0, std::memory_order_relaxed);
      return true;
    }
  };
  struct alignas(cache_line) OwnLine : Counter {};

  Buffer<OwnLine> taken_;     // of each thread's share
  Buffer<Counter> finished_;  // splits of each band; the last counts threads
};

}  // namespace kvattn::detail::inline KVATTN_ABI
