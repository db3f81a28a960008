// Which pages of a pool are free, and how many sequences hold each of the others.
#pragma once

#include <kvattn/view/sequence.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class PageCounts {
 public:
  /// A page's count is first written when the page is taken, so a large pool costs no memory here.
  explicit PageCounts(Index pages) : pages_(pages) {
    holders_.reset(pages);
    freed_.reset(pages);
  }

  /// Takes the counts of a pool with as many pages, or fewer.
  void assign(const PageCounts& other) {
    holders_.assign(other.holders_.span());
    freed_.assign(other.freed_.span());
    shared_pages_ = other.shared_pages_;
  }

  /// No page from this one on was ever taken.
  Index end() const { return holders_.size(); }
  Index free() const { return freed_.size() + pages_ - holders_.size(); }
  Index shared_pages() const { return shared_pages_; }
  Index holders(Page page) const { return holders_[page]; }

  /// The page that `take` would return after `n` other calls of it.
  Page upcoming(Index n) const {
    const Index reused = freed_.size();
    return n < reused ? freed_[reused - 1 - n] : static_cast<Page>(holders_.size() + n - reused);
  }

  /// Takes a free page, which must exist. The most recently freed one is reused first, so resident
  /// memory never exceeds the peak that was in use.
  Page take() {
    KVATTN_ASSERT(free() > 0);
    if (freed_.size() == 0) {
      holders_.add(1);
      return static_cast<Page>(holders_.size() - 1);
    }
    const Page page = freed_.pop();
    holders_[page] = 1;
    return page;
  }

  void hold(Page page) {
    KVATTN_ASSERT(holders_[page] > 0);
    if (++holders_[page] == 2) ++shared_pages_;
  }

  void let_go(Page page) {
    KVATTN_ASSERT(holders_[page] > 0);
    if (--holders_[page] == 1) --shared_pages_;
    if (holders_[page] == 0) freed_.add(page);
  }

 private:
  Index pages_;
  Buffer<std::int32_t> holders_;  // reference counts of the pages ever taken, which start at 0
  Buffer<Page> freed_;
  Index shared_pages_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
