// The threads on which ggml runs a custom op, all at once. It gives them no barrier of its own.
#pragma once

#include <kvattn/core/index.hpp>

#include <atomic>
#include <exception>
#include <thread>

#include "report.hpp"
#include "tensors.hpp"

namespace kvattn::ggml {

class Team {
 public:
  /// What the threads of one graph share.
  struct Shared {
    std::atomic<int> arrivals = 0;    // and in its high bits, how many of them voted yes
    std::atomic<unsigned> round = 0;  // twice the barriers passed, plus the last vote
    std::atomic<ggml_status> status = GGML_STATUS_SUCCESS;
  };

  Team(Shared& shared, int thread, int threads)
      : shared_(shared), thread_(thread), threads_(threads) {}

  int thread() const { return thread_; }
  int threads() const { return threads_; }
  Team alone() const { return {shared_, 0, 1}; }

  /// This thread's part of `count` items.
  Range share(Index count) const {
    return {count * thread_ / threads_, count * (thread_ + 1) / threads_};
  }

  /// Waits for the others. Returns whether any of them voted yes.
  bool any(bool vote) const noexcept {
    if (threads_ == 1) return vote;
    constexpr int yes = 1 << 16;
    const unsigned round = shared_.round;
    const int arrivals = shared_.arrivals += vote ? yes + 1 : 1;
    if (arrivals % yes == threads_) {
      shared_.arrivals = 0;
      shared_.round = (round | 1U) + (arrivals >= yes ? 2 : 1);
    }
    while (shared_.round == round) std::this_thread::yield();
    return shared_.round % 2 == 1;
  }
  void wait() const noexcept { any(false); }

  /// The first thread takes a step while the others wait. Returns whether it succeeded. If it
  /// throws, the graph has failed.
  template <class Step>
  bool lead(Step step) const noexcept {
    try {
      if (thread_ == 0) step();
    } catch (const std::exception& error) {
      if (shared_.status.exchange(GGML_STATUS_FAILED) == GGML_STATUS_SUCCESS) {
        report::failed(error.what());
      }
      return !any(true);
    }
    return !any(false);
  }

 private:
  Shared& shared_;
  int thread_;
  int threads_;
};

}  // namespace kvattn::ggml
