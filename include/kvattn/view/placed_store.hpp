// A store that the library lays out itself: its size, and its view once it has memory.
#pragma once

#include <kvattn/view/store_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A store's format and layout as run-time values, with the kernels for them.
struct StoreSpec {
  Format format;
  Layout layout;
  const Kernels* kernels;
  bool shared = false;  // values that lie within the keys, whose format and layout these are
};

class PlacedStore {
 public:
  [[gnu::cold, gnu::noinline]] PlacedStore(const StoreSpec& spec, Side side, Index slots,
                                           Index tokens, Index heads, Index dim) {
    const Index group = group_size(side == Side::keys ? "keys" : "values", spec.format, dim);
    const Precision precision = spec.format.precision;
    placement_ = place(precision, spec.layout, side, {slots, tokens, heads, dim, group});
    view_ = {precision, spec.kernels, {}, placement_.addressing, slots, tokens, heads};
  }

  Index bytes() const { return placement_.bytes; }

  WritableStoreView view_at(std::byte* start) const {
    WritableStoreView view{view_};
    view.planes = {start, start + placement_.scales_start, start + placement_.offsets_start};
    return view;
  }

 private:
  Placement placement_;
  StoreView view_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
