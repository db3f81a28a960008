// Memory that is reserved without being touched: for caches, and for a plan's workspace.
#pragma once

#include <kvattn/core/error.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

/// The steps in which memory becomes resident.
enum class Paging {
  small,
  mixed,  // small, until `Memory::make_huge` says otherwise
  huge,
};

/// Zeroed, page-aligned bytes, which become resident as they are first written. Until then they are
/// only addresses, so there may be more of them than the machine has memory.
class Memory {
 public:
  static constexpr Index huge_page = Index{2} << 20;

  static Index small_page() { return sysconf(_SC_PAGESIZE); }

  Memory() = default;

  Memory(Index bytes, Paging paging) {
    // Only an aligned range can get a huge page, so leave room to find the alignment.
    const Index alignment = paging != Paging::small && bytes >= huge_page ? huge_page : 1;
    const std::size_t mapped = addressable(greater(1, bytes + alignment - 1));
    void* const start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) refuse_memory(bytes);  // NOLINT(performance-no-int-to-ptr): its macro
    const Index address = address_of(start);
    mapping_ = {start, mapped,
                static_cast<std::byte*>(start) + (round_up(address, alignment) - address), bytes};
    advise(start, mapped, paging);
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

  /// Gives whole pages back to the system. They can be written again, but what they held is lost.
  static void discard(std::byte* first, Index bytes) {
    madvise(first, to_size(bytes), MADV_DONTNEED);
  }

  /// Asks that the huge page's worth of bytes with this `number` become one now, keeping what they
  /// hold. With `lasting`, the system may also do that later, as it must before Linux 6.1; but it
  /// then keeps that range as a mapping of its own.
  void make_huge([[maybe_unused]] Index number, [[maybe_unused]] bool lasting) const {
#ifdef MADV_HUGEPAGE
    constexpr int collapse = 25;  // MADV_COLLAPSE, which older headers lack
    // An exchange faults as a write. A read would first map the system's page of zeros.
    const auto touch = [](std::byte* at) {
      auto* const byte = reinterpret_cast<volatile unsigned char*>(at);
      *byte = __atomic_exchange_n(byte, 0, __ATOMIC_RELAXED);
    };
    std::byte* const first = data() + number * huge_page;
    touch(data());  // Linux joins mappings again only if the whole was written before
    advise(first, huge_page, Paging::huge);
    touch(first);
    madvise(first, huge_page, collapse);
    if (!lasting) advise(first, huge_page, Paging::small);
#endif
  }

 private:
  /// This is advice: where the system declines it, small pages work too.
  static void advise([[maybe_unused]] void* first, [[maybe_unused]] std::size_t bytes,
                     [[maybe_unused]] Paging paging) {
#ifdef MADV_HUGEPAGE
    madvise(first, bytes, paging == Paging::huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }

  struct Mapping {
    void* start;
    std::size_t mapped;
    std::byte* data;  // what lies between is lost to alignment
    Index bytes;
  };
  Mapping mapping_ = {};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
