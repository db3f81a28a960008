// Which pages of a pool are free, and how many sequences hold each of the others.
#pragma once

#include <kvattn/view/sequence.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class PageCounts {
 public:
  explicit PageCounts(Index pages) {
    holders_.zero(pages);
    free_.reset(pages);
    for (Index page = pages; page-- > 0;) free_.add(static_cast<Page>(page));
  }

  Index free() const { return free_.size(); }
  Index shared() const { return shared_; }
  Index holders(Page page) const { return holders_[page]; }

  /// One must be free. The last to be freed goes first, so that no more memory becomes resident
  /// than was ever in use at once.
  Page take() {
    const Page page = free_[free() - 1];
    free_.erase({free() - 1, free()});
    holders_[page] = 1;
    return page;
  }

  void hold(Page page) {
    if (++holders_[page] == 2) ++shared_;
  }

  void let_go(Page page) {
    if (--holders_[page] == 1) --shared_;
    if (holders_[page] == 0) free_.add(page);
  }

 private:
  Buffer<std::int32_t> holders_;
  Buffer<Page> free_;
  Index shared_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
