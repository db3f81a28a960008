// Memory that ends at a page which faults, for reads that a sanitizer would miss.
#pragma once

#include <kvattn/core/memory.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace kvattn::tests {

class Guarded {
 public:
  /// Filled with 0xff, which is a NaN in every float type.
  explicit Guarded(Index bytes)
      : page_(sysconf(_SC_PAGESIZE)),
        memory_(detail::round_up(bytes, page_) + page_, detail::Paging::small) {
    std::byte* const guard = memory_.data() + memory_.bytes() - page_;
    std::memset(memory_.data(), 0xff, detail::to_size(memory_.bytes()));
    mprotect(guard, detail::to_size(page_), PROT_NONE);
    data_ = guard - bytes;
  }

  std::byte* data() const { return data_; }

 private:
  Index page_;
  detail::Memory memory_;
  std::byte* data_;
};

}  // namespace kvattn::tests
