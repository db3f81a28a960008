// Brings the tiles of one store to one kernel: in place, with gathered scales, unpacked or decoded
// to floats; and then packed, if the kernel has a packer.
#pragma once

#include <kvattn/kernel/load/scales.hpp>
#include <kvattn/view/runs.hpp>

#include <string>

namespace kvattn::detail::inline KVATTN_ABI {

/// What a thread has for loading a tile.
struct TileScratch {
  std::byte* loaded;  // a copy of its cells, if one is made, and then its gathered scales
  std::byte* packed;
  TokenOffsets* copied;
};

/// Tokens that are decoded one by one, from wherever they lie.
struct ListedTokens {
  const Run* run = nullptr;  // null if a tile's tokens are those of its blocks
  const Index* positions = nullptr;
  Index head = 0;
};

class TileReader {
 public:
  enum class Load { in_place, gathering_scales, unpacking, decoding };

  /// The store must outlive it. The kernel meets each row from so many floats on.
  TileReader(const StoreView& store, const TileKernel& kernel, Load load, Index row_start)
      : store_(&store),
        kernel_(&kernel),
        geometry_(store.geometry()),
        load_(load),
        row_start_(row_start) {
    if (load == Load::unpacking) {
      const Index cell = geometry_.packing.cell_bytes();
      geometry_ = address_cells(geometry_, {0, geometry_.dim * cell, 0, cell}).geometry;
    }
    if (gathers_scales()) geometry_.scale_group_stride = block_tokens * scale_bytes;
    if (load == Load::decoding) {
      geometry_ = {.dim = geometry_.dim,
                   .token_stride = geometry_.dim * Index{sizeof(float)},
                   .column_stride = sizeof(float)};
    }
    if (kernel.packed_query_bytes != nullptr) packed_stride_ = kernel.packed_query_bytes(geometry_);
    // Tiled float values have the dim innermost too.
    const Geometry& stored = store.geometry();
    const bool is_by_token = stored.column_stride == stored.packing.cell_bytes();
    needs_scale_offsets_ = gathers_scales() || store.guard != nullptr;
    needs_code_offsets_ = is_by_token || store.guard != nullptr;
  }

  const StoreView& store() const { return *store_; }
  const TileKernel& kernel() const { return *kernel_; }
  bool decodes() const { return load_ == Load::decoding; }
  /// Whether its kernel reads a copy of each tile's cells, in which tokens can be cleared.
  bool makes_copy() const { return load_ == Load::unpacking || decodes(); }
  bool is_matrix() const { return kernel_->shape.least_rows > 0; }

  /// The same reader for a copy of a tile, which is arranged as the store is.
  TileReader of_copy(const StoreView& copy) const {
    KVATTN_ASSERT(!makes_copy());
    return {copy, *kernel_, Load::in_place, row_start_};
  }

  std::string name() const {
    constexpr const char* arrangements[] = {"tiled/", "dim-innermost/", "token-innermost/"};
    if (is_matrix()) return join({"packed/", kernel_->product});
    return join({decodes() ? "decoded/" : arrangements[static_cast<int>(geometry_.arrangement)],
                 kernel_->product});
  }

  // The scratch that it needs, in bytes.

  Index packed_stride() const { return packed_stride_; }
  Index packed_query_bytes(Index rows) const {
    return packed_stride_ == 0 ? 0 : round_up(rows, kernel_->shape.panel_rows) * packed_stride_;
  }
  Index loaded_bytes() const {
    return copied_bytes() + (gathers_scales() ? gathered_scale_bytes(geometry_) : 0);
  }
  Index packed_tile_bytes() const {
    return kernel_->pack_tile == nullptr ? 0 : kernel_->packed_tile_bytes(geometry_);
  }

  /// The floats to skip in each row of a panel, for `pack_queries` and `multiply`.
  Index row_start() const { return row_start_; }

  void pack_queries(const Panel& all) const {
    if (kernel_->pack_queries == nullptr) return;
    kernel_->for_panels(all, [&](const PanelKernel&, const Panel& panel) {
      kernel_->pack_queries(geometry_, panel);
    });
  }

  /// For a tile whose tokens are those of its `blocks`: fills in as much as anything will ask for.
  KVATTN_INLINE void find_tokens(const Planes* blocks, TokenOffsets& to) const {
    const Geometry& stored = store_->geometry();
    if (needs_code_offsets_) {
      find_in_plane(blocks, &Planes::codes, stored.token_stride, to.codes);
      if (stored.quads == Quads::tokens) [[unlikely]] {
        for (Index t = 0; t < tile_tokens; ++t) to.codes[t] = to.codes[round_down(t, 4)] + t % 4;
      }
    }
    if (needs_scale_offsets_) {
      find_in_plane(blocks, &Planes::scales, stored.scale_token_stride, to.scales);
    }
  }

