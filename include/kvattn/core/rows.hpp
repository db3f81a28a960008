// Views of the caller's keys, values, queries and outputs.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/half.hpp>
#include <kvattn/core/precision.hpp>

#include <concepts>
#include <cstddef>
#include <optional>

namespace kvattn {

/// Strides in elements. An omitted stride defaults to that of packed rows.
struct RowStrides {
  std::optional<Index> token = {};
  std::optional<Index> head = {};
  Index dim = 1;
};

/// A read-only [token][head][dim] array that the caller owns. Make one with `rows`.
struct ConstRows {
  const void* data = nullptr;
  Precision precision = Precision::f32;
  Index tokens = 0;
  Index heads = 0;
  Index dim = 0;
  Index token_stride = 0;  // in elements, like the next two
  Index head_stride = 0;
  Index dim_stride = 1;
  /// Set by `batch_of`: the tokens then come in items of so many, which start `item_stride` apart.
  Index item_tokens = 0;
  Index item_stride = 0;
};

/// A writable [token][head][dim] array that the caller owns. Make one with `rows`.
struct Rows : ConstRows {};

}  // namespace kvattn

namespace kvattn::detail {

/// One head of one token of some `Rows`.
struct Row {
  std::byte* data;
  Precision precision;
  Index stride;  // in bytes
};

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
concept Element = std::same_as<T, float> || std::same_as<T, Half> || std::same_as<T, BFloat16>;

template <Element T>
inline constexpr Precision precision_of = std::same_as<T, float>  ? Precision::f32
                                          : std::same_as<T, Half> ? Precision::f16
                                                                  : Precision::bf16;

/// Whether rows can have this precision. Stores can have quantized ones too.
constexpr bool is_element(Precision precision) {
  return precision == Precision::f32 || precision == Precision::f16 || precision == Precision::bf16;
}
constexpr Index element_bytes(Precision precision) { return precision == Precision::f32 ? 4 : 2; }

/// The result may be written only if `rows` is really a `Rows`.
inline Row row_at(const ConstRows& rows, Index token, Index head) {
  const Index size = element_bytes(rows.precision);
  auto* const first = static_cast<std::byte*>(const_cast<void*>(rows.data));
  Index start = head * rows.head_stride;
  if (rows.item_tokens > 0) [[unlikely]] {
    start += token / rows.item_tokens * rows.item_stride;
    token %= rows.item_tokens;
  }
  return {first + (start + token * rows.token_stride) * size, rows.precision,
          rows.dim_stride * size};
}

inline bool is_left_out(const ConstRows& rows) { return rows.data == nullptr && rows.heads == 0; }

inline void check_rows(const char* name, const ConstRows& rows, Index tokens, Index heads,
                       Index dim) {
  if (rows.tokens != tokens || rows.heads != heads || rows.dim != dim) {
    fail({name, " are ", rows.tokens, " x ", rows.heads, " x ", rows.dim,
          " (tokens x heads x dim); they must be ", tokens, " x ", heads, " x ", dim});
  }
  if (tokens < 0) fail({name, " have ", tokens, " tokens; they must have 0 or more"});
  if (rows.data == nullptr && tokens > 0) fail({name, " are null; they must point to memory"});
  if (!is_element(rows.precision)) fail({name, " are quantized; they must be f32, f16 or bf16"});
}

/// An axis of an array that is to be written.
struct StridedAxis {
  Index stride;
  Index extent;
};

/// Whether each stride exceeds the span of all axes with smaller strides, so that no two elements
/// have the same address.
template <std::size_t N>
bool are_disjoint(const StridedAxis (&axes)[N]) {
  for (const StridedAxis& axis : axes) {
    if (axis.extent == 0) return true;
  }
  for (const StridedAxis& axis : axes) {
    if (axis.extent <= 1) continue;
    Index covered = 0;
    KVATTN_UNROLL
    for (const StridedAxis& other : axes) {
      if (&other != &axis && std::abs(other.stride) <= std::abs(axis.stride)) {
        covered += std::abs(other.stride) * (other.extent - 1);
      }
    }
    if (std::abs(axis.stride) <= covered) return false;
  }
  return true;
}

inline void check_output_rows(const char* name, const Rows& rows, Index tokens, Index heads,
                              Index dim) {
  check_rows(name, rows, tokens, heads, dim);
  const bool is_batch = rows.item_tokens > 0;
  if (!are_disjoint({{rows.item_stride, is_batch ? ceil_div(tokens, rows.item_tokens) : 1},
                     {rows.token_stride, is_batch ? rows.item_tokens : tokens},
                     {rows.head_stride, heads},
                     {rows.dim_stride, dim}})) {
    fail({name, " have strides ", rows.token_stride, ", ", rows.head_stride, ", ", rows.dim_stride,
          " (token, head, dim)", is_batch ? join({" in items ", rows.item_stride, " apart"}) : "",
          ", which overlap; each element needs its own place"});
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Views memory as [tokens][heads][dim] elements whose type is chosen at run time: f32, f16 or
/// bf16.
inline ConstRows rows(const void* data, Precision precision, Index tokens, Index heads, Index dim,
                      const RowStrides& strides = {}) {
  const Index head = strides.head ? *strides.head : detail::checked_product(dim, strides.dim);
  const Index token = strides.token ? *strides.token : detail::checked_product(heads, head);
  return {data, precision, tokens, heads, dim, token, head, strides.dim};
}

inline Rows rows(void* data, Precision precision, Index tokens, Index heads, Index dim,
                 const RowStrides& strides = {}) {
  return {rows(static_cast<const void*>(data), precision, tokens, heads, dim, strides)};
}

/// Views untyped memory as [tokens][heads][dim] elements of type T: `rows<Half>(pointer, ...)`.
template <detail::Element T>
ConstRows rows(const void* data, Index tokens, Index heads, Index dim,
               const RowStrides& strides = {}) {
  return rows(data, detail::precision_of<T>, tokens, heads, dim, strides);
}

template <detail::Element T>
Rows rows(void* data, Index tokens, Index heads, Index dim, const RowStrides& strides = {}) {
  return {rows<T>(static_cast<const void*>(data), tokens, heads, dim, strides)};
}

/// Views float, Half or BFloat16 memory as [tokens][heads][dim]. Nothing is copied.
template <detail::Element T>
ConstRows rows(const T* data, Index tokens, Index heads, Index dim,
               const RowStrides& strides = {}) {
  return rows<T>(static_cast<const void*>(data), tokens, heads, dim, strides);
}

template <detail::Element T>
Rows rows(T* data, Index tokens, Index heads, Index dim, const RowStrides& strides = {}) {
  return rows<T>(static_cast<void*>(data), tokens, heads, dim, strides);
}

/// The tokens of so many `items`, one after another. Each item is shaped as the `first`, and starts
/// `stride` elements after the one before it. This views [batch][head][token][dim] in place.
template <std::derived_from<ConstRows> AnyRows>
AnyRows batch_of(AnyRows first, Index items, Index stride) {
  if (first.item_tokens != 0) detail::fail({"the first item is a batch; make it with rows()"});
  detail::check_range("the first item's number of tokens", first.tokens, 0);
  detail::check_range("the number of items", items, 0);
  if (first.tokens == 1) {
    first.token_stride = stride;
  } else if (items > 1) {
    first.item_tokens = first.tokens;
    first.item_stride = stride;
  }
  first.tokens = detail::checked_product(first.tokens, items);
  return first;
}

}  // namespace kvattn::inline KVATTN_ABI
