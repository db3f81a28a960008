// A store, keys or values, as attention sees it: planes, strides and kernels.
#pragma once

#include <kvattn/format/format.hpp>
#include <kvattn/layout/placement.hpp>
#include <kvattn/view/kernels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct StoreView;

/// Finds the tokens of a tile of values that are not finite, as bits. If there are any, it makes
/// `copy` a store of one tile in `scratch`, with zeros in their place.
using Guard = std::uint64_t (*)(const StoreView& store, const Tile& tile, std::byte* scratch,
                                StoreView& copy);

/// The most scratch that a guard takes. The worst case is an f16 scale and offset for each code.
constexpr Index guard_bytes(Index dim) { return (6 * dim + 16) * tile_tokens; }

struct StoreView {
  Precision precision = Precision::f32;
  const Kernels* kernels = nullptr;
  Planes planes = {};
  Addressing addressing = {};
  Index slots = 0;
  Index tokens = 0;  // in each slot
  Index heads = 0;
  Guard guard = nullptr;      // for the caller's memory; a cache's own holds only finite numbers
  bool needs_tables = false;  // its slots are the caller's pages
  Index shared_dim = 0;       // for values that are this many dims of the keys
  const ChannelKernels* channels = nullptr;  // for by-channel keys

  bool is_by_channel() const { return channels != nullptr; }
  bool is_shared() const { return shared_dim > 0; }
  /// As the caller sees it. For shared values, the geometry rounds it up to whole groups.
  Index dim() const { return is_shared() ? shared_dim : geometry().dim; }
  /// With `WholeHead` as a number.
  Format format() const { return {precision, is_by_channel() ? ByChannel : geometry().group}; }
  const Geometry& geometry() const { return addressing.geometry; }

  Planes block_at(Index slot, Index block, Index head) const {
    const Index at = block_offset(addressing.scales, slot, block, head);
    return {planes.codes + block_offset(addressing.codes, slot, block, head), planes.scales + at,
            planes.offsets + at};
  }

  Planes token_in(const Planes& block, Index token) const {
    const Index at = token * geometry().scale_token_stride;
    return {block.codes + token_offset(geometry(), token), block.scales + at, block.offsets + at};
  }

  Planes token_at(Index slot, Index token, Index head) const {
    return token_in(block_at(slot, token / block_tokens, head), within_block(token));
  }
};

/// The same, over codes that are not const.
struct WritableStoreView : StoreView {
  const char* flaw = nullptr;  // what it has that forbids writing after all
};

}  // namespace kvattn::detail::inline KVATTN_ABI
