// Plans the order in which a tile of keys or of values is fetched from memory.
//
// Kernels read a tile out of order, but DRAM is half again as fast when asked for long, rising
// ranges of addresses. So the order is planned here, once for all tiles. Kernels set only the pace.
#pragma once

#include <kvattn/attention/prefetch_choice.hpp>
#include <kvattn/attention/tile_cursor.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class PrefetchPlan {
 public:
  /// The most `TileLines` of a tile: some for each token in each plane.
  static constexpr Index most_lines = 3 * tile_tokens;

  /// `tokens` is the total that each head reads, and `rows` the most in a job. The plan stays empty
  /// if the call is small enough to stay in the CPU's caches.
  void reset(const Recipes& recipes, Index tokens, Index rows, Prefetch choice) {
    if (choice == Prefetch::automatic) choice = default_prefetch();
    into_l1_ = choice == Prefetch::l1;
    // Reserved even for an empty plan, so that later calls on a longer sequence allocate nothing.
    lines_.reset(8 * most_lines);
    const StoreView& keys = recipes.store(Side::keys);
    const Index dims = keys.geometry().dim + recipes.store(Side::values).geometry().dim;
    assume(dims > 0);
    const Thresholds& least = rows == 1 ? for_lone_rows : for_more_rows;
    is_empty_ = choice == Prefetch::none || tokens * keys.heads < least.prefetching / dims;
    two_streams_ = false;
    if (is_empty_) return;
    for (const Side side : both_sides) {
      body_[side] = add_store(recipes.store(side));
      if (recipes.exact(side) != nullptr) exact_[side] = add_store(recipes.exact(side)->store());
    }
    two_streams_ = tokens * keys.heads >= least.two_streams / dims &&
                   (body_.keys.is_one_range || body_.values.is_one_range);
  }

  bool empty() const { return is_empty_; }

  /// Those of one side of a tile. The lines of listed tokens are written to `scratch`, which has
  /// room for `most_lines`.
  KVATTN_INLINE std::span<const TileLines> lines_of(const LocatedTile& tile, Side side,
                                                    TileLines* scratch) const {
    const TilePlace& place = tile.places[side];
    if (place.is_listed()) return {scratch, list_lines(place, tile.tokens.size(), scratch)};
    const StoreLines& own = place.is_exact ? exact_[side] : body_[side];
    if (place.is_whole) return {lines_.data() + own.whole.first, lines_.data() + own.whole.end};
    const Index blocks =
        ceil_div(greater(tile.tokens.size(), place.reader->store().info->stripe()), block_tokens);
    return {lines_.data() + own.blocks.first, to_size(own.blocks.size() / tile_blocks * blocks)};
  }

  /// Whether the codes of such a tile are one range of addresses, which then are its last lines.
  bool is_one_range(const TilePlace& place, Side side) const {
    return place.is_whole && !place.is_exact && body_[side].is_one_range;
  }

  bool into_l1() const { return into_l1_; }
  bool prefers_two_streams() const { return two_streams_; }

 private:
  /// In the numbers that a call reads. A lone row does so little with each that, if they are hot,
  /// prefetching costs it a tenth, and two streams as much again.
  struct Thresholds {
    Index prefetching;
    Index two_streams;
  };
  static constexpr Thresholds for_lone_rows = {Index{1} << 19, Index{1} << 22};
  static constexpr Thresholds for_more_rows = {Index{1} << 17, Index{1} << 17};

  /// Ranges of `lines_`.
  struct StoreLines {
    Range blocks;  // as many for each block of a tile, in their order
    Range whole;   // fewer, for a tile whose blocks follow one another
    bool is_one_range = false;
  };

  /// What some blocks take up in one plane: pieces that are `stride` apart, each of `bytes`.
  struct Region {
    Plane plane;
    Index pieces;
    Index stride;
    Index bytes;
  };

  /// For `TileLines::plane`.
  static Index place_of(Plane plane, Index block = 0) {
    static constexpr Planes any{};
    return block * Index{sizeof any} + address_of(&(any.*plane)) - address_of(&any);
  }

  static bool has_scales_between(const Geometry& geometry) {
    return geometry.group_stride != geometry.columns * geometry.packing.cell_bytes();
  }

  /// Whole steps that reach every line of so many bytes, wherever they start, and no other.
  static Lines lines_covering(Index bytes) {
    const Index steps = ceil_div(ceil_div(bytes - 1, cache_line) + 1, step_lines);
    const Index stride = ceil_div(bytes - 1, steps * step_lines - 1);
    return {0, steps, stride, step_lines * stride};
  }

  /// Returns the end of what it wrote. Tokens that are decoded are prefetched by their reader.
  KVATTN_NOINLINE static TileLines* list_lines(const TilePlace& place, Index tokens,
                                               TileLines* to) {
    if (place.reader->decodes()) return to;
    const StoreView& store = place.reader->store();
    const Geometry& geometry = store.geometry();
    const auto add = [&](Plane plane, const Index* offsets, Index head_stride, Lines lines) {
      for (Index t = 0; t < tokens; ++t) {
        lines.first = offsets[t];
        *to++ = {lines, place_of(plane), head_stride};
      }
    };
    const BlockStrides& scales = store.addressing.scales;
    if (geometry.packing.scale_planes > 0 && geometry.whole_blocks) {
      // A cache's offsets follow each block's scales.
      const Index bytes = store.info->stripe() > 1
                              ? tile_blocks * scales.block
                              : scales.block - (block_tokens - 1) * scale_bytes;
      add(&Planes::scales, place.offsets->scales, scales.head, lines_covering(bytes));
    } else if (!has_scales_between(geometry)) {
      const Index stride = geometry.scale_group_stride;
      const Lines lines =
          stride > 0 && stride < cache_line
              ? lines_covering((geometry.groups - 1) * stride + scale_bytes)
              : Lines{0, ceil_div(geometry.groups, step_lines), stride, step_lines * stride};
      for (const Plane plane : scale_planes(geometry.packing)) {
        add(plane, place.offsets->scales, scales.head, lines);
      }
    }
    const Index bytes = geometry.groups * geometry.group_stride;
    const Index* const offsets = place.offsets->codes;
    if (bytes >= 2 * cache_line) {
      add(&Planes::codes, offsets, store.addressing.codes.head, lines_covering(bytes));
      return to;
    }
    // Kernels take a step for every four lines that they read, so short tokens go two to a step.
    // One that reaches into three lines shares the first with the head before.
    const Index back = lesser(bytes - 1, cache_line);
    for (Index t = 0; t < tokens; t += 2) {
      *to++ = {{offsets[t] + bytes - 1 - back, 1, back, 0},
               place_of(&Planes::codes),
               store.addressing.codes.head,
               offsets[t + 1] - offsets[t]};
    }
    return to;
  }

  KVATTN_NOINLINE StoreLines add_store(const StoreView& store) {
    Region regions[3];
    const std::span<Region> all(regions, find_regions(store, regions));
    StoreLines added{{lines_.size()}, {}};
    for (const Region& region : all) add_region(store, region, 0);
    const Index each = lines_.size() - added.blocks.first;
    for (Index i = 0; i < (tile_blocks - 1) * each; ++i) {
      lines_.add(lines_[added.blocks.first + i]).plane += Index{sizeof(Planes)};
    }
    added.blocks.end = added.whole.first = lines_.size();
    for (Region region : all) {
      const Index block = strides_of(store, region).block;
      const bool joins =
          (region.pieces == 1 ? region.bytes : region.pieces * region.stride) == block;
      added.is_one_range = joins && region.pieces == 1;
      if (joins) (region.pieces == 1 ? region.bytes : region.pieces) *= tile_blocks;
      for (Index b = 0; b < (joins ? 1 : tile_blocks); ++b) {
        // A short piece may lie in the same line as the last block's.
        if (b * block % cache_line < region.bytes) add_region(store, region, b);
      }
    }
    added.whole.end = lines_.size();
    return added;
  }

  /// Those of one block. Scales come first, as kernels for values read a tile's before any code.
  static Region* find_regions(const StoreView& store, Region* to) {
    const Geometry& geometry = store.geometry();
    const auto add = [&](Region region) {
      const Index bytes = (region.pieces - 1) * region.stride + region.bytes;
      *to++ = region.stride <= region.bytes ? Region{region.plane, 1, 0, bytes} : region;
    };
    if (geometry.arrangement == Arrangement::scattered) return to;
    if (geometry.arrangement == Arrangement::tiled) {
      add({&Planes::codes, 1, 0, store.addressing.codes.block});
      return to;
    }
    const bool is_by_token = geometry.arrangement == Arrangement::dim_innermost;
    for (const Plane plane : scale_planes(geometry.packing)) {
      if (is_by_token && has_scales_between(geometry)) break;
      if (geometry.scale_token_stride != scale_bytes) {
        add({plane, block_tokens, geometry.scale_token_stride, geometry.groups * scale_bytes});
      } else if (geometry.whole_blocks) {  // a cache's, whose offsets follow each block's scales
        add({plane, 1, 0, store.addressing.scales.block});
        break;
      } else {
        add({plane, geometry.scale_rows, geometry.scale_group_stride, block_tokens * scale_bytes});
      }
    }
    if (is_by_token) {
      add({&Planes::codes, block_tokens, geometry.token_stride,
           geometry.groups * geometry.group_stride});
    } else {
      add({&Planes::codes, geometry.head_columns(), geometry.column_stride,
           block_tokens * geometry.packing.cell_bytes()});
    }
    return to;
  }

  static const BlockStrides& strides_of(const StoreView& store, const Region& region) {
    return region.plane == &Planes::codes ? store.addressing.codes : store.addressing.scales;
  }

  /// Adds at most one `TileLines` for each of its tokens.
  void add_region(const StoreView& store, Region region, Index block) {
    const BlockStrides& strides = strides_of(store, region);
    const auto add = [&](const Lines& lines) {
      lines_.add({lines, place_of(region.plane, block), strides.head});
    };
    const Index start = address_of(store.planes.*region.plane);
    const bool straddles = region.pieces > 1 &&
                           (start | strides.slot | strides.head | region.stride) % cache_line != 0;
    Index first = 0;
    if (straddles && strides.head <= region.bytes) {
      first = (region.bytes - 1) % cache_line;  // the head before fetches the first line
    } else if (straddles) {
      region.bytes += cache_line - 1;
    }
    const Index steps = ceil_div(region.bytes - first, prefetch_step_bytes);
    if (region.pieces > 1 && region.bytes < prefetch_step_bytes) {
      // Short pieces go a line at a time, down the tile: two neighbours in a piece would set the
      // CPU fetching further ones, which nobody needs.
      for (Index at = first; at < region.bytes; at += cache_line) {
        add({at, ceil_div(region.pieces, step_lines), region.stride, step_lines * region.stride});
      }
    } else if (steps == 1) {
      add({first, region.pieces, cache_line, region.stride});
    } else {
      KVATTN_ASSERT(region.pieces <= tile_tokens);
      for (Index i = 0; i < region.pieces; ++i) {
        add({i * region.stride + first, steps, cache_line, prefetch_step_bytes});
      }
    }
  }

  bool is_empty_ = true;
  bool into_l1_ = false;
  bool two_streams_ = false;
  BySide<StoreLines> body_;
  BySide<StoreLines> exact_;
  Buffer<TileLines> lines_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
