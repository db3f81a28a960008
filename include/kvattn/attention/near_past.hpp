// Lets each query read its *near past*, the tokens just before it, in f16, as it would in decoding.
//
// The tile at which reading passes from the codes to the f16 tail depends on the sequence's length.
// A request's early queries stand at lesser lengths than its last, so they read further back in the
// tail. For that, the tail holds one tile more than decoding reads. A job ends wherever its queries
// would read different tiles from the tail.
#pragma once

#include <kvattn/attention/checked_request.hpp>
#include <kvattn/view/runs.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline Index longest_lag(const CacheView& view) {
  return greater(view.keys.info->exact.lag, view.values.info->exact.lag);
}

/// For a view with tails, and a request whose first query has the token at `own_token`.
inline void read_as_in_decoding(const CacheView& view, CheckedRequest& request, Index own_token) {
  request.own_token = own_token;
  // The scales of a tile that holds nodes depend on all branches, so its codes are never read.
  if (request.visibility.is_tree() && view.keys.has_pins) {
    request.most_keys_seen = own_token + view.keys.info->exact.lag;
  }
}

/// Throws if a query of a causal request sees tokens that have left the tail too soon for it.
inline void check_near_past(const StoreView& store, const CheckedRequest& request,
                            const CacheView& view) {
  const ExactTokens& exact = store.info->exact;
  if (exact.lag == 0) return;
  const Visibility& visibility = request.visibility;
  const Index held = tail_start(exact, request.sequence.extent.length);
  const Index wanted = round_down(request.length_seen_by(0), tile_tokens) - exact.lag;
  const Range lost{greater(wanted, exact.head), held};
  const Index early =
      visibility.is_tree() ? request.queries : held + exact.lag - 1 - visibility.position;
  if (lost.empty() || early <= 0) return;
  const VisibleKeys visible = visibility.to_any({0, lesser(early, request.queries)});
  if (visible.kept.within(lost).empty() && visible.recent.within(lost).empty()) return;
  fail({"queries from position ", visibility.position, " of sequence ", request.sequence.id,
        " would see their nearest tokens as codes, because its ",
        name_exact_store(*view.keys.info, *view.values.info), " are f16 only from ", held,
        " on; take the step with append_and_attend, or set options.accept_coded_past"});
}

/// For a call of `attend` on a view with tails. 8-bit codes are close enough to f16, so only a
/// tree needs anything for those, and they are never refused.
KVATTN_NOINLINE inline void choose_near_past(const CacheView& view, CheckedRequest& request) {
  if (request.queries == 0 || (longest_lag(view) == 0 && !request.visibility.is_tree())) return;
  read_as_in_decoding(view, request, request.visibility.position);
  if (view.keys.info->packing.bits == 8) return;
  check_near_past(view.keys, request, view);
  check_near_past(view.values, request, view);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
