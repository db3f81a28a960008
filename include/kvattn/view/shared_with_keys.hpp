// Values without memory of their own: the first dims of the keys, as in multi-head latent
// attention, or none at all, as for an indexer.
#pragma once

#include <kvattn/view/store_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

KVATTN_COLD inline void check_sharing(bool dim_innermost, Index key_dim, Index value_dim) {
  if (!dim_innermost) {
    fail({"values can be shared only with keys whose layout is an order that ends in axis 3"});
  }
  check_range("value_dim, for values that are shared with the keys,", value_dim, 1, key_dim);
}

inline void check_index_keys(const FormatInfo& keys) {
  if (keys.exact.size() == 0) return;
  fail({"index keys, which have no values, cannot be ",
        keys.by_channel() ? "by channel" : keys.name,
        "; they must be floats, or integers with a scale for each token"});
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

/// For the values of a view that has only `keys`. Throws ArgumentError.
template <std::derived_from<detail::StoreView> View>
View no_values(View keys) {
  detail::check_index_keys(*keys.info);
  keys.dims_of_keys = 0;
  keys.guard = nullptr;
  return keys;
}

}  // namespace kvattn::inline KVATTN_ABI
