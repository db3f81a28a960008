// One thread's buffers, within a plan's workspace.
#pragma once

#include <kvattn/attention/problem.hpp>
#include <kvattn/attention/tile_bias.hpp>

#include <bit>

namespace kvattn::detail::inline KVATTN_ABI {

/// A tile of a pass, and what its stages have found out about it.
struct PassTile : LocatedTile {
  TileBias bias;
  bool has_rules;  // whether `ScoreRules` has work for it
  /// In each head, as bits: the caller's values that are not finite, if the rules hide any key.
  std::uint64_t bad_values[most_split_heads];
};

/// The values that one kernel call reads, where they are sampled.
struct ValueTurn {
  const PassTile* tile;
  Index head;  // in the split
  Index slot;  // the tile of the pass in whose place its weights are
};

/// The floats from the scores of one tile to the next one's, for so many rows. The padding spreads
/// a row's over the sets of the CPU's cache.
inline Index scores_stride(Index rows) { return rows * tile_tokens + most_lanes; }

/// Sized for the longest sequences, so that later calls on a longer one allocate nothing.
struct Scratch {
  Index bytes = 0;
  float* queries;          // those of a split, by KV head
  std::byte* packed;       // the same, as their kernel packs them
  float* scores;           // of a pass
  std::byte** starts;      // of a split's rows, in the queries or the outputs
  float* factors;          // for their outputs
  float* states;           // `Softmax`es: one for a segment, and then a stack for merging splits
  PassTile* tiles;         // of a pass, and the one after it
  GatheredTile* gathered;  // for each of those, like the next
  BiasRow* biases;         // for each row
  TokenOffsets* offsets;   // of the present tile, unless it is listed
  TileScratch loading;
  std::byte* clean;      // for a `Guard`
  std::int32_t* sorted;  // the entries that a split's query selects
  TileLines* lines;      // to prefetch listed tokens

  // For sampling:
  float* anchor_weights = nullptr;  // the base-2 logarithm of each row's
  float* block_sums = nullptr;
  ValueTurn* turns = nullptr;               // of a pass
  PassTile* sampled = nullptr;              // each turn's tile
  TokenOffsets* sampled_offsets = nullptr;  // and its tokens, if they are listed

  /// Without `memory`, it only counts its bytes.
  Scratch(const Problem& problem, std::byte* memory) {
    const auto take = [&]<class T>(T*& buffer, Index count) {
      buffer = memory == nullptr ? nullptr : reinterpret_cast<T*>(memory + bytes);
      bytes += round_up(count * Index{sizeof(T)}, cache_line);
    };
    const Schedule::Totals& totals = problem.schedule.totals();
    const Index heads = problem.schedule.most_heads();
    const Index rows = heads * totals.most_rows;
    Index loaded_bytes = 0;
    Index packed_bytes = 0;
    for (const TileReader& reader : problem.recipes.readers()) {
      loaded_bytes = greater(loaded_bytes, reader.loaded_bytes());
      packed_bytes = greater(packed_bytes, reader.packed_tile_bytes());
    }
    const StoreView& values = problem.recipes.store(Side::values);
    take(queries, rows * problem.recipes.rows(Side::keys).floats());
    take(packed, heads * totals.most_packed_bytes);
    take(starts, rows);
    take(factors, rows + most_lanes);
    const Index depth = 1 + static_cast<Index>(std::bit_width(to_size(totals.most_splits)));
    take(states, depth * rows * problem.state_floats());
    take(scores, scores_stride(heads * totals.most_pass_rows) + most_pass_tiles * most_lanes);
    take(tiles, most_pass_tiles + 1);
    take(gathered, totals.gathers_tiles ? most_pass_tiles + 1 : 0);
    take(biases, problem.has_bias ? totals.most_pass_rows : 0);
    take(offsets, 1);
    take(loading.copied, 1);
    take(loading.loaded, loaded_bytes);
    take(loading.packed, packed_bytes);
    take(clean, values.guard == nullptr ? 0 : guard_bytes(values.geometry().dim));
    take(sorted, 2 * totals.most_entries);
    take(lines, totals.gathers_tiles ? PrefetchPlan::most_lines : 0);
    if (!totals.may_sample) return;
    take(anchor_weights, rows + most_lanes);
    take(block_sums, totals.most_rows * BlockSample::sums_stride);
    take(turns, heads * most_pass_tiles);
    take(sampled, heads * most_pass_tiles);
    take(sampled_offsets, totals.gathers_tiles ? heads * most_pass_tiles : 0);
  }
};

/// The queries of a split's head `i`, for a reader of its keys.
KVATTN_INLINE Panel queries_of(const Problem& problem, const Scratch& scratch, const Job& job,
                               Index i, const TileReader& reader) {
  const Index stride = problem.recipes.rows(Side::keys).floats();
  const Index start = &reader == job.recipe().readers.keys.coarse ? job.coarse_start : 0;
  return {job.rows,       scratch.queries + i * job.rows * stride,       stride,
          scratch.scores, scratch.packed + i * job.packed_bytes + start, reader.packed_stride()};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
