// A layer's shape and a batch's requests, which both caches and attention take.
#pragma once

#include <kvattn/core/bias.hpp>
#include <kvattn/core/overlap.hpp>

#include <concepts>
#include <initializer_list>
#include <span>

namespace kvattn {

/// The dimensions of one layer's keys and values.
struct Shape {
  Index heads = 0;  // KV heads; the number of query heads comes with the queries
  Index key_dim = 0;
  Index value_dim = 0;  // 0 means key_dim
};

/// The keys that each query reads, for sparse attention. What else hides a key still does. Only the
/// pages that have a selected, visible key need exist.
///
/// With a `block` of 16 or more, stored blocks of 16 tokens are read in place, or tiles of 64 in a
/// by-channel or compact store. With a smaller one, single keys are read in place if the store has
/// the dim innermost and direct kernels, and otherwise each is converted to float32.
struct Selection {
  /// [query][count], or [query][KV head][count] with `per_head`. They come in any order, a repeated
  /// one counts once, and -1 pads.
  std::span<const std::int32_t> entries = {};
  Index count = 0;
  Index block = 1;  // entry i stands for so many keys, from i * block
  bool per_head = false;
};

/// The work that a batch asks for on one sequence.
struct Request {
  Index sequence = 0;
  Index queries = 1;  // its share of the batch: tokens to append, or queries to answer

  // Only attention reads the rest.

  /// The first query's position. Defaults to length - queries; may be negative.
  std::optional<Index> position = {};
  Bias bias = {};
  /// Queries see only the keys at positions in [first_key, end_key).
  Index first_key = 0;
  std::optional<Index> end_key = {};
  /// Overrides `Options::causal`.
  std::optional<bool> causal = {};
  Weights weights = {};
  /// A tree of draft tokens: for each query, its parent among the earlier ones, or -1. A query then
  /// sees the keys before `position`, its ancestors and itself, whatever `causal` says.
  ///
  /// Node i is stored at `position` + i, and the other fields count those stored tokens. For
  /// windows, `keep_first` and ALiBi, a node stands at `position` plus its depth. In a by-channel
  /// or compact store, the nodes of a tree of up to 64 are all read in f16, so no branch changes
  /// another. The late nodes of a larger tree may read its early ones, and the last tokens before
  /// it, as codes.
  std::span<const Index> parents = {};
  Selection selection = {};
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

/// A read-only list parameter. It accepts a vector, an array, a span or values in braces.
template <class T>
class List : public std::span<const T> {
 public:
  template <std::convertible_to<std::span<const T>> Values>
  List(const Values& values) : std::span<const T>(values) {}
  List(std::initializer_list<T> values) : std::span<const T>(values.begin(), values.size()) {}
};

using Batch = List<Request>;

inline Shape resolved(Shape shape) {
  if (shape.value_dim == 0) shape.value_dim = shape.key_dim;
  check_range("shape.heads", shape.heads, 1);
  check_range("shape.key_dim", shape.key_dim, 1);
  check_range("shape.value_dim", shape.value_dim, 1);
  return shape;
}

/// Throws if two of the items have the same `sequence(item)`.
template <class T, class Sequence>
void check_distinct(const char* name, List<T> items, Sequence sequence) {
  const auto twice =
      find_repeat(std::ssize(items), [&](Index i) { return sequence(items[to_size(i)]); });
  if (twice) fail({name, " names sequence ", *twice, " twice; it may change each only once"});
}

/// The total of `queries` over the batch. Throws ArgumentError if a count is out of range.
inline Index count_rows(Batch batch) {
  Index total = 0;
  for (const Request& request : batch) {
    check_range("the number of rows in a request", request.queries, 0);
    total += request.queries;
    check_range("the number of rows in the batch", total, 0);
  }
  return total;
}

/// As `count_rows`, and also throws if the batch names a sequence twice.
inline Index count_appended_rows(Batch batch) {
  check_distinct("the batch", batch, [](const Request& request) { return request.sequence; });
  return count_rows(batch);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
