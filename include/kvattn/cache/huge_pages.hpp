// Gives huge pages to those parts of a cache that are written densely enough.
//
// Huge pages are faster to read, but one written byte makes all of one resident, 2 MiB or more, and
// each head of each sequence starts at a different address. So a cache starts on small pages, and
// counts the bytes written to each region of that size. A region becomes a huge page if all huge
// pages, including it, are then at least half full on average. So one full region lets the next
// become huge at once.
#pragma once

#include <kvattn/core/memory.hpp>
#include <kvattn/view/store_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class HugePages {
 public:
  /// A disabled instance, which never asks for huge pages.
  HugePages() = default;

  HugePages(const Memory& memory, Index slots)
      : region_bytes_(os::huge_page_size()),
        regions_(region_bytes_ == 0 ? 0 : memory.bytes() / region_bytes_) {
    if (regions_ == 0) return;
    counts_ = Memory(regions_ * Index{sizeof(Region)} + checked_product(slots, sizeof(Index)),
                     Paging::small);
  }

  bool is_on() const { return counts_.data() != nullptr; }

  /// Call it before writing `tokens` of a slot. A block counts once, when it is first completed.
  KVATTN_NOINLINE void count(const Memory& memory, const StoreView& keys, const StoreView& values,
                             Index slot, Range tokens) {
    Index& counted = counted_blocks()[slot];
    for (Index block = greater(counted, tokens.first / block_tokens);
         block < tokens.end / block_tokens; counted = ++block) {
      for (Index head = 0; head < keys.heads; ++head) {
        count_block(memory, keys, keys.block_at(slot, block, head));
        if (!values.is_shared_with_keys()) {
          count_block(memory, values, values.block_at(slot, block, head));
        }
      }
    }
  }

  /// These two tell a new instance what a cache holds already: a slot's first tokens, and the
  /// memory that is resident.
  void take_as_counted(Index slot, Index tokens) const {
    if (is_on()) counted_blocks()[slot] = tokens / block_tokens;
  }
  void take_as_written(const Memory& memory, const std::byte* first, Index bytes) const {
    if (!is_on()) return;
    const Range all{first - memory.data(), first - memory.data() + bytes};
    for (Index i = all.first / region_bytes_; i < regions_ && i * region_bytes_ < all.end; ++i) {
      const Range own = all.within({i * region_bytes_, (i + 1) * region_bytes_});
      regions()[i].written += static_cast<std::int32_t>(own.size());
    }
  }

 private:
  /// A process may have only some 65,000 mappings, and each range of lasting advice takes two.
  static constexpr Index most_lasting_ranges = 64;

  struct alignas(Index) Region {
    std::int32_t written;  // bytes
    bool is_huge;
    bool is_lasting;  // see `Memory::make_huge`
  };

  Region* regions() const { return reinterpret_cast<Region*>(counts_.data()); }
  Index* counted_blocks() const { return reinterpret_cast<Index*>(regions() + regions_); }

  /// A layout may scatter a block over many regions. All of the block's bytes are counted at one
  /// cell, picked at random, which over many blocks gives each region its true count.
  void count_block(const Memory& memory, const StoreView& store, const Planes& block) {
    const Geometry& geometry = store.geometry();
    const Index columns = geometry.head_columns();
    turn_ = turn_ * 6364136223846793005U + 1;  // pseudo-random, so no stride aliases with it
    const auto cell = static_cast<Index>((turn_ >> 33) % to_size(columns * block_tokens));
    add(memory,
        block.codes + token_offset(geometry, within_block(cell)) +
            column_offset(geometry, 0, cell / block_tokens),
        geometry.dim * block_tokens * geometry.packing.bits / 8);
    add(memory, block.scales, block_scale_bytes(geometry));
  }

  void add(const Memory& memory, const std::byte* at, Index bytes) {
    const Index number = (at - memory.data()) / region_bytes_;
    if (bytes == 0 || number >= regions_) return;
    Region& region = regions()[number];
    bytes = lesser(bytes, region_bytes_ - region.written);
    region.written += static_cast<std::int32_t>(bytes);
    if (region.is_huge) {
      credit_ += 2 * bytes;
    } else if (const Index cost = region_bytes_ - 2 * Index{region.written}; cost <= credit_) {
      credit_ -= cost;
      const bool joins_a_range = (number > 0 && regions()[number - 1].is_lasting) ||
                                 (number + 1 < regions_ && regions()[number + 1].is_lasting);
      region.is_huge = true;
      region.is_lasting = joins_a_range || ++ranges_ <= most_lasting_ranges;
      memory.make_huge(number, region.is_lasting);
    }
  }

  Index region_bytes_ = 0;  // those of a huge page
  Index regions_ = 0;
  Memory counts_;     // all `Region`s, then each slot's number of counted blocks
  Index credit_ = 0;  // 2 x bytes written to huge pages - their total size
  Index ranges_ = 0;
  std::uint64_t turn_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
