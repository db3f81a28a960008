// Tells a test whenever a matrix kernel is about to pack a tile.
#pragma once

#include <kvattn/attention/attend.hpp>

#include <functional>

namespace kvattn::tests::amx {

/// Has the view's tiled store on side S call `watch`. Only one may be in use for each side.
template <detail::Side S>
class WatchedPacking {
 public:
  WatchedPacking(CacheView& view, std::function<void()> watch) : watch_(std::move(watch)) {
    auto& store = S == detail::Side::keys ? view.keys : view.values;
    table_ = *std::exchange(store.kernels, &table_);
    detail::SideKernels& own =
        table_.tiles[static_cast<int>(S)][static_cast<int>(detail::Arrangement::tiled)];
    own = *own.on_unit;
    const bool relaxes = own.relaxed != own.matrix;
    wrap<0>(own.matrix);
    relaxes ? wrap<1>(own.relaxed) : void(own.relaxed = own.matrix);
    if (own.coarse_matrix != nullptr) wrap<2>(own.coarse_matrix);
  }

 private:
  template <int I>
  void wrap(const detail::TileKernel*& kernel) {
    static const WatchedPacking* self = nullptr;
    static const detail::TileKernel* real = nullptr;
    self = this;
    real = std::exchange(kernel, &wrapped_[I]);
    wrapped_[I] = *real;
    wrapped_[I].pack_tile = [](const detail::Geometry& geometry, const detail::Tile& tile,
                               detail::Planes* to, std::byte* scratch) {
      self->watch_();
      real->pack_tile(geometry, tile, to, scratch);
    };
  }

  std::function<void()> watch_;
  detail::Kernels table_;
  detail::TileKernel wrapped_[3];
};

}  // namespace kvattn::tests::amx
