// A store's format and layout as a type, and the run-time `StoreSpec` that it stands for.
#pragma once

#include <kvattn/view/placed_store.hpp>

namespace kvattn {

/// The values' store for MLA, where the values are the first `value_dim` dims of the keys.
struct SharedWithKeys {};

/// The values' store for an indexer's keys, which have none.
struct NoValues {};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
concept StoreType = std::same_as<decltype(T::key_spec()), StoreSpec>;

template <class T>
concept ValueStoreType =
    StoreType<T> || std::same_as<T, SharedWithKeys> || std::same_as<T, NoValues>;

template <StoreType Keys, ValueStoreType Values>
StoreSpec value_spec() {
  if constexpr (StoreType<Values>) {
    static_assert(format_info(Values::format).serves_values(),
                  "ByChannel is for keys; name the values' store too, such as Store<U4<32>>");
    return Values::value_spec();
  } else if constexpr (std::same_as<Values, NoValues>) {
    static_assert(format_info(Keys::format).exact.size() == 0,
                  "NoValues cannot have keys with f16 tokens, such as ByChannel or Compact4");
    return Keys::key_spec().absent();
  } else {
    static_assert(
        is_dim_innermost(Keys::layout),
        "SharedWithKeys needs keys in an Order that ends in 3, such as Order<0, 2, 1, 3>");
    static_assert(format_info(Keys::format).exact.size() == 0,
                  "SharedWithKeys cannot have keys with f16 tokens, such as ByChannel or Compact4");
    StoreSpec spec = Keys::value_spec();
    spec.is_shared_with_keys = true;
    return spec;
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// The format and layout of keys or of values, such as `Store<U8<32>, Order<0, 2, 1, 3>>`.
///
/// By-channel and compact stores round their tokens to f16 before they quantize them. At 8 bits,
/// that adds over half a quantization step of error in a dim whose bias is some 40 times its
/// spread. The stored bits are the same however the tokens are divided among appends. A compact
/// store keeps each rotated number to within half a step, so its error follows the size of the
/// whole head. Its values have groups of 64 dims, or of the whole head if 64 does not divide it.
template <detail::FormatType Format, detail::LayoutType Layout = Tiled>
struct Store {
  static constexpr detail::Format format = Format::format;
  static constexpr detail::Layout layout = Layout::layout;
  static_assert(layout.tiled || !detail::format_info(format).is_compact(),
                "Compact4 and Compact3 need the Tiled layout");

  static detail::StoreSpec key_spec() { return spec<detail::Side::keys>(); }
  static detail::StoreSpec value_spec() { return spec<detail::Side::values>(); }

 private:
  template <detail::Side Side>
  static detail::StoreSpec spec() {
    constexpr unsigned arrangement = detail::only(detail::direct_arrangement(layout));
    return {format, layout,
            detail::find_kernels<*detail::find_format(format), detail::only(Side), arrangement>()};
  }
};

}  // namespace kvattn::inline KVATTN_ABI
