// Keeps what hidden tokens hold out of a result, when the memory is the caller's.
//
// A hidden token has a weight of zero, but zero times NaN is NaN. So a tile that has both is read
// from a clean copy. The copy is arranged as the store is, so that the same kernels give the same
// bits. Only a program that views its own memory compiles this.
#pragma once

#include <kvattn/format/flaws.hpp>
#include <kvattn/view/copy.hpp>
#include <kvattn/view/placed_store.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline Flaws token_flaws(const StoreView& store, const Planes& token) {
  const Geometry& geometry = store.geometry();
  return find_flaws(*store.info, token, {geometry.column_stride, geometry.dim},
                    {geometry.scale_group_stride, geometry.groups});
}

inline std::uint64_t find_bad_tokens(const StoreView& store, const Tile& tile) {
  std::uint64_t bad = 0;
  for (Index t = 0; t < tile.tokens; ++t) {
    if (token_flaws(store, tile.token(t)).not_finite) bad |= std::uint64_t{1} << t;
  }
  return bad;
}

inline StoreView copy_without(const StoreView& store, const Tile& tile, std::uint64_t bad,
                              std::byte* scratch) {
  const Geometry& geometry = store.geometry();
  Layout layout = Order<0, 2, 1, 3>::layout;
  if (geometry.arrangement == Arrangement::tiled) layout = Tiled::layout;
  if (geometry.arrangement == Arrangement::token_innermost) layout = Order<0, 2, 3, 1>::layout;
  const PlacedStore placed({store.format(), layout, store.kernels}, Side::values, 1, tile_tokens, 1,
                           geometry.dim);
  std::memset(scratch, 0, to_size(placed.bytes()));
  StoreView copy = placed.view_at(scratch);
  copy.addressing.geometry.arrangement = geometry.arrangement;
  copy.addressing.geometry.whole_blocks = geometry.whole_blocks;
  for (Index t = 0; t < tile.tokens; ++t) {
    if ((bad >> t & 1) != 0) continue;
    const Planes block = copy.block_at(0, t / block_tokens, 0);
    const BlockOf to{copy, token_in(copy.geometry(), &block, within_block(t))};
    const BlockOf from{store, tile.token(t)};
    copy_codes<1>(to, from, 0);
    copy_scales(to, from, {0, 1});
  }
  return copy;
}

/// That of every store in the caller's memory.
inline constexpr Guard caller_memory_guard = {find_bad_tokens, copy_without};

}  // namespace kvattn::detail::inline KVATTN_ABI
