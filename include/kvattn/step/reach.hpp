// How far into a step's new tokens a query sees, and so how many must be stored before it attends.
#pragma once

#include <kvattn/attention/tile_bias.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Many engines mask with a large finite number. A key whose bias is this far below another's has a
/// weight of exactly zero.
inline constexpr float masking_gap = 9000;

inline float bias_at(const Bias& bias, std::byte* row, Index key) {
  float value[1 + most_lanes] = {};
  load_bias(bias, row, {key, key + 1}, value);
  return value[0];
}

inline bool is_masked(float bias, float limit) { return is_minus_infinity(bias) || bias <= limit; }

/// A key counts as masked if its bias is `masking_gap` below that of the query's own key. This is
/// the limit for a query whose own key is masked too, as padding's is. If every query's own key has
/// so low a bias, then that bias is no mask, and only a far lower one is. The first query's own
/// token is at `own_token`.
inline float masking_without_own_key(const CheckedRequest& request, Index own_token) {
  const Index end = request.visibility.to_any({0, request.queries}).hull().end;
  for (Index query = 0; query < lesser(request.queries, end - own_token); ++query) {
    const float own = bias_at(request.bias, bias_row(request.bias, query, 0), own_token + query);
    if (!is_masked(own, -masking_gap)) return -masking_gap;
  }
  return -1e30F;
}

/// The end of the last of some `keys` that a row of the bias does not mask, or else their first.
inline Index end_of_unmasked(const Bias& bias, std::byte* row, Range keys, Index own_key,
                             float otherwise) {
  const float own = own_key < keys.end ? bias_at(bias, row, own_key) : 0;
  const float masking = is_masked(own, -masking_gap) ? otherwise : own - masking_gap;
  float values[tile_tokens + most_lanes];
  for (Index end = keys.end; end > keys.first;) {
    const Range some = keys.within({end - tile_tokens, end});
    std::memset(values, 0, sizeof values);
    load_bias(bias, row, some, values);
    for (; end > some.first; --end) {
      if (!is_masked(values[end - 1 - some.first], masking)) return end;
    }
  }
  return keys.first;
}

/// The end of the last key that a query sees, or `stored` if that is more. The view has so many KV
/// `heads`, and `masking` is from `masking_without_own_key`.
inline Index reach_of(const CheckedRequest& request, Index query, Index stored, Index heads,
                      float masking) {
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
    stored = end_of_unmasked(bias, bias_row(bias, query, head), {stored, end},
                             *request.own_token + query, masking);
  }
  return stored;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
