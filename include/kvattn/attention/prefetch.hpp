// Plans the order in which the next tile is fetched from memory.
//
// Kernels read a tile out of order, but DRAM is half again as fast when asked for long, rising
// ranges of addresses. So the order is planned here, once for all tiles. Kernels set only the pace.
#pragma once

#include <kvattn/attention/prefetch_choice.hpp>
#include <kvattn/core/buffer.hpp>
#include <kvattn/view/store_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class PrefetchPlan {
 public:
  /// `tokens` is the total that each head reads. The plan stays empty if they are few enough to
  /// stay in the CPU's caches.
  void reset(const StoreView& keys, const StoreView& values, Index tokens, Prefetch choice) {
    if (choice == Prefetch::automatic) choice = default_prefetch();
    into_l1_ = choice == Prefetch::l1;
    const Index dims = keys.geometry().dim + values.geometry().dim;
    assume(dims > 0);
    // Reserved even for an empty plan, so that later calls on a longer sequence allocate nothing.
    most_bursts_ = 4 * dims + 256;
    bursts_.reset(most_bursts_);
    streams_.reset(most_bursts_);
    if (choice == Prefetch::none || tokens * keys.heads < least_values / dims) return;

    strided_ = false;
    add_store(keys, 0);
    const Index key_bursts = streams_.size();
    if (!values.is_shared_with_keys()) add_store(values, tile_blocks);
    // Contiguous keys and values arrive faster as two streams at once. If either is strided, it is
    // faster to fetch all the keys first.
    interleave(strided_ ? streams_.size() : key_bursts);
  }

  bool empty() const { return bursts_.size() == 0; }

  /// All the bursts of the tile that lies in `blocks`.
  PrefetchQueue of_tile(const Planes* blocks) const {
    return {bursts_.data(), bursts_.data() + bursts_.size(), blocks, into_l1_};
  }

  /// Asks for a line from the start, the middle and the end of a tile's keys and of its values. A
  /// tile in another page misses the TLB, and side by side those misses overlap.
  KVATTN_INLINE void touch_tile(const Planes (&blocks)[2 * tile_blocks]) const {
    prefetch_lines<6>(into_l1_, [&](int i) KVATTN_LAMBDA {
      const Planes* const store = blocks + i / 3 * tile_blocks;
      return address_of(i % 3 == 2 ? store[tile_blocks - 1].offsets
                                   : store[i % 3 * tile_blocks / 2].codes);
    });
  }

 private:
  static constexpr Index least_values = Index{1} << 17;
  static constexpr Index block_step = sizeof(Planes);

  /// What a block takes up in one plane: rows that are `stride` apart, each of `bytes`.
  struct Region {
    Index rows;
    Index stride;
    Index bytes;
    Index start = 0;  // of the first byte to ask for
  };

  void add_store(const StoreView& store, Index first_block) {
    const Geometry& geometry = store.geometry();
    const auto add = [&](Plane plane, const BlockStrides& strides, Region region) {
      const Index start = address_of(store.planes.*plane);
      const bool aligned = (start | strides.slot | strides.head | region.stride) % cache_line == 0;
      const Index within = address_of(&(store.planes.*plane)) - address_of(&store.planes);
      add_plane(first_block * block_step + within, region, strides, aligned);
    };
    const BlockStrides& codes = store.addressing.codes;
    const Index cell = geometry.packing.cell_bytes();
    switch (geometry.arrangement) {
      case Arrangement::scattered: return;
      case Arrangement::tiled: return add(&Planes::codes, codes, {1, 0, codes.block});
      case Arrangement::dim_innermost:
        add(&Planes::codes, codes,
            {block_tokens, geometry.token_stride, geometry.groups * geometry.group_stride});
        if (geometry.group_stride > geometry.columns * cell) return;  // its scales lie between
        break;
      case Arrangement::token_innermost:
        add(&Planes::codes, codes,
            {geometry.head_columns(), geometry.column_stride, block_tokens * cell});
    }
    const Region scales =
        geometry.scale_token_stride == scale_bytes
            ? Region{geometry.scale_rows, geometry.scale_group_stride, block_tokens * scale_bytes}
            : Region{block_tokens, geometry.scale_token_stride, geometry.groups * scale_bytes};
    for (const Plane p : scale_planes(geometry.packing)) add(p, store.addressing.scales, scales);
  }

  void add_plane(Index plane, Region region, const BlockStrides& strides, bool aligned) {
    if (region.stride <= region.bytes) {
      region = {1, 0, (region.rows - 1) * region.stride + region.bytes};
    }
    strided_ = strided_ || region.rows > 1;
    const bool straddles = !aligned && region.rows > 1;
    if (straddles && strides.head <= region.bytes) {
      region.start = (region.bytes - 1) % cache_line;  // the head before fetches the first line
    } else if (straddles) {
      region.bytes += cache_line - 1;
    }
    if (region.rows == 1 || region.bytes >= burst_lines * cache_line) {
      add_along_rows(plane, region);
    } else {
      add_down_rows(plane, region, strides.block);
    }
  }

  void add_along_rows(Index plane, Region region) {
    for (Index b = 0; b < tile_blocks; ++b) {
      for (Index row = 0; row < region.rows; ++row) {
        for (Index at = region.start; at < region.bytes; at += burst_lines * cache_line) {
          add_burst({plane + b * block_step, row * region.stride + at, cache_line});
        }
      }
    }
  }

  /// Short rows go a line at a time, down the whole tile: two neighbours in a row would set the CPU
  /// fetching further ones, which nobody needs.
  void add_down_rows(Index plane, Region region, Index block_stride) {
    for (Index at = region.start; at < region.bytes; at += cache_line) {
      for (Index b = 0; b < tile_blocks; ++b) {
        if (b * block_stride % cache_line >= region.bytes) continue;  // it shares earlier lines
        for (Index row = 0; row < region.rows; row += burst_lines) {
          add_burst({plane + b * block_step, row * region.stride + at, region.stride});
        }
      }
    }
  }

  void add_burst(const Burst& burst) {
    if (streams_.size() < most_bursts_) streams_.add(burst);
  }

  /// Merges the first `keys` bursts of `streams_` with the rest, so that both end together.
  void interleave(Index keys) {
    const Index total = streams_.size();
    for (Index key = 0, value = keys, taken = 0; taken < total; ++taken) {
      const bool keys_turn = key * total < (taken + 1) * keys;
      bursts_.add(streams_[keys_turn ? key++ : value++]);
    }
  }

  bool into_l1_ = false;
  bool strided_ = false;
  Index most_bursts_ = 0;
  Buffer<Burst> streams_;
  Buffer<Burst> bursts_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
