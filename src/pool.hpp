// A pool of threads, for the Python module without torch, and for the tuner without OpenMP.
#pragma once

#include <kvattn/kvattn.hpp>

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace kvattn::programs {

/// Its threads start when they are first needed, and never end, so it must never be destroyed.
class Pool {
 public:
  /// Share 0 runs on the calling thread, and so does any share whose thread is late. If another
  /// caller has the pool, all do.
  void run(int shares, Task task) {
    const std::unique_lock busy(mutex_, std::try_to_lock);
    if (!busy) return Serial::run(shares, task);
    const auto helpers = static_cast<std::size_t>(shares - 1);
    while (seats_.size() < helpers) add_seat();
    task_ = &task;
    for (std::size_t i = 0; i < helpers; ++i) seats_[i].set(State::offered);
    task(0);
    for (std::size_t i = 0; i < helpers; ++i) take(seats_[i]);
    for (std::size_t i = 0; i < helpers; ++i) seats_[i].wait_for(State::idle);
  }

 private:
  enum class State { idle, offered, taken };

  struct alignas(64) Seat {
    int share = 0;
    std::atomic<State> state = State::idle;

    void set(State next) {
      state = next;
      state.notify_all();
    }

    /// It spins at first, as a wake-up from sleep takes longer than a small call.
    void wait_for(State wanted) const {
      using Clock = std::chrono::steady_clock;
      const auto sleep_from = Clock::now() + std::chrono::microseconds(200);
      for (State seen = state; seen != wanted; seen = state) {
        if (Clock::now() > sleep_from) state.wait(seen);
      }
    }
  };

  void add_seat() {
    Seat& seat = seats_.emplace_back();
    seat.share = static_cast<int>(seats_.size());
    try {
      std::thread([this, &seat] {
        for (;; take(seat)) seat.wait_for(State::offered);
      }).detach();
    } catch (const std::system_error&) {
      // The system has no thread to spare, so callers do this seat's shares.
    }
  }

  void take(Seat& seat) const {
    State expected = State::offered;
    if (!seat.state.compare_exchange_strong(expected, State::taken)) return;
    (*task_)(seat.share);
    seat.set(State::idle);
  }

  std::mutex mutex_;
  std::deque<Seat> seats_;
  const Task* task_ = nullptr;
};

}  // namespace kvattn::programs
