// A bit for each system page of a cache's memory: which are in use, or which are claimed.
#pragma once

#include <kvattn/core/memory.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

class PageBitmap {
 public:
  PageBitmap() = default;

  /// No page starts marked. Each bit stands for `page` bytes, a multiple of the system's page.
  PageBitmap(const Memory& memory, Index page)
      : page_(page),
        start_(memory.data()),
        bytes_(round_up(memory.bytes(), os::page_size())),
        bits_(ceil_div(pages(), word_bits) * 8, Paging::small) {}

  void clear() { std::memset(bits_.data(), 0, to_size(bits_.bytes())); }

  /// Marks every page that has any of these bytes.
  void mark(const std::byte* first, Index bytes) {
    const Range pages = pages_of(first, bytes);
    for (Index page = pages.first; page < pages.end; ++page) {
      word_of(page) |= std::uint64_t{1} << page % word_bits;
    }
  }

  /// Calls `visit(first, bytes)` for each range of pages that are `marked`, or that are not, among
  /// those that have any of these bytes.
  template <class Visit>
  void for_ranges(bool marked, const std::byte* first, Index bytes, Visit visit) const {
    for (Range rest = pages_of(first, bytes); !rest.empty();) {
      const Index page = find(rest, marked);
      rest.first = find({page, rest.end}, !marked);
      if (page == rest.first) return;
      visit(start_ + page * page_, lesser(rest.first * page_, bytes_) - page * page_);
    }
  }

 private:
  static constexpr Index word_bits = 64;

  Index pages() const { return ceil_div(bytes_, page_); }

  Range pages_of(const std::byte* first, Index bytes) const {
    return {(first - start_) / page_, lesser(pages(), ceil_div(first - start_ + bytes, page_))};
  }

  std::uint64_t& word_of(Index page) const {
    return reinterpret_cast<std::uint64_t*>(bits_.data())[page / word_bits];
  }

  /// The first such page of a range, or its end.
  Index find(Range pages, bool marked) const {
    for (Index page = pages.first; page < pages.end;
         page = round_down(page, word_bits) + word_bits) {
      const std::uint64_t later = (marked ? word_of(page) : ~word_of(page)) >> page % word_bits;
      if (later != 0) return lesser(pages.end, page + trailing_zeros(later));
    }
    return pages.end;
  }

  Index page_ = 1;
  std::byte* start_ = nullptr;
  Index bytes_ = 0;
  Memory bits_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
