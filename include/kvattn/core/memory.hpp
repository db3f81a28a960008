// Memory that is reserved without being touched: for caches, and for a plan's workspace.
#pragma once

#include <kvattn/core/error.hpp>

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

/// Zeroed, page-aligned bytes, which become resident as they are first written.
class Memory {
 public:
  Memory() = default;

  Memory(Index bytes, [[maybe_unused]] bool huge_pages) {
    // Only an aligned range can get a huge page, so leave room to find the alignment.
    const Index alignment = huge_pages && bytes >= huge_page ? huge_page : 1;
    const std::size_t mapped = to_size(bytes + alignment);
    void* const start =
        mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) refuse_memory(bytes);  // NOLINT(performance-no-int-to-ptr): its macro
    const Index address = address_of(start);
    mapping_ = {start, mapped,
                static_cast<std::byte*>(start) + (round_up(address, alignment) - address), bytes};
#ifdef MADV_HUGEPAGE
    // This is advice: where the kernel declines it, small pages work too.
    madvise(data(), to_size(bytes), huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }

  Memory(Memory&& other) noexcept { std::swap(mapping_, other.mapping_); }
  Memory& operator=(Memory&& other) noexcept {
    Memory taken(std::move(other));
    std::swap(mapping_, taken.mapping_);
    return *this;
  }
  ~Memory() {
    if (mapping_.start != nullptr) munmap(mapping_.start, mapping_.mapped);
  }

  std::byte* data() const { return mapping_.data; }
  Index bytes() const { return mapping_.bytes; }

 private:
  static constexpr Index huge_page = Index{2} << 20;

  struct Mapping {
    void* start;
    std::size_t mapped;
    std::byte* data;  // what lies between is lost to alignment
    Index bytes;
  };
  Mapping mapping_ = {};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
