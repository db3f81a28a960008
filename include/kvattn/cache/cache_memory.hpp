// A cache's addresses, of which only the parts that it uses take memory.
//
// Linux and macOS find memory for a page when it is first written. Windows must be asked before.
#pragma once

#include <kvattn/cache/page_bitmap.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class CacheMemory : public Memory {
 public:
  CacheMemory(Index bytes, Paging paging)
      : Memory(reserve(bytes, paging)),
        claimed_(os::claims_on_touch ? PageBitmap() : PageBitmap(*this, claimed_together())) {}

  /// Lets these bytes be used. Throws CapacityError if the system has no memory left.
  void claim_once(const std::byte* first, Index bytes) {
    claimed_.for_ranges(/*marked=*/false, first, bytes, [&](std::byte* start, Index size) {
      claim(start, size);
      claimed_.mark(start, size);
    });
  }

  /// A bitmap for `keep_only`, which must be the next call. On Windows this takes no new memory, so
  /// that a cache can shrink when there is none.
  PageBitmap blank_bitmap() {
    if (os::claims_on_touch) return {*this, os::page_size()};
    claimed_.clear();
    return std::move(claimed_);
  }

  /// Gives all other pages back to the system. The `kept` ones must be claimed.
  void keep_only(PageBitmap kept) {
    kept.for_ranges(/*marked=*/false, data(), bytes(), discard);
    if (!os::claims_on_touch) claimed_ = std::move(kept);
  }

 private:
  /// The bitmap takes claimed memory too, so in a vast cache each bit stands for several pages.
  Index claimed_together() const {
    constexpr Index most_bits = Index{1} << 23;
    return (1 + bytes() / os::page_size() / most_bits) * os::page_size();
  }

  PageBitmap claimed_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
