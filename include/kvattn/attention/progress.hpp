// What the threads of a plan tell each other: which splits are taken, and which merges are due.
//
// No count is written by more than a few threads, and each has a cache line to itself.
#pragma once

#include <kvattn/attention/schedule.hpp>

#include <atomic>
#include <bit>

namespace kvattn::detail::inline KVATTN_ABI {

/// Every count returns to zero by the end of a call, so a plan can be used again.
class Progress {
 public:
  /// Also forgets a call that was abandoned halfway.
  void reset(int threads, const Schedule::Partials& partials) {
    shares_.zero(threads);
    merges_.reserve(partials.most_counters);
    merges_.zero(partials.counters);
  }

  /// Calls `work(number)` for the splits that fall to this thread. It starts with its own share of
  /// them, which lie together in memory. Cores differ in speed, by design or by what shares them,
  /// so it then helps the threads 1, 2, 4, 8 and so on after it.
  template <class Work>
  void take_splits(int thread, int threads, const Schedule& schedule, Work work) {
    if (threads == 1) {
      for (Index number = 0; number < schedule.splits(); ++number) work(number);
      return;
    }
    const Index visitors = static_cast<Index>(std::bit_width(to_size(threads - 1))) + 1;
    for (int distance = 0; distance < threads; distance = distance == 0 ? 1 : 2 * distance) {
      const int owner = (thread + distance) % threads;
      Share& share = shares_[owner];
      const Range own{schedule.share_start(owner, threads),
                      schedule.share_start(owner + 1, threads)};
      const Index seen = share.taken.load(std::memory_order_relaxed);
      if (distance == 0 || (seen > 0 && seen < own.size())) {  // with 0, its owner is yet to start
        const auto take = [&] { return share.taken.fetch_add(1, std::memory_order_relaxed); };
        for (Index i = take(); i < own.size(); i = take()) work(own.first + i);
      }
      if (share.visits.is_last_of(visitors)) {
        share.taken.store(0, std::memory_order_relaxed);
      }
    }
  }

  /// Reports one of the two halves of a merge as finished. Returns whether the other was already;
  /// the caller then sees all that was written for it.
  bool completes_merge(Index counter) { return merges_[counter].is_last_of(2); }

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
  struct alignas(cache_line) Share {
    std::atomic<Index> taken = 0;
    Counter visits;  // by the threads that are done with it
  };

  Buffer<Share> shares_;
  Buffer<OwnLine> merges_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
