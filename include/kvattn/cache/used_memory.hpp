// Finds the system pages of a cache's memory that hold something, and gives the others back.
#pragma once

#include <kvattn/core/memory.hpp>

#include <bit>

namespace kvattn::detail::inline KVATTN_ABI {

class UsedMemory {
 public:
  explicit UsedMemory(const Memory& memory)
      : start_(memory.data()),
        pages_(ceil_div(memory.bytes(), page_)),
        marks_(ceil_div(pages_, word_bits) * 8, Paging::small) {}

  void mark(const std::byte* first, Index bytes) {
    for (Index page = (first - start_) / page_; page * page_ < first - start_ + bytes; ++page) {
      word_of(page) |= std::uint64_t{1} << page % word_bits;
    }
  }

  /// Calls `kept(first, bytes)` for each range of pages that stays.
  template <class Kept>
  void discard_unmarked(Kept kept) const {
    for (Index page = 0; page < pages_;) {
      const Index used = find(page, /*marked=*/true);
      if (used > page) Memory::discard(start_ + page * page_, (used - page) * page_);
      page = find(used, /*marked=*/false);
      kept(start_ + used * page_, (page - used) * page_);
    }
  }

 private:
  static constexpr Index word_bits = 64;

  std::uint64_t& word_of(Index page) const {
    return reinterpret_cast<std::uint64_t*>(marks_.data())[page / word_bits];
  }

  /// The first such page from `page` on, or the end.
  Index find(Index page, bool marked) const {
    for (; page < pages_; page = round_down(page, word_bits) + word_bits) {
      const std::uint64_t later = (marked ? word_of(page) : ~word_of(page)) >> page % word_bits;
      if (later != 0) return lesser(pages_, page + std::countr_zero(later));
    }
    return pages_;
  }

  Index page_ = Memory::small_page();
  std::byte* start_;
  Index pages_;
  Memory marks_;  // a bit for each page
};

}  // namespace kvattn::detail::inline KVATTN_ABI
