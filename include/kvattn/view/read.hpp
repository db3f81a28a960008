// Reads back through a view what is stored, dequantized.
#pragma once

#include <kvattn/view/runs.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline void read_store(const StoreView& store, const SequenceMap& sequence, Index first,
                       const Rows& to) {
  const simd::DefaultFloatMode mode;
  const Runs runs(store, sequence);
  Buffer<float> whole;  // for values that are shared with the keys, and end within a group
  if (to.dim < store.geometry().dim) whole.zero(padded_dim(store.geometry().dim));
  for (Index token = 0; token < to.tokens; ++token) {
    for (Index head = 0; head < to.heads; ++head) {
      const Row row = row_at(to, token, head);
      runs.read(first + token, head, whole.size() > 0 ? float_row(whole.data()) : row);
      const float one = 1;
      if (whole.size() > 0) kernels().store_rows(whole.data(), 0, to.dim, &one, as_list(row));
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Fills [tokens][heads][dim] keys and values from a sequence, from position `first` on. The values
/// may be left out. Throws ArgumentError.
inline void read(const CacheView& view, Index sequence, Index first, const Rows& keys,
                 const Rows& values = {}) {
  detail::check_view(view);
  const detail::SequenceMap map = detail::find_sequence(view, sequence);
  const Index length = map.extent.length;
  detail::check_output_rows("keys", keys, keys.tokens, view.keys.heads, view.keys.geometry().dim);
  const bool with_values = !detail::is_left_out(values);
  detail::check_has_values(view, values);
  const Index dim = view.values.dim();
  if (with_values) detail::check_output_rows("values", values, keys.tokens, keys.heads, dim);
  if (first < 0 || first > length - keys.tokens) {
    detail::fail({"cannot read ", keys.tokens, " tokens from position ", first, "; sequence ",
                  sequence, " holds ", length});
  }
  detail::check_held(view, map, {first, first + keys.tokens});
  detail::read_store(view.keys, map, first, keys);
  if (with_values) detail::read_store(view.values, map, first, values);
}

}  // namespace kvattn::inline KVATTN_ABI
