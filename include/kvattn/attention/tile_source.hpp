// Feeds one store to the kernels, a tile at a time, by the direct path or the decoded one.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/simd/gather.hpp>
#include <kvattn/view/cache_view.hpp>

#include <span>
#include <string>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

/// Some keys of one head. A tile starts with the block of the first, and ends at a multiple of 64.
struct Cursor {
  const SequenceMap* sequence;
  Index head;
  Range keys;

  /// The positions of the first tile.
  Range tile() const {
    return {round_down(keys.first, block_tokens),
            lesser(keys.end, round_down(keys.first, tile_tokens) + tile_tokens)};
  }
};

class TileSource {
 public:
  TileSource() = default;

  [[gnu::noinline]] TileSource(const StoreView& store, Side side, Arithmetic arithmetic)
      : store_(store), floats_(kernels().decoded[static_cast<int>(side)]) {
    const Geometry& geometry = store.geometry();
    const Index row = geometry.dim * Index{sizeof(float)};
    decoded_ = address_cells(Precision::f32, geometry.dim, geometry.dim, {0, row, 0, sizeof(float)})
                   .geometry;
    const TileKernels* const direct =
        (side == Side::keys ? store.kernels->keys : store.kernels->values) +
        static_cast<int>(geometry.arrangement);
    if (arithmetic == Arithmetic::exact || direct->dot == nullptr) return;
    if (direct->fits == nullptr || direct->fits(geometry)) direct_ = direct;
    gathers_scales_ = traits(store.precision).scaled && geometry.scale_token_stride != scale_bytes;
    geometry_ = geometry;
    if (gathers_scales_) geometry_.scale_group_stride = block_tokens * scale_bytes;
    if (direct_->rounded_bytes != nullptr) rounded_bytes_ = direct_->rounded_bytes(geometry_);
  }

  const StoreView& store() const { return store_; }
  Index dim() const { return store_.geometry().dim; }

  std::string name() const {
    if (direct_->dot == nullptr) return "decoded/f32";
    constexpr const char* arrangements[] = {"tiled/", "dim-innermost/", "token-innermost/"};
    return std::string(arrangements[static_cast<int>(store_.geometry().arrangement)]) +
           direct_->dot;
  }

  Index rounded_bytes(Index rows) const { return ceil_div(rows, panel_rows) * rounded_bytes_; }

  /// For keys, once for many tiles.
  KVATTN_INLINE void prepare(Panel queries, Index rows) const {
    if (direct_->prepare == nullptr) return;
    for (; rows > panel_rows; rows -= panel_rows, advance(queries, panel_rows)) {
      direct_->prepare(geometry_, queries, panel_rows);
    }
    direct_->prepare(geometry_, queries, rows);
  }

  /// Finds `count` blocks that lie in one slot. Up to `Room`, the last of them is repeated.
  template <int Room>
  KVATTN_INLINE void locate(Spot first, Index head, Index count, Planes* blocks) const {
    Planes block = store_.block_at(first.slot, static_cast<Index>(block_of(first.token)), head);
    const Index codes = store_.addressing.codes.block;
    const Index scales = store_.addressing.scales.block;
    for_cells<Room, 1>([&](int b, int) KVATTN_LAMBDA {
      if (b > 0 && b < count) {
        block = {block.codes + codes, block.scales + scales, block.offsets + scales};
      }
      blocks[b] = {block.codes, block.scales, block.offsets};
    });
  }

  /// Whether the next head's tile starts about where this head's ends, or sooner, as in a page.
  bool has_near_heads() const {
    return store_.addressing.codes.head <=
           3 * tile_tokens * dim() * traits(store_.precision).bits / 8;
  }

  /// The same block, in the next head.
  KVATTN_INLINE Planes next_head(const Planes& block) const {
    const Index scales = store_.addressing.scales.head;
    return {block.codes + store_.addressing.codes.head, block.scales + scales,
            block.offsets + scales};
  }

  /// Scores a tile of keys, or mixes one of values, for any number of `rows`. `scratch` has room
  /// for 64 rows of floats.
  KVATTN_INLINE void apply(const Tile& tile, const Panel& panel, Index rows, float* scratch) const {
    if (direct_tokens(tile.tokens) == tile.tokens && !gathers_scales_) [[likely]] {
      run(*direct_, geometry_, tile, panel, rows);
    } else {
      apply_through(scratch, tile, panel, rows);
    }
  }

  /// The same, without prefetching, in adjacent heads whose rows follow each other. It spoils
  /// `blocks`, which are the first head's.
  KVATTN_KERNEL [[gnu::noinline]] void apply_to_heads(Index heads, Index tokens, Planes* blocks,
                                                      const Panel& first, Index rows,
                                                      float* scratch) const {
    Lookahead none{};
    const Tile tile{tokens, blocks, &none};
    Panel panel = first;
    while (true) {
      apply(tile, panel, rows, scratch);
      if (--heads == 0) return;
      for (Planes& block : std::span(blocks, to_size(ceil_div(tokens, block_tokens)))) {
        block = next_head(block);
      }
      advance(panel, rows);
    }
  }

