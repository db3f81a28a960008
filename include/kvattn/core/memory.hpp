// Memory that is reserved without being touched: for caches, and for a plan's workspace.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/system.hpp>
#include <kvattn/core/unique.hpp>

#include <cstddef>

namespace kvattn::detail::inline KVATTN_ABI {

/// The size of the system pages that back a `Memory`.
enum class Paging {
  small,
  mixed,  // small, except where `Memory::make_huge` is called
  huge,
};

/// Zeroed, page-aligned bytes, which become resident when they are first written.
class Memory {
 public:
  Memory() = default;

  /// All of it may be used at once.
  Memory(Index bytes, Paging paging) : Memory(reserve(bytes, paging)) { claim(data(), bytes); }

  /// Takes only addresses, so the size may exceed the machine's memory. A part must be claimed
  /// before it is used.
  static Memory reserve(Index bytes, Paging paging) {
    // Only an aligned range can get a huge page, so leave room to find the alignment.
    const Index huge_page = paging == Paging::small ? 0 : os::huge_page_size();
    const Index alignment = huge_page > 0 && bytes >= huge_page ? huge_page : 1;
    const std::size_t mapped = addressable(greater(1, bytes + alignment - 1));
    std::byte* const start = os::reserve(mapped);
    if (start == nullptr) refuse_memory(bytes);
    const Index skipped = round_up(address_of(start), alignment) - address_of(start);
    Memory memory;
    memory.mapping_ = Unique<Mapping>({start, mapped, start + skipped, bytes});
    os::advise_huge(start, mapped, paging == Paging::huge);
    return memory;
  }

  std::byte* data() const { return mapping_.data; }
  Index bytes() const { return mapping_.bytes; }

  /// Lets these bytes be used, and keeps what they hold. Throws CapacityError if the system
  /// refuses.
  static void claim(std::byte* first, Index bytes) {
    if (bytes > 0 && !os::claim(first, to_size(bytes))) refuse_memory(bytes);
  }

  /// Gives whole pages back to the system. They lose what they held, and must be claimed again.
  static void discard(std::byte* first, Index bytes) { os::discard(first, to_size(bytes)); }

  /// Asks the system to make the `number`-th huge page now, keeping its contents. With `lasting`,
  /// the advice stays in force, so the system may also do it later, which is the only way before
  /// Linux 6.1. The cost is that the range stays a separate mapping.
  void make_huge(Index number, bool lasting) const {
    const std::size_t huge_page = to_size(os::huge_page_size());
    std::byte* const first = data() + to_size(number) * huge_page;
    rewrite_byte(data());  // Linux merges split mappings only if the original had been written to
    os::advise_huge(first, huge_page, /*wanted=*/true);
    rewrite_byte(first);  // a read would first map the system's page of zeros
    os::collapse_to_huge(first, huge_page);
    if (!lasting) os::advise_huge(first, huge_page, /*wanted=*/false);
  }

  /// Ends all lasting advice, or the system would fill discarded pages again. Huge pages that are
  /// there stay.
  void stop_making_huge() const {
    os::advise_huge(mapping_.start, mapping_.mapped, /*wanted=*/false);
  }

 private:
  struct Mapping {
    std::byte* start = nullptr;
    std::size_t mapped = 0;
    std::byte* data = nullptr;  // `start`, rounded up to the alignment
    Index bytes = 0;

    void release() const {
      if (start != nullptr) os::release(start, mapped);
    }
  };
  Unique<Mapping> mapping_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
