// The tails of a paged cache's sequences, which by-channel keys need.
//
// They come from a few large mappings, as the heap would keep their memory after a release, and a
// process may not have a mapping for each.
#pragma once

#include <kvattn/core/buffer.hpp>
#include <kvattn/core/memory.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class TailPool {
 public:
  explicit TailPool(Index tail_bytes) : stride_(round_up(tail_bytes, Memory::small_page())) {}

  /// Makes sure that the next `take` finds one. Throws CapacityError if the system refuses.
  void reserve_one() {
    if (stride_ == 0 || free_.size() > 0) return;
    const Index added = greater(1, tails_);
    free_.reserve(tails_ + added);
    Memory& slab = slabs_[slab_count_];
    slab = Memory(checked_product(added, stride_), Paging::small);
    for (Index i = added; i-- > 0;) free_.add(slab.data() + i * stride_);
    ++slab_count_;
    tails_ += added;
  }

  /// It is null if tails have no bytes.
  std::byte* take() {
    if (stride_ == 0) return nullptr;
    std::byte* const tail = free_[free_.size() - 1];
    free_.erase({free_.size() - 1, free_.size()});
    spares_ = greater(0, spares_ - 1);
    return tail;
  }

  void give_back(std::byte* tail) {
    if (stride_ == 0) return;
    free_.add(tail);
    const Index in_use = tails_ - free_.size();
    for (++spares_; spares_ > lesser(in_use, most_spares); --spares_) {
      Memory::discard(free_[free_.size() - spares_], stride_);
    }
  }

 private:
  /// A fork into a tail that is still resident is many times quicker.
  static constexpr Index most_spares = 4;

  Index stride_;
  Memory slabs_[48];  // each doubles the number of tails, so addresses run out first
  Index slab_count_ = 0;
  Index tails_ = 0;
  Buffer<std::byte*> free_;
  Index spares_ = 0;  // how many of the last in `free_` may be resident
};

}  // namespace kvattn::detail::inline KVATTN_ABI
