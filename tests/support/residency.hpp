// How much of a range of addresses has memory, as Linux reports it.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "support/subjects.hpp"

namespace kvattn::tests {

/// It is 0 for addresses that were given back.
inline Index resident_bytes(std::byte* first, Index bytes) {
  const Index page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(to_size(detail::ceil_div(bytes, page)));
  if (mincore(first, to_size(bytes), pages.data()) != 0) {
    EXPECT_EQ(errno, ENOMEM);
    return 0;
  }
  return page * std::ranges::count_if(pages, [](unsigned char state) { return state & 1; });
}

}  // namespace kvattn::tests
#endif
