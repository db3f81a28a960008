// Views of ggml's tensors, in place. Their axes are those of ggml_flash_attn_ext.
//
// Each function needs the tensor's memory to be allocated, and throws ArgumentError for a tensor
// that does not fit. integrations/ggml uses them in a custom op.
#pragma once

#include <kvattn/core/hide_macros.hpp>

#include <kvattn/view/cache_view.hpp>
#include <kvattn/view/external.hpp>

#include <ggml-backend.h>
#include <ggml.h>

namespace kvattn::detail::inline KVATTN_ABI {

/// A tensor that the CPU can read.
class GgmlTensor {
 public:
  static constexpr Index block_dims = 32;

  GgmlTensor(const char* name, const ggml_tensor* tensor) : name_(name), tensor_(tensor) {
    if (tensor == nullptr) refuse({"is null"});
    if (tensor->data == nullptr) refuse({"has no memory yet; view it when the graph runs"});
    if (tensor->buffer != nullptr && !ggml_backend_buffer_is_host(tensor->buffer)) {
      refuse({"lies in ", ggml_backend_buffer_name(tensor->buffer), "; it must be in host memory"});
    }
  }

  Index length(int axis) const { return tensor_->ne[axis]; }

  /// Views a [dim, token, head, sequence] tensor as a store.
  StoreView store() const {
    switch (tensor_->type) {
      case GGML_TYPE_F32:
      case GGML_TYPE_F16:
      case GGML_TYPE_BF16: return float_store();
      case GGML_TYPE_Q8_0: return block_store<S8<block_dims>>(34, 2);
      case GGML_TYPE_Q4_0: return block_store<S4<block_dims>>(18, 2);
      default: refuse_type("f32, f16, bf16, q8_0 or q4_0");
    }
  }

  /// For a type whose row is a list of groups, which ggml calls blocks. Each has so many bytes. It
  /// starts with its f16 scale, and its offset if the format has one. Its codes are at `codes_at`.
  template <class Format>
  StoreView block_store(Index block_bytes, Index codes_at) const {
    if (bytes(0) != block_bytes || length(0) % block_dims != 0) {
      refuse({"is ", ggml_type_name(tensor_->type), " with ", length(0), " dims at a stride of ",
              bytes(0), " bytes; it must not be transposed, and must have whole blocks"});
    }
    auto* const start = static_cast<std::byte*>(tensor_->data);
    const bool has_offsets = format_info(Format::format).packing.scale_planes > 1;
    // Viewed first as if it had no scales between its codes.
    StoreView view = view_external(
        Format::format,
        find_kernels<*find_format(Format::format), every, only(Arrangement::dim_innermost)>(),
        Order<0, 2, 1, 3>::layout, start + codes_at, {length(3), length(2), length(1), length(0)},
        Axes{bytes(3), bytes(2), bytes(1), 1},
        {start, has_offsets ? start + scale_bytes : nullptr});
    Geometry& geometry = view.addressing.geometry;
    geometry.group_stride = geometry.scale_group_stride = block_bytes;
    geometry.scale_token_stride = geometry.token_stride;
    view.addressing.scales = view.addressing.codes;
    return view;
  }

  /// The rows of the first sequence. Dims are on axis 0, and sequences on axis 3.
  ConstRows first_rows(int token_axis, int head_axis) const {
    return {tensor_->data, float_precision(),  length(token_axis), length(head_axis),
            length(0),     stride(token_axis), stride(head_axis),  stride(0)};
  }

  /// The rows of all sequences, one after another.
  ConstRows all_rows(int token_axis, int head_axis) const {
    ConstRows all = first_rows(token_axis, head_axis);
    if (all.tokens == 1) all.token_stride = stride(3);
    if (length(3) > 1 && stride(3) != all.tokens * all.token_stride) {
      refuse({"has its sequences ", stride(3), " elements apart; they must follow each other, ",
              all.tokens * all.token_stride, " apart"});
    }
    all.tokens = checked_product(all.tokens, length(3));
    return all;
  }

 private:
  [[noreturn]] void refuse(std::initializer_list<Piece> cause) const {
    fail({"the ggml tensor of the ", name_, " ", join(cause)});
  }

  [[noreturn]] void refuse_type(const char* allowed) const {
    refuse({"has type ", ggml_type_name(tensor_->type), "; it must be ", allowed});
  }

  Precision float_precision() const {
    if (tensor_->type == GGML_TYPE_F32) return Precision::f32;
    if (tensor_->type == GGML_TYPE_F16) return Precision::f16;
    if (tensor_->type != GGML_TYPE_BF16) refuse_type("f32, f16 or bf16");
    return Precision::bf16;
  }

  Index bytes(int axis) const { return static_cast<Index>(tensor_->nb[axis]); }

  /// In elements.
  Index stride(int axis) const {
    const Index size = element_bytes(float_precision());
    if (bytes(axis) % size != 0) {
      refuse({"has a stride of ", bytes(axis), " bytes; it must be a multiple of ", size});
    }
    return bytes(axis) / size;
  }

  StoreView float_store() const {
    return store_view<Order<0, 2, 1, 3>>(static_cast<const void*>(tensor_->data), float_precision(),
                                         {length(3), length(2), length(1), length(0)},
                                         {stride(3), stride(2), stride(1), stride(0)});
  }

  const char* name_;
  const ggml_tensor* tensor_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Keys and values are [dim, token, head, sequence], with any strides, in f32, f16, bf16, q8_0 or
/// q4_0. Every sequence is as long as the token axis, until you set the view's `lengths`. Positions
/// count the padding too, so a window or ALiBi needs those set. For float values that are stored
/// transposed, pass `ggml_transpose(ctx, v)`. The view only reads.
inline CacheView view_from_ggml(const ggml_tensor* keys, const ggml_tensor* values) {
  const CacheView view{detail::GgmlTensor("keys", keys).store(),
                       detail::GgmlTensor("values", values).store()};
  detail::check_view(view);
  return view;
}

/// Queries are [dim, query, head, sequence], in f32, f16 or bf16. With several queries, each
/// sequence's must directly follow the previous one's in memory. They do in a permuted
/// [dim, head, query, sequence] tensor, as llama.cpp has.
inline ConstRows queries_from_ggml(const ggml_tensor* queries) {
  return detail::GgmlTensor("queries", queries).all_rows(1, 2);
}

/// Outputs are [dim, head, query, sequence].
inline Rows outputs_from_ggml(ggml_tensor* outputs) {
  return {detail::GgmlTensor("outputs", outputs).all_rows(2, 1)};
}

/// The bias for the `queries` of one sequence. The mask is [key, query, head, sequence]. It may
/// have more rows than there are queries, one head for all, and one sequence for all. It is added
/// to the scores unchanged, so it cannot be a mask of ALiBi distances, which ggml multiplies by the
/// slopes from `max_bias`.
inline Bias bias_from_ggml(const ggml_tensor* mask, Index sequence, Index queries) {
  const detail::GgmlTensor tensor("mask", mask);
  ConstRows array = tensor.first_rows(1, 2);
  detail::check_range("the number of queries, for this mask,", queries, 0, array.tokens);
  array.tokens = queries;
  if (tensor.length(3) != 1) {
    detail::check_range("the sequence, for this mask,", sequence, 0, tensor.length(3) - 1);
    array.data =
        static_cast<const std::byte*>(array.data) + detail::to_size(sequence) * mask->nb[3];
  }
  return {array};
}

}  // namespace kvattn::inline KVATTN_ABI

#include <kvattn/core/restore_macros.hpp>
