// Which tiles `Arithmetic::relaxed` multiplies in int8.
//
// Those are the *coarse* tiles. The others are *fine*, and keep products of 16 bits: the first
// tile, those within 16 tokens of a job's queries, partial ones, and any with a hidden key or a
// bias. All are fine in a job that is smaller than the coarse kernels' `KernelShape` asks for.
#pragma once

#include <kvattn/attention/tile_cursor.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Gives a tile the coarse readers, unless it is likely to have much of the weight. Its tokens then
/// share scales, so the caller must have checked that none is hidden.
KVATTN_NOINLINE inline void coarsen(const Job& job, LocatedTile& tile) {
  if (tile.tokens.size() < tile_tokens) return;
  const Visibility& visibility = job.request->visibility;
  const Index position = visibility.position + job.query;
  const Range nearby{position - block_tokens, position + job.rows / job.gqa_ratio + block_tokens};
  const Range own{tile.position(0), tile.position(tile_tokens - 1) + 1};
  if (own.first <= visibility.keys.first || !own.within(nearby).empty()) return;
  for (const Side side : both_sides) {
    const SideReaders& readers = job.recipe().readers[side];
    const TileReader*& reader = tile.places[side].reader;
    if (reader == readers.body && readers.coarse != nullptr) reader = readers.coarse;
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
