// Memory that is reserved without being touched: for caches, and for a plan's workspace.
#pragma once

#include <kvattn/core/error.hpp>

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace kvattn::detail::inline KVATTN_ABI {

/// Zeroed, page-aligned bytes, which become resident as they are first written.
class Memory {
 public:
  Memory() = default;

  Memory(Index bytes, [[maybe_unused]] bool huge_pages) : bytes_(bytes) {
    // Only an aligned range can get a huge page, so leave room to find the alignment.
    const Index alignment = huge_pages && bytes >= huge_page ? huge_page : 1;
    const std::size_t mapped = to_size(bytes + alignment);
    void* const start =
        mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's own macro
      fail<CapacityError>({"the system refused ", bytes, " bytes of memory; ask for less"});
    }
    mapping_ = Mapping(static_cast<std::byte*>(start), Unmap{mapped});
    const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(start));
    skipped_ = round_up(address, alignment) - address;
#ifdef MADV_HUGEPAGE
    // This is advice: where the kernel declines it, small pages work too.
    madvise(data(), to_size(bytes), huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }

  std::byte* data() const { return mapping_ ? mapping_.get() + skipped_ : nullptr; }
  Index bytes() const { return mapping_ ? bytes_ : 0; }

 private:
  static constexpr Index huge_page = Index{2} << 20;

  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* start) const { munmap(start, bytes); }
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  Mapping mapping_;
  Index skipped_ = 0;
  Index bytes_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
