// Counted pieces of one size. It has addresses for a whole budget, and memory for only some.
//
// The resident pieces are those in use, and the free ones that are next to be taken. So pools of
// different sizes can share a budget, without any gap between their pieces counting against it.
#pragma once

#include <kvattn/core/memory.hpp>
#include <kvattn/pages/page_counts.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class PiecePool {
 public:
  /// What a piece of so many bytes takes.
  static Index stride_for(Index bytes) { return round_up(bytes, os::page_size()); }

  PiecePool(Index piece_bytes, Index budget, bool huge_pages)
      : stride_(stride_for(piece_bytes)),
        region_bytes_(huge_pages ? os::huge_page_size() : 0),
        counts_(stride_ == 0 ? 0 : lesser(budget / stride_, INT32_MAX)),
        memory_(Memory::reserve(stride_ * counts_.pages(),
                                huge_pages ? Paging::mixed : Paging::small)) {}

  PageCounts& counts() { return counts_; }
  const PageCounts& counts() const { return counts_; }
  Index stride() const { return stride_; }
  std::byte* at(Page piece) const { return memory_.data() + piece * stride_; }

  /// The free pieces that are resident.
  Index idle() const { return resident_ - counts_.used(); }

  /// Makes the next piece resident that is not. Throws CapacityError if the system refuses.
  void add_idle() {
    const Page piece = counts_.upcoming(idle());
    if (region_bytes_ > 0) {
      const Index regions = ceil_div((piece + 1) * stride_, region_bytes_);
      filled_.reserve(regions);
      while (filled_.size() < regions) filled_.add(0);
    }
    Memory::claim(at(piece), stride_);
    ++resident_;
    count_regions(piece, 1);
  }

  void discard_idle() {
    const Page piece = counts_.upcoming(idle() - 1);
    Memory::discard(at(piece), stride_);
    --resident_;
    count_regions(piece, -1);
  }

 private:
  /// A region becomes a huge page only once all of it is paid for, and the advice does not last.
  void count_regions(Page piece, Index sign) {
    if (region_bytes_ == 0) return;
    const Range bytes{piece * stride_, (piece + 1) * stride_};
    for (Index i = bytes.first / region_bytes_; i * region_bytes_ < bytes.end; ++i) {
      filled_[i] += sign * bytes.within({i * region_bytes_, (i + 1) * region_bytes_}).size();
      if (filled_[i] == region_bytes_) memory_.make_huge(i, /*lasting=*/false);
    }
  }

  Index stride_;
  Index region_bytes_;  // those of a huge page, or 0
  PageCounts counts_;
  Memory memory_;
  Index resident_ = 0;
  Buffer<Index> filled_;  // the resident bytes of each region
};

}  // namespace kvattn::detail::inline KVATTN_ABI
