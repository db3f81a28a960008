// A request whose fields have been checked, with its defaults filled in.
#pragma once

#include <kvattn/attention/recipe.hpp>
#include <kvattn/attention/selection.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct CheckedRequest {
  SequenceMap sequence;
  Index queries;
  Index first_query;  // in the batch
  Visibility visibility = {};
  Bias bias = {};  // with a stride of zero where it broadcasts
  Weights weights = {};
  Selection selection = {};
  Range due = {0, queries};  // the queries to answer now: all, unless a step goes in rounds
  /// If set, the position of the first query's own token. Each query then reads in f16 the tokens
  /// that it would in decoding.
  std::optional<Index> own_token = {};
  Index most_keys_seen = largest_size;  // keys are read as of this length at most
  const Recipe* recipe = nullptr;       // for the queries that are due, once they are scheduled
  bool may_sample = false;              // whether they sample, given enough keys

  /// The length as of which a query reads the sequence.
  Index length_seen_by(Index query) const {
    if (!own_token) return largest_size;
    const Index own = *own_token + visibility.query_place(query) - visibility.position;
    return greater(0, lesser(own + 1, sequence.extent.length));
  }

  /// How many of the queries that are due may read the same tiles.
  Index queries_together() const { return has_selection() ? 1 : due.size(); }

  /// The end of the successive queries, from `first` on, that read the same tiles.
  Index end_of_alike(Index first) const {
    if (has_selection()) return first + 1;
    if (!own_token) return due.end;
    const Index tiles = length_seen_by(first) / tile_tokens;
    Index end = first + 1;
    while (end < due.end && length_seen_by(end) / tile_tokens == tiles) ++end;
    return end;
  }

  bool has_selection() const { return selection.count > 0; }
  /// Whether its tiles are made of tokens that need not follow one another.
  bool gathers_tiles() const { return has_selection() || sequence.list != nullptr; }
  /// Whether its tiles may have single tokens that lie anywhere.
  bool has_listed_tiles() const { return is_listed(selection) || sequence.list != nullptr; }
  bool has_weights() const { return !weights.heads.empty(); }
  bool has_bias() const { return bias.array.data != nullptr; }
};

/// `visible` reaches from the first key that any query sees to the last.
KVATTN_COLD inline Bias checked_bias(Bias bias, Index queries, Index heads, Range visible) {
  ConstRows& array = bias.array;
  check_range("bias.first_key", bias.first_key, 0);
  if (array.data == nullptr && array.dim != 0) fail({"the bias is null; it must point to memory"});
  if ((array.tokens != 1 && array.tokens != queries) ||
      (array.heads != 1 && array.heads != heads)) {
    fail({"the bias is for ", array.tokens, " queries and ", array.heads, " heads; it must be for ",
          queries, " or 1, and ", heads, " or 1"});
  }
  if (array.dim != 1 && !visible.empty() && array.dim < visible.end - bias.first_key) {
    fail({"the bias has ", array.dim, " keys from key ", bias.first_key, "; it must have 1, or ",
          visible.end - bias.first_key, " to reach the last visible one"});
  }
  if (!is_element(array.precision)) fail({"the bias holds integers; make it with bias()"});
  if (array.tokens == 1) array.token_stride = 0;
  if (array.heads == 1) array.head_stride = 0;
  if (array.dim == 1) array.dim_stride = 0;
  return bias;
}

KVATTN_COLD inline void check_weights(const Weights& weights, Index queries, Index heads,
                                      Range visible) {
  if (weights.heads.empty()) fail({"weights.heads is empty; name the query heads that you want"});
  for (const Index head : weights.heads) check_range("a head in weights.heads", head, 0, heads - 1);
  const auto twice =
      find_repeat(std::ssize(weights.heads), [&](Index i) { return weights.heads[to_size(i)]; });
  if (twice) fail({"weights.heads has head ", *twice, " twice; name each once"});
  check_range("weights.keys", weights.keys, 0);
  check_range("weights.first_key", weights.first_key, 0);
  if (!visible.empty() &&
      (weights.first_key > visible.first || weights.first_key + weights.keys < visible.end)) {
    fail({"the weights have ", weights.keys, " keys from key ", weights.first_key,
          "; they must cover the visible ones, ", visible.first, " to ", visible.end - 1});
  }
  const Index rows = checked_product(queries, std::ssize(weights.heads));
  check_range("the size of weights.data", std::ssize(weights.data),
              checked_product(rows, weights.keys));
}

/// Threads would race for an array that two requests wrote to.
KVATTN_NOINLINE inline void check_weights_apart(Batch batch) {
  const auto both = find_overlap(std::ssize(batch), [&](Index i) {
    const Request& request = batch[to_size(i)];
    const Weights& weights = request.weights;
    const Index first = address_of(weights.data.data());
    const Index floats = request.queries * std::ssize(weights.heads) * weights.keys;
    return Claim{first, first + floats * Index{sizeof(float)} - 1, i};
  });
  if (!both) return;
  fail({"the weights of requests ", both->earlier, " and ", both->later,
        " overlap; each needs memory of its own"});
}

/// `visibility` has what the options say, and the request's tree; `heads` are query heads.
inline CheckedRequest check_request(const CacheView& view, const Request& request,
                                    const SequenceMap& sequence, Index first_query, Index heads,
                                    Visibility visibility, bool causal) {
  CheckedRequest checked{sequence, request.queries, first_query};
  const Index length = checked.sequence.extent.length;
  if (request.causal.value_or(causal) || visibility.is_tree()) {
    visibility.lookahead = 0;
    if (!request.position && request.queries > length) {
      fail({"sequence ", request.sequence, " has ", length, " tokens for ", request.queries,
            " causal queries; append the queries' own tokens first",
            visibility.is_tree() ? "" : ", or set causal to false"});
    }
  }
  if (request.position) check_range("position", *request.position, -largest_size);
  if (request.first_key != 0) check_range("first_key", request.first_key, 0);
  if (request.end_key) check_range("end_key", *request.end_key, request.first_key, INT64_MAX);
  visibility.position = request.position.value_or(length - request.queries);
  visibility.keys = {request.first_key, lesser(length, request.end_key.value_or(length))};
  checked.visibility = visibility;
  if (request.queries == 0) return checked;

  const VisibleKeys visible = visibility.to_any({0, request.queries});
  const Selection& selection = request.selection;
  if (selection.count != 0 || !selection.entries.empty() || selection.block != 1 ||
      selection.per_head) {
    checked.selection =
        checked_selection(selection, view, checked.sequence, request.queries, visibility);
  } else {
    if (!visible.kept.empty()) check_held(view, checked.sequence, visible.kept);
    check_held(view, checked.sequence, visible.recent);
  }
  if (request.bias.array.data != nullptr || request.bias.array.heads != 0) {
    checked.bias = checked_bias(request.bias, request.queries, heads, visible.hull());
  }
  if (!request.weights.heads.empty() || !request.weights.data.empty()) {
    check_weights(request.weights, request.queries, heads, visible.hull());
    checked.weights = request.weights;
  }
  return checked;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
