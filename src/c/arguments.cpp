#include "arguments.hpp"

namespace kvattn::c {
namespace {

Precision to_precision(const char* name, std::int32_t type) {
  switch (type) {
    case KVATTN_F32: return Precision::f32;
    case KVATTN_F16: return Precision::f16;
    case KVATTN_BF16: return Precision::bf16;
    default:
      fail({"the type of ", name, " is ", type,
            "; it must be KVATTN_F32, KVATTN_F16 or KVATTN_BF16, or for a bias KVATTN_BOOL"});
  }
}

/// Fills in the strides, and checks that no element's offset overflows.
Tensor lay_out(const char* name, const kvattn_tensor& given, Precision precision) {
  Index packed = 1;
  const auto stride_of = [&](Index stride, Index extent) {
    if (stride == 0) stride = packed;
    if (extent < 0 || detail::multiply_overflows(stride, detail::greater(extent, 1), packed) ||
        packed > detail::largest_size || packed < -detail::largest_size) {
      fail({"an axis of ", name, " has the extent ", extent, " and the stride ", stride,
            "; the extent must be 0 or more, and their product within any address space"});
    }
    return stride;
  };
  const Index items = given.items == 0 ? 1 : given.items;
  const Index dim = stride_of(given.dim_stride, given.dim);
  const Index head = stride_of(given.head_stride, given.heads);
  const Index token = stride_of(given.token_stride, given.tokens);
  // In whatever order the other axes lie, packed items are as far apart as one is large.
  packed = std::max({dim * given.dim, head * given.heads, packed});
  return {{{given.data, precision, given.tokens, given.heads, given.dim, token, head, dim}},
          items,
          stride_of(given.item_stride, items)};
}

Bias to_bias(const kvattn_tensor* pointer, Index first_key) {
  const char* const name = "a request's bias";
  const kvattn_tensor& given = checked(name, pointer);
  const bool boolean = given.type == KVATTN_BOOL;
  const Tensor tensor =
      lay_out(name, given, boolean ? Precision::f32 : to_precision(name, given.type));
  check_range("the number of items in a bias", tensor.items, 1, 1);
  const Rows& item = tensor.item;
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
  if (given.parents != nullptr) request.parents = array_of("parents", given.parents, given.queries);
  return request;
}

Arithmetic to_arithmetic(std::int32_t arithmetic) {
  switch (arithmetic) {
    case KVATTN_FAST: return Arithmetic::fast;
    case KVATTN_EXACT: return Arithmetic::exact;
    case KVATTN_RELAXED: return Arithmetic::relaxed;
    default:
      fail({"options.arithmetic is ", arithmetic,
            "; it must be KVATTN_FAST, KVATTN_EXACT or KVATTN_RELAXED"});
  }
}

}  // namespace

Tensor to_tensor(const char* name, const kvattn_tensor* pointer) {
  const kvattn_tensor& given = checked(name, pointer);
  return lay_out(name, given, to_precision(name, given.type));
}

Rows to_rows(const char* name, const kvattn_tensor* pointer) {
  const Tensor tensor = to_tensor(name, pointer);
  return tensor.items == 1 ? tensor.item : batch_of(tensor.item, tensor.items, tensor.item_stride);
}

std::vector<Request> to_batch(const kvattn_request* requests, Index count) {
  return convert_all("requests", requests, count, to_request);
}

Options to_options(const kvattn_options* pointer, const ConstRows& queries) {
  Options options;
  if (pointer == nullptr) return options;
  const kvattn_options& given = checked("options", pointer);
  options.causal = !to_flag("options.non_causal", given.non_causal);
  options.arithmetic = to_arithmetic(given.arithmetic);
  options.softcap = given.softcap;
  options.sample_below = given.sample_below;
  if (given.scale != 0) options.scale = given.scale;
  if (given.window != 0) options.window = given.window;
  if (given.keep_first != 0) options.keep_first = given.keep_first;
  if (given.alibi_slopes != nullptr) {
    options.alibi_slopes = array_of("options.alibi_slopes", given.alibi_slopes, queries.heads);
  }
  if (given.sinks != nullptr) options.sinks = array_of("options.sinks", given.sinks, queries.heads);
  if (given.lse != nullptr) {
    options.lse =
        array_of("options.lse", given.lse, detail::checked_product(queries.tokens, queries.heads));
  }
  return options;
}

}  // namespace kvattn::c
