// Feeds one store to the kernels, a tile at a time, by the direct path or the decoded one.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/view/cache_view.hpp>

#include <string>

namespace kvattn::detail::inline KVATTN_ABI {

/// Where a tile starts.
struct Cursor {
  Index sequence;
  Index head;
  Index position;  // a multiple of 64
  Index tokens;    // from there to the end of what is seen

  /// Moves past up to `most` tokens, and returns those.
  Cursor take(Index most) {
    const Cursor taken{sequence, head, position, lesser(most, tokens)};
    position += taken.tokens;
    tokens -= taken.tokens;
    return taken;
  }
};

class TileSource {
 public:
  TileSource() = default;

  TileSource(const StoreView& store, Side side, Arithmetic arithmetic) : store_(store) {
    const Geometry& geometry = store.geometry();
    const Index row = geometry.dim * Index{sizeof(float)};
    decoded_ = address_cells(Precision::f32, geometry.dim, geometry.dim, {0, row, 0, sizeof(float)})
                   .geometry;
    const auto table = [&](const Kernels* kernels, Arrangement arrangement) {
      return (side == Side::keys ? kernels->keys : kernels->values) + static_cast<int>(arrangement);
    };
    floats_ = table(find_kernels<Precision::f32, every, only(Arrangement::dim_innermost)>(),
                    Arrangement::dim_innermost);
    const TileKernels* const direct = table(store.kernels, geometry.arrangement);
    if (arithmetic == Arithmetic::exact || direct->dot == nullptr) return;
    if (direct->fits == nullptr || direct->fits(geometry)) direct_ = direct;
    gathers_scales_ = traits(store.precision).scaled && geometry.scale_token_stride != scale_bytes;
    geometry_ = geometry;
    if (gathers_scales_) geometry_.scale_group_stride = block_tokens * scale_bytes;
  }

  Index dim() const { return store_.geometry().dim; }

  std::string name() const {
    if (direct_->dot == nullptr) return "decoded/f32";
    constexpr const char* arrangements[] = {"tiled/", "dim-innermost/", "token-innermost/"};
    return std::string(arrangements[static_cast<int>(store_.geometry().arrangement)]) +
           direct_->dot;
  }

  Index rounded_bytes(Index rows) const {
    return direct_->prepare != nullptr ? direct_->rounded_bytes(geometry_, rows) : 0;
  }

  void prepare(const Queries& queries) const {
    if (direct_->prepare != nullptr) direct_->prepare(geometry_, queries);
  }

  /// Finds a tile's blocks. Those past its tokens repeat the last.
  void locate(Cursor at, Planes* blocks) const {
    Planes block = store_.block_at(at.sequence, at.position / block_tokens, at.head);
    const Index codes = store_.addressing.codes.block;
    const Index scales = store_.addressing.scales.block;
    for_cells<1, tile_blocks>([&](int, int b) KVATTN_LAMBDA {
      if (b > 0 && b * block_tokens < at.tokens) {
        block = {block.codes + codes, block.scales + scales, block.offsets + scales};
      }
      blocks[b] = block;
    });
  }

  /// Calls `use(kernels, geometry, run, first)` for one or two runs that make up the tile, where
  /// `first` counts from its start. `scratch` has room for 64 rows of floats.
  template <class Use>
  KVATTN_INLINE void visit(const Tile& tile, float* scratch, Use use) const {
    const Index direct = direct_tokens(tile.tokens);
    Planes blocks[tile_blocks];
    if (direct > 0) {
      if (gathers_scales_) gather_scales(tile, direct, scratch, blocks);
      use(*direct_, geometry_, Tile{direct, gathers_scales_ ? blocks : tile.blocks, tile.ahead}, 0);
    }
    if (direct < tile.tokens) {
      decode(tile, direct, scratch, blocks);
      use(*floats_, decoded_, Tile{tile.tokens - direct, blocks, tile.ahead}, direct);
    }
  }

 private:
  static constexpr TileKernels no_kernels = {};

  /// The caller's memory may end with the last token, in the middle of a block.
  Index direct_tokens(Index tokens) const {
    if (direct_->dot == nullptr) return 0;
    const bool overreads = direct_->reads_whole_blocks && !store_.geometry().whole_blocks;
    return overreads ? tokens - within_block(tokens) : tokens;
  }

  /// Kernels want each group's scales for a block side by side, and its offsets too.
  [[gnu::noinline]] void gather_scales(const Tile& tile, Index tokens, float* scratch,
                                       Planes* blocks) const {
    const Geometry& from = store_.geometry();
    auto* to = reinterpret_cast<std::byte*>(scratch);
    const auto gather = [&](const std::byte* plane) {
      std::byte* const start = to;
      for (Index group = 0; group < from.groups; ++group, to += block_tokens * scale_bytes) {
        copy_cells<scale_bytes>(to, scale_bytes, plane + group * from.scale_group_stride,
                                from.scale_token_stride, block_tokens);
      }
      return start;
    };
    for (Index b = 0; b * block_tokens < tokens; ++b) {
      blocks[b] = tile.blocks[b];
      blocks[b].scales = gather(blocks[b].scales);
      if (traits(store_.precision).offset) blocks[b].offsets = gather(blocks[b].offsets);
    }
  }

  [[gnu::noinline]] void decode(const Tile& tile, Index first, float* scratch,
                                Planes* blocks) const {
    for (Index t = first; t < tile.tokens; ++t) {
      const Row row = float_row(scratch + (t - first) * dim());
      store_.kernels->decode(store_.geometry(),
                             store_.token_in(tile.blocks[block_of(t)], within_block(t)), row);
      if (within_block(t) == 0) blocks[block_of(t - first)] = {row.data, row.data, row.data};
    }
  }

  StoreView store_;
  const TileKernels* direct_ = &no_kernels;
  Geometry geometry_ = {};  // as the direct kernels see it
  bool gathers_scales_ = false;
  const TileKernels* floats_ = nullptr;  // for what is decoded
  Geometry decoded_ = {};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