  /// Moves past whole panels, or past all the rows of a head.
  KVATTN_INLINE void advance(Panel& panel, Index rows) const {
    panel = {panel.rows + rows * panel.stride, panel.stride, panel.scores + rows * tile_tokens,
             panel.rounded + rounded_bytes(rows)};
  }

 private:
  static constexpr TileKernels no_kernels = {};

  KVATTN_INLINE void run(const TileKernels& kernels, const Geometry& geometry, const Tile& tile,
                         const Panel& panel, Index rows) const {
    if (rows <= panel_rows) return kernels.run[rows - 1](geometry, tile, panel);
    run_block(kernels, geometry, tile, panel, rows);
  }

  /// Wide panels, unless that would leave one or two rows by themselves.
  [[gnu::noinline]] void run_block(const TileKernels& kernels, const Geometry& geometry,
                                   const Tile& tile, Panel panel, Index rows) const {
    while (true) {
      const bool wide = kernels.run_wide != nullptr && (rows == wide_rows || rows > wide_rows + 2);
      const Index taken = wide ? wide_rows : lesser(rows, panel_rows);
      (wide ? kernels.run_wide : kernels.run[taken - 1])(geometry, tile, panel);
      if ((rows -= taken) == 0) return;
      advance(panel, taken);
    }
  }

  /// The direct kernels take what they can, and the rest is decoded.
  [[gnu::noinline]] void apply_through(float* scratch, const Tile& tile, Panel panel,
                                       Index rows) const {
    const Index direct = direct_tokens(tile.tokens);
    Planes blocks[tile_blocks];
    if (direct > 0) {
      const Index used = ceil_div(direct, block_tokens);
      for (Index b = 0; b < used; ++b) blocks[b] = tile.blocks[b];
      if (gathers_scales_) gather_scales(used, scratch, blocks);
      for (Index b = used; b < tile_blocks; ++b) blocks[b] = blocks[0];
      run(*direct_, geometry_, {direct, blocks, tile.ahead}, panel, rows);
    }
    if (direct < tile.tokens) {
      decode(tile, direct, scratch, blocks);
      panel.scores += direct;
      run(*floats_, decoded_, {tile.tokens - direct, blocks, tile.ahead}, panel, rows);
    }
  }

  /// The caller's memory may end with the last token, in the middle of a block.
  Index direct_tokens(Index tokens) const {
    if (direct_->dot == nullptr) return 0;
    const bool overreads = direct_->reads_whole_blocks && !store_.geometry().whole_blocks;
    return overreads ? tokens - within_block(tokens) : tokens;
  }

  /// Kernels want each group's scales for a block side by side, and its offsets too.
  KVATTN_KERNEL [[gnu::noinline]] void gather_scales(Index count, float* scratch,
                                                     Planes* blocks) const {
    const Index groups = store_.geometry().groups;
    const Index group_stride = store_.geometry().scale_group_stride;
    const Index token_stride = store_.geometry().scale_token_stride;
    auto* to = reinterpret_cast<std::byte*>(scratch);
    const auto gather = [&](std::byte*& plane) {
      const std::byte* const first = std::exchange(plane, to);
      for (Index group = 0; group < groups; ++group, to += block_tokens * scale_bytes) {
        for_cells<1, block_tokens / 8>([&](int, int i) KVATTN_LAMBDA {
          simd::gather_eight(to + 8 * scale_bytes * i,
                             opaque(first + group * group_stride + 8 * token_stride * i),
                             token_stride);
        });
      }
    };
    for (Index b = 0; b < count; ++b) gather(blocks[b].scales);
    for (Index b = 0; traits(store_.precision).offset && b < count; ++b) gather(blocks[b].offsets);
  }

  void decode(const Tile& tile, Index first, float* scratch, Planes* blocks) const {
    for (Index t = first; t < tile.tokens; ++t) {
      const Row row = float_row(scratch + (t - first) * dim());
      store_.kernels->decode(store_.geometry(),
                             store_.token_in(tile.blocks[block_of(t)], within_block(t)), row);
    }
    for (Index b = 0; b < tile_blocks; ++b) {
      std::byte* const start = float_row(scratch + b * block_tokens * dim()).data;
      blocks[b] = {start, start, start};
    }
  }

  StoreView store_;
  const TileKernels* direct_ = &no_kernels;
  Geometry geometry_ = {};  // as the direct kernels see it
  bool gathers_scales_ = false;
  Index rounded_bytes_ = 0;              // for each panel
  const TileKernels* floats_ = nullptr;  // for what is decoded
  Geometry decoded_ = {};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
