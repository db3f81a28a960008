// Views of a store that lies in the caller's own memory.
#pragma once

#include <kvattn/view/guard.hpp>
#include <kvattn/view/shared_with_keys.hpp>

#include <optional>
#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// Strides as an argument: four numbers in braces, or `{}` for a packed array.
struct OptionalAxes : std::optional<Axes> {
  OptionalAxes() = default;
  OptionalAxes(const Axes& axes) : std::optional<Axes>(axes) {}
  OptionalAxes(Index a, Index b, Index c, Index d) : std::optional<Axes>(Axes{a, b, c, d}) {}
};

/// Whether a pointer to T may point to cells of that format: T is void, a byte, that very type, or
/// an engine's own type of the same size.
template <class T>
constexpr bool may_hold(const FormatInfo& info) {
  if constexpr (std::is_void_v<T>) {
    return true;
  } else if constexpr (Element<std::remove_cv_t<T>>) {
    return precision_of<std::remove_cv_t<T>> == info.precision;
  } else {
    return sizeof(T) == 1 || sizeof(T) == info.packing.cell_bytes();
  }
}

/// A pointer to halves as an argument.
struct HalfPointer {
  const void* data = nullptr;
  bool is_const = false;

  HalfPointer() = default;
  HalfPointer(std::nullptr_t) {}
  template <class T>
  HalfPointer(T* halves) : data(halves), is_const(std::is_const_v<T>) {
    static_assert(may_hold<T>(info_of<F16Traits>), "scales and offsets are f16");
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// The f16 scales and offsets of an integer format. Each is an array like the codes, with groups
/// in place of dims.
struct Scales {
  detail::HalfPointer scales = {};
  detail::HalfPointer offsets = {};   // for U8 and U4
  detail::OptionalAxes strides = {};  // in halves, for both; packed if left out
};

}  // namespace kvattn::inline KVATTN_ABI

namespace kvattn::detail::inline KVATTN_ABI {

/// Byte strides by axis, from those that the caller listed, or else for a packed array.
inline Axes byte_strides(const Layout& layout, const Axes& lengths, Index size,
                         const std::optional<Axes>& listed) {
  Axes strides{};
  Index packed = size;
  Index reach = size;
  for (std::size_t i = 4; i-- > 0;) {
    const std::size_t axis = layout.order[i];
    if (listed) check_range("a stride of the view", (*listed)[i], 0);
    strides[axis] = listed ? checked_product((*listed)[i], size) : packed;
    packed = checked_product(strides[axis], lengths[axis]);
    reach += checked_product(strides[axis], greater(0, lengths[axis] - 1));
  }
  addressable(reach);
  return strides;
}

inline std::byte* plane_start(const char* name, const void* data, bool needed, Index tokens,
                              const char* format) {
  if (needed ? data == nullptr && tokens > 0 : data != nullptr) {
    fail({"the view's ", name, needed ? " are null; " : " are given; ", format,
          needed ? " needs them" : " has none"});
  }
  return static_cast<std::byte*>(const_cast<void*>(data));
}

inline bool overlaps(const Axes& strides, const Axes& lengths) {
  const auto axis = [&](std::size_t i) { return StridedAxis{strides[i], lengths[i]}; };
  return !are_disjoint({axis(0), axis(1), axis(2), axis(3)});
}

inline WritableStoreView view_external(Format format, const Kernels* kernels, const Layout& layout,
                                       const void* data, const Axes& listed_lengths,
                                       const std::optional<Axes>& strides, const Scales& scales) {
  const FormatInfo& info = format_info(format);
  const Packing& packing = info.packing;
  Axes lengths{};  // by axis
  for (std::size_t i = 0; i < 4; ++i) lengths[layout.order[i]] = listed_lengths[i];
  const Index dim = lengths[dim_axis];
  check_range("the view's number of slots", lengths[slot_axis], 1);
  check_range("the view's number of tokens", lengths[token_axis], 0);
  check_range("the view's number of heads", lengths[head_axis], 1);
  check_range("the view's head size", dim, 1);
  const Index group = group_size("the view's codes", format, Side::keys, dim);

  lengths[dim_axis] = dim / packing.per_cell();
  const Axes cells = byte_strides(layout, lengths, packing.cell_bytes(), strides);
  Addressing addressing = address_cells(head_geometry(packing, dim, group), cells);
  const char* flaw = overlaps(cells, lengths) ? "strides that overlap" : nullptr;
  lengths[dim_axis] = dim / group;
  Axes steps{};
  if (packing.scale_planes > 0) {
    steps = byte_strides(layout, lengths, scale_bytes, scales.strides);
    if (overlaps(steps, lengths)) flaw = "scales whose strides overlap";
    if (scales.scales.is_const || scales.offsets.is_const) flaw = "const scales or offsets";
  }
  addressing.scales = {steps[slot_axis], block_tokens * steps[token_axis], steps[head_axis]};
  addressing.geometry.scale_token_stride = steps[token_axis];
  addressing.geometry.scale_group_stride = steps[dim_axis];

  const Index tokens = lengths[token_axis];
  Planes planes = {
      plane_start("data", data, true, tokens, info.name),
      plane_start("scales", scales.scales.data, packing.scale_planes > 0, tokens, info.name),
      plane_start("offsets", scales.offsets.data, packing.scale_planes > 1, tokens, info.name)};
  if (planes.scales == nullptr) planes.scales = planes.codes;
  if (planes.offsets == nullptr) planes.offsets = planes.scales;
  const StoreView store{.info = &info,
                        .kernels = kernels,
                        .planes = planes,
                        .addressing = addressing,
                        .slots = lengths[slot_axis],
                        .tokens = tokens,
                        .heads = lengths[head_axis],
                        .guard = &caller_memory_guard};
  return {store, flaw};
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Views an array of keys or values. `AxisOrder` says which axis each of the `lengths` and
/// `strides` stands for; the strides alone say how memory lies. They count elements, or bytes for
/// 4-bit codes, which have one byte for each two dims. A `Store` may stand for both the format and
/// the order. Unless `data` is const the view is writable. Throws ArgumentError.
///
/// With 4 bits, byte j of a group of G holds dim j in its low bits, and dim j + G / 2 in its high
/// bits. S4 stores the code plus 8. Scales of U8 and U4 must not be negative.
///
/// Strides that are a multiple of 1,024 bytes cause conflict misses in the CPU's caches. A
/// `DenseCache` adds 64 bytes to such strides from 2,048 bytes up, and keeps each block's scales
/// together, so it is often faster than packed arrays in the same order.
template <detail::FormatType Format, detail::LayoutType AxisOrder = Format, class Data>
auto store_view(Data* data, const Axes& lengths, const detail::OptionalAxes& strides = {},
                const Scales& scales = {}) {
  using namespace detail;
  constexpr const FormatInfo& info = format_info(Format::format);
  static_assert(!AxisOrder::layout.tiled, "the caller's memory takes an Order, not Tiled");
  static_assert(info.exact.size() == 0,
                "a format with f16 tokens, such as ByChannel or Compact4, needs a cache");
  static_assert(may_hold<Data>(info), "the data's type is not the format's; void* overrules that");
  const auto* kernels =
      find_kernels<*find_format(Format::format), every, ~only(Arrangement::tiled)>();
  using View = std::conditional_t<std::is_const_v<Data>, StoreView, WritableStoreView>;
  return View{
      view_external(Format::format, kernels, AxisOrder::layout, data, lengths, strides, scales)};
}

/// The same for floats whose type is chosen at run time: f32, f16 or bf16.
template <detail::LayoutType AxisOrder, class Data>
requires std::is_void_v<Data>
auto store_view(Data* data, Precision precision, const Axes& lengths,
                const detail::OptionalAxes& strides = {}) {
  if (!detail::is_element(precision)) {
    detail::fail({"the view's precision is quantized; name its format as a template argument"});
  }
  if (precision == Precision::f32) return store_view<F32, AxisOrder>(data, lengths, strides);
  if (precision == Precision::f16) return store_view<F16, AxisOrder>(data, lengths, strides);
  return store_view<BF16, AxisOrder>(data, lengths, strides);
}

}  // namespace kvattn::inline KVATTN_ABI
