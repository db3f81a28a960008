// A store that the library lays out itself: its size, and its view once it has memory.
#pragma once

#include <kvattn/view/store_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A store's format and layout as run-time values, with the kernels for them.
struct StoreSpec {
  Format format;
  Layout layout;
  const Kernels* kernels;
  bool is_shared_with_keys = false;  // if so, the format and the layout are those of the keys
  const FormatInfo* info = &format_info(format);
  bool is_absent = false;  // if so, it is also shared with the keys

  /// For the values of these keys.
  StoreSpec absent() const { return {format, layout, kernels, true, info, true}; }
};

inline void check_layout(const FormatInfo& info, const Layout& layout) {
  if (!info.is_compact() || layout.tiled) return;
  fail({info.name, " needs the tiled layout; it cannot lie in a plain order"});
}

class PlacedStore {
 public:
  KVATTN_COLD KVATTN_NOINLINE PlacedStore(const StoreSpec& spec, Side side, Index slots,
                                          Index tokens, Index heads, Index dim) {
    if (side == Side::values && !spec.info->serves_values()) refuse_as_values();
    check_layout(*spec.info, spec.layout);
    const Index group = group_size(side == Side::keys ? "keys" : "values", spec.format, side, dim);
    Geometry head = head_geometry(spec.info->packing, dim, group);
    head.scale_rows = scale_rows(*spec.info, side, dim, head.groups);
    placement_ = place(head, spec.layout, side, {slots, tokens, heads});
    view_ = {spec.info, spec.kernels, {}, placement_.addressing, slots, tokens, heads};
    view_.has_pins = side == Side::keys && spec.info->stripe() > 1;
  }

  Index bytes() const { return placement_.bytes; }
  /// The store, without memory.
  const StoreView& blank() const { return view_; }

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
