// Reads back through a view what is stored, dequantized.
#pragma once

#include <kvattn/view/cache_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline void read_store(const StoreView& store, const SequenceMap& sequence, Index first,
                       const Rows& to) {
  for (Index token = 0; token < to.tokens; ++token) {
    const Spot spot = sequence.at(first + token);
    for (Index head = 0; head < to.heads; ++head) {
      store.kernels->decode(store.geometry(), store.token_at(spot.slot, spot.token, head),
                            row_at(to, token, head));
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Fills [tokens][heads][dim] keys and values from a sequence, from position `first` on. Throws
/// ArgumentError.
inline void read(const CacheView& view, Index sequence, Index first, const Rows& keys,
                 const Rows& values) {
  detail::check_view(view);
  const detail::SequenceMap map = detail::find_sequence(view, sequence);
  const Index length = map.extent.length;
  detail::check_output_rows("keys", keys, keys.tokens, view.keys.heads, view.keys.geometry().dim);
  detail::check_output_rows("values", values, keys.tokens, view.keys.heads,
                            view.values.geometry().dim);
  if (first < 0 || first > length - keys.tokens) {
    detail::fail({"cannot read ", keys.tokens, " tokens from position ", first, "; sequence ",
                  sequence, " holds ", length});
  }
  detail::check_held(view, map, {first, first + keys.tokens});
  detail::read_store(view.keys, map, first, keys);
  detail::read_store(view.values, map, first, values);
}

}  // namespace kvattn::inline KVATTN_ABI
