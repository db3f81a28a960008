// The memory for the exact tokens of a paged cache's sequences: one piece for each.
//
// Pieces come from a few large mappings. The heap would keep their memory resident after a release,
// and one mapping for each could exceed the process's limit on mappings.
#pragma once

#include <kvattn/core/buffer.hpp>
#include <kvattn/core/memory.hpp>

#include <array>

namespace kvattn::detail::inline KVATTN_ABI {

class ExactPool {
 public:
  explicit ExactPool(Index piece_bytes) : stride_(round_up(piece_bytes, os::page_size())) {}

  /// Ensures that the next `take` finds a piece. Throws CapacityError if the system refuses memory.
  void reserve_one() {
    if (stride_ == 0) return;
    if (free_.size() == 0) add_slab();
    Memory::claim(free_[free_.size() - 1], stride_);
  }

  /// Returns a free piece, or null if the formats have no exact tokens.
  std::byte* take() {
    if (stride_ == 0) return nullptr;
    spares_ = greater(0, spares_ - 1);
    return free_.pop();
  }

  void give_back(std::byte* piece) {
    if (stride_ == 0) return;
    free_.add(piece);
    const Index in_use = pieces_ - free_.size();
    for (++spares_; spares_ > lesser(in_use, most_spares); --spares_) {
      Memory::discard(free_[free_.size() - spares_], stride_);
    }
  }

  void discard_spares() {
    for (; spares_ > 0; --spares_) Memory::discard(free_[free_.size() - spares_], stride_);
  }

 private:
  /// This many free pieces may stay resident, because a fork into one is many times faster.
  static constexpr Index most_spares = 4;

  void add_slab() {
    const Index added = greater(1, pieces_);
    free_.reserve(pieces_ + added);
    Memory& slab = slabs_[static_cast<std::size_t>(std::bit_width(to_size(pieces_)))];
    slab = Memory::reserve(checked_product(added, stride_), Paging::small);
    for (Index i = added; i-- > 0;) free_.add(slab.data() + i * stride_);
    pieces_ += added;
  }

  Index stride_;
  std::array<Memory, 48> slabs_;  // each doubles the number of pieces, so addresses run out first
  Index pieces_ = 0;
  Buffer<std::byte*> free_;
  Index spares_ = 0;  // how many of the last in `free_` may be resident
};

}  // namespace kvattn::detail::inline KVATTN_ABI
