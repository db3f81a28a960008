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
};

class TileSource {
 public:
  TileSource() = default;

  TileSource(const StoreView& store, Side side, Arithmetic arithmetic) : store_(store) {
    const Geometry& geometry = store.geometry();
    const Index row = geometry.dim * Index{sizeof(float)};
    decoded_ = address_cells(Precision::f32, geometry.dim, geometry.dim, {0, row, 0, sizeof(float)})
                   .geometry;
    if (arithmetic == Arithmetic::exact || geometry.arrangement == Arrangement::scattered) return;
    const TileKernels& kernels = store.kernels->direct[static_cast<int>(geometry.arrangement)];
    if ((side == Side::keys ? kernels.fits_keys : kernels.fits_values)(geometry)) direct_ = &kernels;
  }

  Index dim() const { return store_.geometry().dim; }

  std::string name() const {
    if (direct_ == nullptr) return "decoded/f32";
    constexpr const char* arrangements[] = {"tiled/", "dim-innermost/", "token-innermost/"};
    return std::string(arrangements[static_cast<int>(store_.geometry().arrangement)]) + direct_->dot;
  }

  Index rounded_bytes(Index rows) const {
    return direct_ == nullptr ? 0 : direct_->rounded_bytes(store_.geometry(), rows);
  }

  void prepare(const Queries& queries) const {
    if (direct_ != nullptr) direct_->prepare(store_.geometry(), queries);
  }

  /// Calls `use(kernels, geometry, tile, first)` for the `tokens` at `here`, where `first` counts
  /// from there. `next` is the tile to prefetch, and `scratch` has room for 64 rows of floats.
  template <class Use>
  KVATTN_INLINE void visit(const Cursor& here, Index tokens, const Cursor& next, float* scratch,
                           Use use) const {
    const Index direct = direct_tokens(tokens);
    if (direct > 0) use(*direct_, store_.geometry(), stored_tile(here, direct, next), 0);
    if (direct < tokens) {
      use(float_kernels(), decoded_, decoded_tile(here, direct, tokens, scratch), direct);
    }
  }

 private:
  static const TileKernels& float_kernels() {
    return find_kernels<Precision::f32>()->direct[static_cast<int>(Arrangement::dim_innermost)];
  }

  /// The caller's memory may end with the last token, in the middle of a block.
  Index direct_tokens(Index tokens) const {
    if (direct_ == nullptr) return 0;
    const bool overreads = direct_->reads_whole_blocks && !store_.geometry().whole_blocks;
    return overreads ? tokens - within_block(tokens) : tokens;
  }

  Tile stored_tile(const Cursor& here, Index tokens, const Cursor& next) const {
    const Index first = here.position / block_tokens;
    const auto distance = [&](const BlockStrides& strides) {
      return block_offset(strides, next.sequence - here.sequence,
                          next.position / block_tokens - first, next.head - here.head);
    };
    Tile tile;
    tile.tokens = tokens;
    for (Index b = 0; b * block_tokens < tokens; ++b) {
      tile.blocks[b] = store_.block_at(here.sequence, first + b, here.head);
      tile.codes_ahead[b] = distance(store_.addressing.codes);
      tile.scales_ahead[b] = distance(store_.addressing.scales);
    }
    return tile;
  }

  Tile decoded_tile(const Cursor& here, Index first, Index end, float* scratch) const {
    Tile tile{end - first, {}, {}, {}};
    for (Index t = 0; t < tile.tokens; ++t) {
      const Row row = float_row(scratch + t * dim());
      const Planes token = store_.token_at(here.sequence, here.position + first + t, here.head);
      store_.kernels->decode(store_.geometry(), token, row);
      if (within_block(t) == 0) tile.blocks[block_of(t)] = {row.data, row.data, row.data};
    }
    return tile;
  }

  StoreView store_;
  const TileKernels* direct_ = nullptr;
  Geometry decoded_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
