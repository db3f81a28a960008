// Which pages of a pool are free, and how many sequences hold each of the others.
//
// A holder is *weak* if it may be evicted. A page is *needed* if it has any other holder.
#pragma once

#include <kvattn/view/sequence.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Which of a page's holders count: all; those that would be left after any eviction; or none, for
/// a write to tokens that no other holder has.
enum class Holding { all, strong, none };

class PageCounts {
 public:
  /// A page's count is first written when the page is taken, so a large pool costs no memory here.
  explicit PageCounts(Index pages) : pages_(pages) {
    counts_.reset(pages);
    freed_.reset(pages);
  }

  /// Takes the counts of a pool with as many pages, or fewer.
  void assign(const PageCounts& other) {
    counts_.assign(other.counts_.span());
    freed_.assign(other.freed_.span());
    shared_pages_ = other.shared_pages_;
    needed_ = other.needed_;
  }

  Index pages() const { return pages_; }
  /// No page from this one on was ever taken.
  Index end() const { return counts_.size(); }
  Index used() const { return end() - freed_.size(); }
  Index free() const { return pages_ - used(); }
  Index needed() const { return needed_; }
  Index shared_pages() const { return shared_pages_; }
  Index holders(Page page, Holding which = Holding::all) const {
    if (which == Holding::none) return 0;
    return which == Holding::all ? counts_[page].all : counts_[page].strong;
  }

  /// The page that `take` would return after `n` other calls of it.
  Page upcoming(Index n) const {
    const Index reused = freed_.size();
    return n < reused ? freed_[reused - 1 - n] : static_cast<Page>(end() + n - reused);
  }

  /// Takes a free page, which must exist. The most recently freed one is reused first, so resident
  /// memory never exceeds the peak that was in use.
  Page take() {
    KVATTN_ASSERT(free() > 0);
    if (freed_.size() == 0) {
      freed_.add(static_cast<Page>(end()));
      counts_.add({});
    }
    const Page page = freed_.pop();
    counts_[page].all = 1;
    strengthen(page);
    return page;
  }

  /// These two add and remove a strong holder.
  void hold(Page page) {
    KVATTN_ASSERT(holders(page) > 0);
    if (++counts_[page].all == 2) ++shared_pages_;
    strengthen(page);
  }

  void let_go(Page page) {
    weaken(page);
    if (--counts_[page].all == 1) --shared_pages_;
    if (counts_[page].all == 0) freed_.add(page);
  }

  /// These two change what one of a page's holders is.
  void weaken(Page page) {
    KVATTN_ASSERT(counts_[page].strong > 0);
    if (--counts_[page].strong == 0) --needed_;
  }

  void strengthen(Page page) {
    KVATTN_ASSERT(counts_[page].strong < counts_[page].all);
    if (++counts_[page].strong == 1) ++needed_;
  }

 private:
  struct Holders {
    std::int32_t all = 0;
    std::int32_t strong = 0;
  };

  Index pages_;
  Buffer<Holders> counts_;  // of the pages ever taken, which start at 0
  Buffer<Page> freed_;
  Index shared_pages_ = 0;
  Index needed_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
