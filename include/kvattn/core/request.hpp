// A model's shape and a batch's requests: what caches and attention both speak of.
#pragma once

#include <kvattn/core/error.hpp>

#include <concepts>
#include <initializer_list>
#include <span>

namespace kvattn {

/// One layer's keys and values.
struct Shape {
  Index heads = 0;  // KV heads; the number of query heads comes with the queries
  Index key_dim = 0;
  Index value_dim = 0;  // 0 means key_dim
};

/// One sequence's share of a batch.
struct Request {
  Index sequence = 0;
  Index queries = 1;  // its rows in the batch: tokens to append, or queries to answer
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

/// A batch as an argument: a vector, an array, a span or a braced list of requests.
class Batch : public std::span<const Request> {
 public:
  template <std::convertible_to<std::span<const Request>> Range>
  Batch(const Range& requests) : std::span<const Request>(requests) {}
  Batch(std::initializer_list<Request> requests)
      : std::span<const Request>(requests.begin(), requests.size()) {}
};

inline Shape resolved(Shape shape) {
  if (shape.value_dim == 0) shape.value_dim = shape.key_dim;
  check_range("shape.heads", shape.heads, 1);
  check_range("shape.key_dim", shape.key_dim, 1);
  check_range("shape.value_dim", shape.value_dim, 1);
  return shape;
}

/// Appends take one request for each sequence.
inline void check_distinct(Batch batch) {
  Index highest = -1;
  for (const Request& request : batch) {
    // A batch in rising order needs no search.
    for (const Request* other = batch.data(); request.sequence <= highest && other != &request;
         ++other) {
      if (other->sequence == request.sequence) {
        fail({"the batch names sequence ", request.sequence,
              " twice; an append takes one request for each sequence"});
      }
    }
    highest = greater(highest, request.sequence);
  }
}

/// The rows of all requests together.
inline Index count_rows(Batch batch) {
  Index total = 0;
  for (const Request& request : batch) {
    check_range("the number of rows in a request", request.queries, 0);
    total += request.queries;
    check_range("the number of rows in the batch", total, 0);
  }
  return total;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
