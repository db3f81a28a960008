// Memory that is reserved without being touched: for caches, and for a plan's workspace.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/unique.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

namespace kvattn::detail::inline KVATTN_ABI {

/// The size of the system pages that back a `Memory`.
enum class Paging {
  small,
  mixed,  // small, except where `Memory::make_huge` is called
  huge,
};

/// Zeroed, page-aligned bytes, which become resident when they are first written. Until then they
/// take only address space, so the size may exceed the machine's memory.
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
    const Index skipped = round_up(address_of(start), alignment) - address_of(start);
    mapping_ = Unique<Mapping>({start, mapped, static_cast<std::byte*>(start) + skipped, bytes});
    advise(start, mapped, paging);
  }

  std::byte* data() const { return mapping_.data; }
  Index bytes() const { return mapping_.bytes; }

  /// Gives whole pages back to the system. They can be written again, but what they held is lost.
  static void discard(std::byte* first, Index bytes) {
    madvise(first, to_size(bytes), MADV_DONTNEED);
  }

  /// Asks the system to back the `number`-th 2 MiB with a huge page now, keeping its contents. With
  /// `lasting`, the advice stays in force, so the system may also do it later, which is the only
  /// way before Linux 6.1. The cost is that the range stays a separate mapping.
  void make_huge([[maybe_unused]] Index number, [[maybe_unused]] bool lasting) const {
#ifdef MADV_HUGEPAGE
    constexpr int collapse = 25;  // MADV_COLLAPSE, which older headers lack
    // An exchange faults as a write. A read would first map the system's page of zeros.
    const auto touch = [](std::byte* at) {
      auto* const byte = reinterpret_cast<volatile unsigned char*>(at);
      *byte = __atomic_exchange_n(byte, 0, __ATOMIC_RELAXED);
    };
    std::byte* const first = data() + number * huge_page;
    touch(data());  // Linux merges split mappings only if the original had been written to
    advise(first, huge_page, Paging::huge);
    touch(first);
    madvise(first, huge_page, collapse);
    if (!lasting) advise(first, huge_page, Paging::small);
#endif
  }

  /// Ends all lasting advice, or the system would fill discarded pages again. Huge pages that are
  /// there stay.
  void stop_making_huge() const { advise(mapping_.start, mapping_.mapped, Paging::small); }

 private:
  /// Failure is ignored, because small pages work too.
  static void advise([[maybe_unused]] void* first, [[maybe_unused]] std::size_t bytes,
                     [[maybe_unused]] Paging paging) {
#ifdef MADV_HUGEPAGE
    madvise(first, bytes, paging == Paging::huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }

  struct Mapping {
    void* start = nullptr;
    std::size_t mapped = 0;
    std::byte* data = nullptr;  // `start`, rounded up to the alignment
    Index bytes = 0;

    void release() const {
      if (start != nullptr) munmap(start, mapped);
    }
  };
  Unique<Mapping> mapping_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
