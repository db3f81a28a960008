// Multi-head latent attention: values that are the first dims of the keys, and are stored once.
#pragma once

#include <kvattn/view/store_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

KVATTN_COLD inline void check_sharing(bool dim_innermost, Index key_dim, Index value_dim) {
  if (!dim_innermost) {
    fail({"values can be shared only with keys whose layout is an order that ends in axis 3"});
  }
  check_range("value_dim, for values that are shared with the keys,", value_dim, 1, key_dim);
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// For a view's values: the first `value_dim` dims of its `keys`, which must have the dim axis
/// innermost. Throws ArgumentError.
template <std::derived_from<detail::StoreView> View>
View shared_with_keys(View keys, Index value_dim) {
  if (keys.has_exact_tokens()) detail::refuse_sharing(*keys.info);
  detail::Geometry& geometry = keys.addressing.geometry;
  const bool dim_innermost = geometry.arrangement == detail::Arrangement::dim_innermost;
  detail::check_sharing(dim_innermost, geometry.dim, value_dim);
  // The kernels work on whole groups, and the dims past value_dim are dropped at the end. Without
  // scales, any number of dims makes a group.
  if (geometry.packing.scale_planes == 0) {
    geometry.group = geometry.columns = value_dim;
    geometry.group_stride = value_dim * geometry.column_stride;
  }
  geometry.groups = detail::ceil_div(value_dim, geometry.group);
  geometry.dim = geometry.groups * geometry.group;
  geometry.scale_rows = geometry.groups;
  keys.dims_of_keys = value_dim;
  return keys;
}

}  // namespace kvattn::inline KVATTN_ABI
