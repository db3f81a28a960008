#include "arguments.hpp"

namespace kvattn::c {
namespace {

Bias to_bias(const kvattn_tensor* pointer, Index first_key) {
  const char* const name = "a request's bias";
  const kvattn_tensor& given = checked(name, pointer);
  const bool boolean = given.type == KVATTN_BOOL;
  check_range("the number of items in a bias", given.items, 0, 1);
  const Rows item = boolean ? to_item(name, given, Precision::f32) : to_item(name, given);
  const BiasStrides strides{item.token_stride, item.head_stride, item.dim_stride};
  const Bias all =
      boolean ? bias<bool>(item.data, item.tokens, item.heads, item.dim, strides)
              : bias(item.data, item.precision, item.tokens, item.heads, item.dim, strides);
  return all.starting_at(first_key);
}

Request to_request(const kvattn_request& given) {
  Request request{
      .sequence = given.sequence, .queries = given.queries, .first_key = given.first_key};
  if (given.bias != nullptr) request.bias = to_bias(given.bias, given.bias_first_key);
  request.parents = optional_array("parents", given.parents, given.queries);
  return request;
}

}  // namespace

std::vector<Request> to_batch(const kvattn_request* requests, Index count) {
  return convert_all("requests", requests, count, to_request);
}

}  // namespace kvattn::c