  /// Returns the tile as the kernel reads it, which then has those `blocks`. If it `makes_copy`,
  /// the tokens that are `cleared` become zeros.
  KVATTN_NOINLINE Tile load(Tile tile, const ListedTokens& listed, std::uint64_t cleared,
                            const TileScratch& scratch, Planes* blocks) const {
    if (decodes()) decode(tile, listed, scratch.loaded);
    if (load_ == Load::unpacking) {
      store_->unpacker->unpack(store_->geometry(), tile, scratch.loaded);
    }
    if (gathers_scales()) {
      kernels().gather_scales(store_->geometry(), tile, blocks, scratch.loaded + copied_bytes());
      tile.blocks = blocks;
    }
    if (makes_copy()) {
      for (Index b = 0; b < tile_blocks; ++b) {
        std::byte* const start = scratch.loaded + b * block_tokens * geometry_.token_stride;
        if (!gathers_scales()) blocks[b] = {start, start, start};
        blocks[b].codes = start;
      }
      find_in_plane(blocks, &Planes::codes, geometry_.token_stride, scratch.copied->codes);
      tile = {tile.tokens, blocks, scratch.copied, tile.ahead};
      for (; cleared != 0; cleared &= cleared - 1) clear(blocks, trailing_zeros(cleared));
    }
    if (kernel_->pack_tile == nullptr) return tile;
    kernel_->pack_tile(geometry_, tile, blocks, scratch.packed);
    tile.blocks = blocks;
    return tile;
  }

  /// Scores or accumulates a tile that needs no more loading.
  KVATTN_NOINLINE void multiply(const Tile& tile, const Panel& all) const {
    kernel_->for_panels(all, [&](const PanelKernel& kernel, const Panel& panel) {
      kernel.multiply(geometry_, tile, panel);
    });
  }

  /// The kernel that takes so many rows of a tile as it lies, in one call with this `geometry`; or
  /// null, if the tile must be loaded or the rows cut.
  PanelKernel::Multiply in_one_call(Index rows) const {
    const PanelKernel& first = kernel_->first_of(rows);
    const bool is_in_place = load_ == Load::in_place && kernel_->pack_tile == nullptr;
    return is_in_place && first.rows >= rows ? first.multiply : nullptr;
  }
  /// About how many bytes of codes the kernel loads, for a tile and so many rows.
  Index bytes_read(Index rows) const {
    const Index token_bytes = decodes() ? geometry_.token_stride
                                        : geometry_.head_columns() * geometry_.packing.cell_bytes();
    return ceil_div(rows, kernel_->shape.panel_rows) * tile_tokens * token_bytes;
  }

  const Geometry& geometry() const { return geometry_; }

 private:
  bool gathers_scales() const {
    return load_ == Load::gathering_scales ||
           (load_ == Load::unpacking && geometry_.packing.scale_planes > 0);
  }
  Index copied_bytes() const { return makes_copy() ? tile_tokens * geometry_.token_stride : 0; }

  /// Makes a token of a copy zero.
  void clear(const Planes* blocks, Index t) const {
    const Planes token = moved(blocks[block_of(t)], within_block(t) * geometry_.token_stride,
                               within_block(t) * scale_bytes);
    std::memset(token.codes, 0, to_size(geometry_.token_stride));
    for (const Plane plane : scale_planes(geometry_.packing)) {
      for (Index group = 0; group < geometry_.groups; ++group) {
        std::memset(token.*plane + group * geometry_.scale_group_stride, 0, scale_bytes);
      }
    }
  }

  KVATTN_NOINLINE static void find_in_plane(const Planes* blocks, Plane plane, Index stride,
                                            Index* to) {
    using Four = Index KVATTN_VECTOR(32);
    const Four first = {0, stride, 2 * stride, 3 * stride};
    const std::byte* const start = blocks[0].*plane;
    unroll<tile_blocks>([&](int b) KVATTN_LAMBDA {
      Four offsets = first + (blocks[b].*plane - start);
      unroll<block_tokens / 4>([&](int) KVATTN_LAMBDA {
        std::memcpy(std::exchange(to, to + 4), &offsets, sizeof offsets);
        offsets += 4 * stride;
      });
    });
  }

  void decode(const Tile& tile, const ListedTokens& listed, std::byte* to) const {
    constexpr Index ahead = 4;  // tokens, for prefetching
    const auto prefetch = [&](Index t) {
      if (t >= tile.tokens) return;
      listed.run->prefetch(listed.positions[t], {listed.head, listed.head + 1});
    };
    for (Index t = 0; listed.run != nullptr && t < ahead; ++t) prefetch(t);
    for (Index t = 0; t < tile.tokens; ++t, to += geometry_.token_stride) {
      const Row row = float_row(reinterpret_cast<float*>(to));
      if (listed.run == nullptr) {
        store_->kernels->decode(store_->geometry(), tile.blocks, t, row);
      } else {
        prefetch(t + ahead);
        listed.run->read(listed.positions[t], listed.head, row);
      }
    }
  }

  const StoreView* store_;
  const TileKernel* kernel_;
  Geometry geometry_;  // of the tiles that the kernel or its packer is given
  Load load_;
  Index row_start_;
  Index packed_stride_ = 0;
  bool needs_code_offsets_;
  bool needs_scale_offsets_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
