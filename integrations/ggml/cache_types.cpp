#include "cache_types.hpp"

#include <kvattn/interop/ggml.hpp>

#include <algorithm>

namespace kvattn::ggml {
namespace {

using detail::GgmlUnpackers;
using detail::StoreView;

StoreView view_as_it_is(const ggml_tensor& tensor, const CacheType&) {
  return detail::GgmlTensor("cache", &tensor).store();
}

StoreView view_q4_1(const ggml_tensor& tensor, const CacheType& type) {
  return detail::GgmlTensor("cache", &tensor).block_store<U4<32>>(type.bytes, 4);
}

template <class Format, detail::Unpacker GgmlUnpackers::*Unpacker>
StoreView view_unpacked(const ggml_tensor& tensor, const CacheType& type) {
  StoreView view = detail::GgmlTensor("cache", &tensor).block_store<Format>(type.bytes, 0);
  view.unpacker = &(detail::dispatched_kernels().ggml->*Unpacker);
  return view;
}

/// As `Guard::find`, for f8_e4m3. Its NaN has all bits set but the sign.
std::uint64_t find_nans(const StoreView& store, const detail::Tile& tile) {
  std::uint64_t bad = 0;
  for (Index t = 0; t < tile.tokens; ++t) {
    if (detail::scan_floats(tile.token(t).codes, {1, store.geometry().dim}, 1, 0x7f).not_finite) {
      bad |= std::uint64_t{1} << t;
    }
  }
  return bad;
}

StoreView view_f8_e4m3(const ggml_tensor& tensor, const CacheType&) {
  detail::check_range("the head size, in f8_e4m3,", tensor.ne[0], 16);
  // Viewed as halves, and then given the strides of its bytes.
  StoreView view =
      store_view<F16, Order<0, 2, 1, 3>>(static_cast<const void*>(tensor.data),
                                         {tensor.ne[3], tensor.ne[2], tensor.ne[1], tensor.ne[0]});
  const auto stride = [&](int axis) { return static_cast<Index>(tensor.nb[axis]); };
  view.addressing =
      detail::address_cells(view.geometry(), {stride(3), stride(1), stride(2), stride(0)});
  view.addressing.geometry.arrangement = detail::Arrangement::dim_innermost;
  view.unpacker = &detail::dispatched_kernels().ggml->f8_e4m3;
  static constexpr detail::Guard guard{find_nans, nullptr};
  view.guard = &guard;
  return view;
}

constexpr CacheType cache_types[] = {
    {"f16", 1, 2, view_as_it_is},
    {"q8_0", 32, 34, view_as_it_is},
    {"q4_0", 32, 18, view_as_it_is},
    {"f32", 1, 4, view_as_it_is},
    {"bf16", 1, 2, view_as_it_is},
    {"q4_1", 32, 20, view_q4_1},
    {"q5_0", 32, 22, view_unpacked<S8<32>, &GgmlUnpackers::q5_0>},
    {"q5_1", 32, 24, view_unpacked<U8<32>, &GgmlUnpackers::q5_1>},
    {"iq4_nl", 32, 18, view_unpacked<S8<32>, &GgmlUnpackers::iq4_nl>},
    {"f8_e4m3", 1, 1, view_f8_e4m3}};

}  // namespace

const CacheType* CacheType::of(const Host& host, const ggml_tensor& tensor) {
  const auto* const type = std::ranges::find(
      cache_types, std::string_view(host.type_name(tensor.type)), &CacheType::name);
  const bool is_known = type != std::end(cache_types) &&
                        host.row_size(tensor.type, type->values) == detail::to_size(type->bytes);
  return is_known ? type : nullptr;
}

}  // namespace kvattn::ggml
