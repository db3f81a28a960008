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
  const ChannelKernels* channels = nullptr;
};

inline Index count_scale_rows(const char* name, Format format, Index dim) {
  const Index group = group_size(name, format, dim);
  return is_by_channel(format) ? ceil_div(dim, tile_tokens) : dim / group;
}

class PlacedStore {
 public:
  [[gnu::cold, gnu::noinline]] PlacedStore(const StoreSpec& spec, Side side, Index slots,
                                           Index tokens, Index heads, Index dim) {
    if (side == Side::values && is_by_channel(spec.format)) refuse_values_by_channel();
    const char* const name = side == Side::keys ? "keys" : "values";
    const Precision precision = spec.format.precision;
    placement_ = place(precision, spec.layout, side,
                       {slots, tokens, heads, dim, group_size(name, spec.format, dim),
                        count_scale_rows(name, spec.format, dim)});
    view_ = {precision, spec.kernels, {}, placement_.addressing, slots, tokens, heads};
    view_.channels = spec.channels;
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
