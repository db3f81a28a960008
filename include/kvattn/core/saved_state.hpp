// State that a CPU keeps for each thread, such as a matrix unit's, and that kernels must borrow.
#pragma once

#include <kvattn/core/compiler.hpp>

#include <cstddef>

namespace kvattn::detail {

/// Room for what the thread had: AMX has a configuration of 64 bytes, and eight tiles of 1,024.
struct alignas(64) SavedState {
  std::byte bytes[64 + 8 * 1024];
};

/// A thread calls these before and after its share of a call.
struct ThreadSetUp {
  void (*set_up)(SavedState&);
  void (*tear_down)(const SavedState&);
};

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

/// While it lives, its thread is set up so. With null, it does nothing.
class BorrowedState {
 public:
  KVATTN_INLINE explicit BorrowedState(const ThreadSetUp* thread) : thread_(thread) {
    if (thread_ != nullptr) thread_->set_up(saved_);
  }
  BorrowedState(const BorrowedState&) = delete;
  BorrowedState& operator=(const BorrowedState&) = delete;
  KVATTN_INLINE ~BorrowedState() {
    if (thread_ != nullptr) thread_->tear_down(saved_);
  }

 private:
  SavedState saved_;
  const ThreadSetUp* thread_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
