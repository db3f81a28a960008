// The memory for the exact tokens of a paged cache's sequences: one piece for each.
//
// Pieces come from a few large mappings, as the heap would keep their memory after a release, and a
// process may not have a mapping for each.
#pragma once

#include <kvattn/core/buffer.hpp>
#include <kvattn/core/memory.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class ExactPool {
 public:
  explicit ExactPool(Index piece_bytes) : stride_(round_up(piece_bytes, Memory::small_page())) {}

  /// Makes sure that the next `take` finds one. Throws CapacityError if the system refuses.
  void reserve_one() {
    if (stride_ == 0 || free_.size() > 0) return;
    const Index added = greater(1, pieces_);
    free_.reserve(pieces_ + added);
    Memory& slab = slabs_[std::bit_width(to_size(pieces_))];
    slab = Memory(checked_product(added, stride_), Paging::small);
    for (Index i = added; i-- > 0;) free_.add(slab.data() + i * stride_);
    pieces_ += added;
  }

  /// It is null if pieces have no bytes.
  std::byte* take() {
    if (stride_ == 0) return nullptr;
    std::byte* const piece = free_[free_.size() - 1];
    free_.erase({free_.size() - 1, free_.size()});
    spares_ = greater(0, spares_ - 1);
    return piece;
  }

  void give_back(std::byte* piece) {
    if (stride_ == 0) return;
    free_.add(piece);
    const Index in_use = pieces_ - free_.size();
    for (++spares_; spares_ > lesser(in_use, most_spares); --spares_) {
      Memory::discard(free_[free_.size() - spares_], stride_);
    }
  }

 private:
  /// A fork into a piece that is still resident is many times quicker.
  static constexpr Index most_spares = 4;

  Index stride_;
  Memory slabs_[48];  // each doubles the number of pieces, so addresses run out first
  Index pieces_ = 0;
  Buffer<std::byte*> free_;
  Index spares_ = 0;  // how many of the last in `free_` may be resident
};

}  // namespace kvattn::detail::inline KVATTN_ABI
