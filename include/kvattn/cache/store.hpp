// A store's format and layout, as a type and as a run-time value.
#pragma once

#include <kvattn/view/store_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct StoreSpec {
  Format format;
  Layout layout;
  const Kernels* kernels;
};

template <class T>
concept StoreType = std::same_as<decltype(T::template spec<Side::keys>()), StoreSpec>;

/// For a format chosen at run time. Calling it compiles the kernels of every precision; it is a
/// template so that merely including it does not.
template <Precision P = Precision::f32>
StoreSpec store_spec(Format format, const Layout& layout) {
  if constexpr (P != Precision::s4) {
    if (format.precision != P) {
      return store_spec<Precision{static_cast<int>(P) + 1}>(format, layout);
    }
  }
  return {format, layout, find_kernels<P>()};
}

/// A store that is placed, but has no memory yet.
class PlacedStore {
 public:
  PlacedStore(const StoreSpec& spec, Side side, Index slots, Index tokens, Index heads, Index dim) {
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

namespace kvattn::inline KVATTN_ABI {

/// How keys, or values, are kept: `Store<U8<32>, Order<0, 2, 1, 3>>`.
template <detail::FormatType Format, detail::LayoutType Layout = Tiled>
struct Store {
  static constexpr detail::Format format = Format::format;
  static constexpr detail::Layout layout = Layout::layout;

  template <detail::Side Side>
  static detail::StoreSpec spec() {
    constexpr unsigned arrangement = detail::only(detail::direct_arrangement(layout));
    return {format, layout,
            detail::find_kernels<format.precision, detail::only(Side), arrangement>()};
  }
};

}  // namespace kvattn::inline KVATTN_ABI
