// The C interface's tensors, as the library's rows. A step converts four in each layer, so this is
// inlined, and builds each result in place.
#pragma once

#include <kvattn/core/rows.hpp>

#include "pointers.hpp"

namespace kvattn::c {

KVATTN_INLINE Precision to_precision(const char* name, std::int32_t type) {
  static_assert(Precision{0} == Precision::f32 &&
                Precision{KVATTN_F16 - KVATTN_F32} == Precision::f16 &&
                Precision{KVATTN_BF16 - KVATTN_F32} == Precision::bf16);
  if (type < KVATTN_F32 || type > KVATTN_BF16) {
    fail({"the type of ", name, " is ", type,
          "; it must be KVATTN_F32, KVATTN_F16 or KVATTN_BF16, or for a bias KVATTN_BOOL"});
  }
  return static_cast<Precision>(type - KVATTN_F32);
}

/// How many elements an axis spans. It refuses one whose offsets could overflow.
KVATTN_INLINE Index span_of(const char* name, Index extent, Index stride) {
  Index span = 0;
  if (extent < 0 || detail::multiply_overflows(stride, extent, span) ||
      span > detail::largest_size || span < -detail::largest_size) {
    fail({"an axis of ", name, " has the extent ", extent, " and the stride ", stride,
          "; the extent must be 0 or more, and their product within any address space"});
  }
  return span;
}

constexpr Index given_or(Index given, Index usual) { return given != 0 ? given : usual; }

/// The first item of a tensor.
KVATTN_INLINE Rows to_item(const char* name, const kvattn_tensor& given, Precision precision) {
  const Index dim = given_or(given.dim_stride, 1);
  const Index head = given_or(given.head_stride, span_of(name, given.dim, dim));
  const Index token = given_or(given.token_stride, span_of(name, given.heads, head));
  span_of(name, given.tokens, token);
  return {{given.data, precision, given.tokens, given.heads, given.dim, token, head, dim}};
}

KVATTN_INLINE Rows to_item(const char* name, const kvattn_tensor& given) {
  return to_item(name, given, to_precision(name, given.type));
}

/// In whatever order the other axes lie, packed items are as far apart as one is large.
inline Index item_stride_of(const char* name, const kvattn_tensor& given, const Rows& item) {
  if (given.items > 1 && given.item_stride == 0 &&
      std::min({item.token_stride, item.head_stride, item.dim_stride}) < 0) {
    fail({"a stride of ", name, " is negative, so the items are not packed; set item_stride"});
  }
  const Index packed = std::max(
      {item.tokens * item.token_stride, item.heads * item.head_stride, item.dim * item.dim_stride});
  const Index stride = given_or(given.item_stride, packed);
  span_of(name, given.items, stride);
  return stride;
}

KVATTN_NOINLINE inline Rows to_batch_of_items(const char* name, const kvattn_tensor& given) {
  const Rows item = to_item(name, given);
  return batch_of(item, given.items, item_stride_of(name, given, item));
}

/// The tokens of all its items.
KVATTN_INLINE Rows to_rows(const char* name, const kvattn_tensor* pointer) {
  const kvattn_tensor& given = checked(name, pointer);
  if (given.items != 0 && given.items != 1) return to_batch_of_items(name, given);
  return to_item(name, given);
}

/// The same for keys or values, which may be left out.
KVATTN_INLINE Rows to_optional_rows(const char* name, const kvattn_tensor* pointer) {
  return pointer == nullptr ? Rows{} : to_rows(name, pointer);
}

/// Refuses the usual way for outputs to overlap an input, which is to work in place.
KVATTN_INLINE void check_apart(const Rows& outputs, const ConstRows& input) {
  if (outputs.data == input.data && input.data != nullptr && outputs.tokens > 0) {
    fail({"the outputs start at the address of an input; they must overlap none"});
  }
}

}  // namespace kvattn::c
