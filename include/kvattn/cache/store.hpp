// A store's format and layout, as a type and as a run-time value.
#pragma once

#include <kvattn/view/placed_store.hpp>

namespace kvattn {

/// In place of the values' store, for MLA: they are the first `value_dim` dims of the keys.
struct SharedWithKeys {};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
concept StoreType = std::same_as<decltype(T::key_spec()), StoreSpec>;

template <class T>
concept ValueStoreType = StoreType<T> || std::same_as<T, SharedWithKeys>;

template <StoreType Keys, ValueStoreType Values>
StoreSpec value_spec() {
  if constexpr (StoreType<Values>) {
    static_assert(!is_by_channel(Values::format),
                  "ByChannel is for keys; name the values' store too, such as Store<U4<32>>");
    return Values::value_spec();
  } else {
    static_assert(
        is_dim_innermost(Keys::layout),
        "SharedWithKeys needs keys in an Order that ends in 3, such as Order<0, 2, 1, 3>");
    static_assert(!is_by_channel(Keys::format), "SharedWithKeys cannot have ByChannel keys");
    StoreSpec spec = Keys::value_spec();
    spec.shared = true;
    return spec;
  }
}

/// For a precision that is chosen at run time. Calling it compiles the kernels of all of them;
/// `Deferred`, which is void, sees to it that merely including it does not.
template <class Deferred, int P = 0>
const Kernels* any_kernels(Precision precision) {
  if constexpr (P + 1 < std::ssize(precision_table)) {
    if (precision != Precision{P}) return any_kernels<Deferred, P + 1>(precision);
  }
  return find_kernels<Precision{P}>();
}

/// Null unless the format is by channel.
template <class Deferred, Precision Narrow = Precision::u4, Precision Wide = Precision::u8>
const ChannelKernels* any_channel_kernels(Format format) {
  if (!is_by_channel(format)) return nullptr;
  return format.precision == Narrow ? find_channel_kernels<Narrow>() : find_channel_kernels<Wide>();
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// How keys, or values, are kept: `Store<U8<32>, Order<0, 2, 1, 3>>`.
template <detail::FormatType Format, detail::LayoutType Layout = Tiled>
struct Store {
  static constexpr detail::Format format = Format::format;
  static constexpr detail::Layout layout = Layout::layout;

  static detail::StoreSpec key_spec() { return spec<detail::Side::keys>(); }
  static detail::StoreSpec value_spec() { return spec<detail::Side::values>(); }

 private:
  template <detail::Side Side>
  static detail::StoreSpec spec() {
    constexpr unsigned arrangement = detail::only(detail::direct_arrangement(layout));
    detail::StoreSpec result{
        format, layout, detail::find_kernels<format.precision, detail::only(Side), arrangement>()};
    if constexpr (detail::is_by_channel(format)) {
      result.channels = detail::find_channel_kernels<format.precision>();
    }
    return result;
  }
};

}  // namespace kvattn::inline KVATTN_ABI
