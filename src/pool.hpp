// A pool of threads, for the C library, the Python module without torch, and the tuner without
// OpenMP.
#pragma once

#include <kvattn/core/executor.hpp>

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace kvattn::programs {

/// Its threads start when they are first needed. The child of a fork has none of them, and so must
/// not destroy it.
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for (Seat& seat : seats_) seat.set(State::closed);
    for (Seat& seat : seats_) {
      if (seat.thread.joinable()) seat.thread.join();
    }
  }

  /// Has threads ready for so many shares. No other thread may be using the pool.
  void start(int shares) {
    while (std::ssize(seats_) < shares - 1) add_seat();
  }

  /// Share 0 runs on the calling thread, and so does any share whose thread is late. If another
  /// caller has the pool, all do.
  void run(int shares, Task task) {
    const std::unique_lock busy(mutex_, std::try_to_lock);
    if (!busy) return Serial::run(shares, task);
    start(shares);
    const auto helpers = static_cast<std::size_t>(shares - 1);
    task_ = &task;
    for (std::size_t i = 0; i < helpers; ++i) seats_[i].set(State::offered);
    task(0);
    for (std::size_t i = 0; i < helpers; ++i) take(seats_[i]);
    for (std::size_t i = 0; i < helpers; ++i) seats_[i].wait_for(State::idle);
  }

 private:
  enum class State { idle, offered, taken, closed };

  struct alignas(64) Seat {
    int share = 0;
    std::atomic<State> state = State::idle;
    std::thread thread;

    void set(State next) {
      state = next;
      state.notify_all();
    }

    /// Returns false if the seat closes instead. It spins at first, as a wake-up from sleep takes
    /// longer than a small call.
    bool wait_for(State wanted) const {
      using Clock = std::chrono::steady_clock;
      const auto sleep_from = Clock::now() + std::chrono::microseconds(200);
      for (State seen = state; seen != wanted; seen = state) {
        if (seen == State::closed) return false;
        if (Clock::now() > sleep_from) state.wait(seen);
      }
      return true;
    }
  };

  void add_seat() {
    Seat& seat = seats_.emplace_back();
    seat.share = static_cast<int>(seats_.size());
    try {
      seat.thread = std::thread([this, &seat] {
        while (seat.wait_for(State::offered)) take(seat);
      });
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
