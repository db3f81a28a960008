// Plans the order in which the next tile is fetched from memory.
//
// Kernels read a tile in strips, but DRAM is half again as fast when asked for long, rising
// runs of addresses. So the order is laid down here, once for all tiles, and kernels set only the
// pace.
#pragma once

#include <kvattn/view/store_view.hpp>

#include <cstdint>
#include <span>
#include <vector>

namespace kvattn::detail::inline KVATTN_ABI {

class PrefetchPlan {
 public:
  /// `tokens` is the total that each head reads. What is small enough to stay in the CPU's caches
  /// is not worth the instructions.
  void reset(const StoreView& keys, const StoreView& values, Index tokens) {
    const Index dims = keys.geometry().dim + values.geometry().dim;
    bursts_.clear();
    streams_.clear();
    // Reserved either way, so that a growing sequence does not come to allocate.
    bursts_.reserve(to_size(4 * dims + 256));
    streams_.reserve(bursts_.capacity());
    if (tokens * keys.heads < least_values / dims) return;

    for (Index b = 0; b < tile_blocks; ++b) add_block(keys, b);
    const Index key_bursts = std::ssize(streams_);
    for (Index b = 0; b < tile_blocks; ++b) add_block(values, tile_blocks + b);
    interleave(key_bursts);
  }

  std::span<const Burst> bursts() const { return bursts_; }

 private:
  static constexpr Index least_values = Index{1} << 17;

  /// Lines that are `stride` apart, each the start of `bytes` that are read.
  struct Region {
    Index rows;
    Index stride;
    Index bytes;
  };

  void add_block(const StoreView& store, Index block) {
    const Geometry& geometry = store.geometry();
    const PrecisionTraits format = traits(store.precision);
    const auto add = [&](std::byte* Planes::*plane, const BlockStrides& strides, Region region) {
      const auto start = static_cast<Index>(reinterpret_cast<std::uintptr_t>(store.planes.*plane));
      const bool aligned = (start | strides.slot | strides.head | region.stride) % cache_line == 0;
      add_region({block, plane, 0, 0}, region, strides.block, aligned);
    };
    const BlockStrides& codes = store.addressing.codes;
    const Index columns = geometry.groups * geometry.columns;
    switch (geometry.arrangement) {
      case Arrangement::tiled: return add(&Planes::codes, codes, {1, 0, codes.block});
      case Arrangement::scattered: return;
      case Arrangement::dim_innermost:
        add(&Planes::codes, codes, {block_tokens, geometry.token_stride, columns * format.cell_bytes()});
        break;
      case Arrangement::token_innermost:
        add(&Planes::codes, codes, {columns, geometry.column_stride, block_tokens * format.cell_bytes()});
    }
    const Region scales = geometry.scale_token_stride == scale_bytes
                              ? Region{geometry.groups, geometry.scale_group_stride, 32}
                              : Region{block_tokens, geometry.scale_token_stride, 2 * geometry.groups};
    if (format.scaled) add(&Planes::scales, store.addressing.scales, scales);
    if (format.offset) add(&Planes::offsets, store.addressing.scales, scales);
  }

  void add_region(Burst burst, Region region, Index block_stride, bool aligned) {
    if (region.stride <= region.bytes) {
      region = {1, 0, (region.rows - 1) * region.stride + region.bytes};
    } else if (burst.block % tile_blocks * block_stride % cache_line >= region.bytes) {
      return;  // an earlier block's lines hold this one too
    }
    const Index lines = ceil_div(region.bytes, cache_line) + (aligned || region.rows == 1 ? 0 : 1);
    // A burst runs along a row if that is long enough, and else down four rows.
    const bool along = region.rows == 1 || lines % burst_lines == 0;
    burst.stride = along ? cache_line : region.stride;
    for (Index row = 0; row < region.rows; row += along ? 1 : burst_lines) {
      for (Index line = 0; line < lines; line += along ? burst_lines : 1) {
        burst.offset = row * region.stride + line * cache_line;
        streams_.push_back(burst);
      }
    }
  }

  /// Takes from keys and values by turns, so that they end together: two runs are faster than one.
  void interleave(Index keys) {
    const Index total = std::ssize(streams_);
    for (Index key = 0, value = keys, taken = 0; taken < total; ++taken) {
      const bool keys_turn = key * total < (taken + 1) * keys;
      bursts_.push_back(streams_[to_size(keys_turn ? key++ : value++)]);
    }
  }

  std::vector<Burst> streams_;
  std::vector<Burst> bursts_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
