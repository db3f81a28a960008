// A store, keys or values, as attention sees it: planes, strides and kernels.
#pragma once

#include <kvattn/layout/placement.hpp>
#include <kvattn/view/kernels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct StoreView;

/// Keeps values that are not finite out of a result; see guard.hpp. Tokens are given as bits.
struct Guard {
  std::uint64_t (*find)(const StoreView&, const Tile&);
  /// Returns a store of one tile in `scratch`, with zeros in place of the `bad` tokens.
  StoreView (*copy_without)(const StoreView&, const Tile&, std::uint64_t bad, std::byte* scratch);
};

/// The most scratch that a guard takes. The worst case is an f16 scale and offset for each code.
constexpr Index guard_bytes(Index dim) { return (6 * dim + 16) * tile_tokens; }

struct StoreView {
  const FormatInfo* info = &info_of<F32Traits>;
  const Kernels* kernels = nullptr;
  Planes planes = {};
  Addressing addressing = {};
  Index slots = 0;
  Index tokens = 0;  // in each slot
  Index heads = 0;
  const Guard* guard = nullptr;  // for the caller's memory; a cache's own holds only finite numbers
  bool needs_tables = false;     // its slots are the caller's pages
  Index dims_of_keys = -1;       // for values that are this many dims of the keys, which may be 0
  Index exact_start = 0;  // where its exact tokens are, in the memory that a sequence has for those
  bool has_pins = false;  // keys whose tiles share scales have them; see history.hpp
  /// If set, `info` and `kernels` are for what this makes of the cells, and only attention over
  /// listed sequences can read the store.
  const Unpacker* unpacker = nullptr;

  float gain() const { return unpacker == nullptr ? 1 : unpacker->gain; }
  bool has_exact_tokens() const { return info->exact.size() > 0; }
  /// Whether it is values without memory of their own. Absent ones are so too.
  bool is_shared_with_keys() const { return dims_of_keys >= 0; }
  bool is_absent() const { return dims_of_keys == 0; }
  /// The head size as the caller sees it. For values that are shared with the keys, the geometry
  /// rounds it up to whole groups.
  Index dim() const { return is_shared_with_keys() ? dims_of_keys : geometry().dim; }
  /// A group size of `WholeHead` comes back as the head size, if the format has groups to choose.
  Format format() const { return info->with(geometry().group); }
  const Geometry& geometry() const { return addressing.geometry; }

  KVATTN_INLINE Planes next_head(const Planes& at) const {
    return moved(at, addressing.codes.head, addressing.scales.head);
  }

  Planes block_at(Index slot, Index block, Index head) const {
    KVATTN_ASSERT(slot >= 0 && slot < slots && head >= 0 && head < heads);
    const Index codes = addressing.codes.to(slot, block, head);
    return moved(planes, codes, addressing.scales.to(slot, block, head));
  }
};

/// The same, over codes that are not const.
struct WritableStoreView : StoreView {
  const char* flaw = nullptr;  // why it may not be written after all, if there is a reason
};

}  // namespace kvattn::detail::inline KVATTN_ABI
