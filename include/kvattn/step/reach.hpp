// How far into a step's new tokens a query sees, and so how many must be stored before it attends.
#pragma once

#include <kvattn/attention/tile_bias.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The bias at or below which a key counts as masked, for a query whose own key has the bias `own`.
/// Many engines mask with a large finite number, under which a key's weight is exactly zero.
inline float masking_bias(const Bias& bias, float own) {
  const bool is_half = !bias.boolean && bias.array.precision == Precision::f16;
  const float lowest = is_half ? -F16Traits::largest : -1e30F;
  return is_minus_infinity(own) || own - 9000 < lowest ? lowest : own - 9000;
}

/// The end of the last of some `keys` that a row of the bias does not mask, or else their first.
inline Index end_of_unmasked(const Bias& bias, std::byte* row, Range keys, Index own_key) {
  float values[tile_tokens + most_lanes] = {};
  if (own_key < keys.end) load_bias(bias, row, {own_key, own_key + 1}, values);
  const float masking = masking_bias(bias, values[0]);
  for (Index end = keys.end; end > keys.first;) {
    const Range some = keys.within({end - tile_tokens, end});
    std::memset(values, 0, sizeof values);
    load_bias(bias, row, some, values);
    for (; end > some.first; --end) {
      const float value = values[end - 1 - some.first];
      if (!is_minus_infinity(value) && !(value <= masking)) return end;
    }
  }
  return keys.first;
}

/// The end of the last key that a query sees, or `stored` if that is more. The query's own token is
/// at `own_key`, and the view has so many KV `heads`.
inline Index reach_of(const CheckedRequest& request, Index query, Index own_key, Index stored,
                      Index heads) {
  const VisibleKeys visible = request.visibility.to_any({query, query + 1});
  Index end = visible.empty() ? 0 : visible.hull().end;
  if (end > stored && request.has_selection()) {
    Index last = -1;
    for (Index head = 0; head < (request.selection.per_head ? heads : 1); ++head) {
      for (const Index entry : entries_of(request.selection, query, head, heads)) {
        last = greater(last, entry);
      }
    }
    end = lesser(end, (last + 1) * request.selection.block);
  }
  if (end <= stored || !request.has_bias()) return greater(end, stored);
  const Bias& bias = request.bias;
  for (Index head = 0; head < bias.array.heads; ++head) {
    stored = end_of_unmasked(bias, bias_row(bias, query, head), {stored, end}, own_key);
  }
  return stored;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
