// Views of the caller's per-key arrays: the bias that attention adds, and the weights it returns.
#pragma once

#include <kvattn/core/rows.hpp>

#include <span>

namespace kvattn {

/// Strides in elements. An omitted stride defaults to that of a packed array.
struct BiasStrides {
  std::optional<Index> query = {};
  std::optional<Index> head = {};
  Index key = 1;
};

/// What is added to one request's scores, as [query][head][key]. Make one with `bias`. It must
/// reach the last key that any query sees. A finite number below -3.5e37 is clamped to that, so the
/// lowest float masks as usual, but only minus infinity makes a key hidden. A tile that is hidden
/// from all of a job's rows is not read. The bias is not scanned: a NaN or plus infinity at a
/// visible key makes that output non-finite.
struct Bias {
  ConstRows array = {};  // tokens = queries, dim = keys; null data means no bias
  bool boolean = false;  // if set, the elements are bool and `array.precision` is ignored
  /// The position of the array's first key. Earlier keys get no bias.
  Index first_key = 0;

  /// The same array, starting at another key.
  Bias starting_at(Index key) const { return {array, boolean, key}; }
};

/// An output buffer for one request's weights after softmax, packed as [query][chosen head][key].
/// It must cover every visible key, and overlap no other request's. Hidden keys get 0, and with a
/// sink a query's weights sum to less than 1. Asking for them does not change the outputs.
struct Weights {
  std::span<float> data = {};
  std::span<const Index> heads = {};  // query heads, in any order; empty means no weights
  Index keys = 0;                     // the length of each row
  Index first_key = 0;                // the position of a row's first key
};

}  // namespace kvattn

namespace kvattn::inline KVATTN_ABI {

/// Views memory as [queries][heads][keys] elements whose type is chosen at run time: f32, f16 or
/// bf16. An extent of 1 broadcasts. Minus infinity hides a key.
inline Bias bias(const void* data, Precision precision, Index queries, Index heads, Index keys,
                 const BiasStrides& strides = {}) {
  if (data == nullptr && queries > 0 && keys > 0) {
    detail::fail({"the bias is null; it must point to memory"});
  }
  return {rows(data, precision, queries, heads, keys, {strides.query, strides.head, strides.key})};
}

/// The same for elements of type T: `bias<Half>(pointer, ...)`. With bool, false hides a key.
template <class T>
Bias bias(const void* data, Index queries, Index heads, Index keys,
          const BiasStrides& strides = {}) {
  constexpr bool boolean = std::same_as<T, bool>;
  static_assert(boolean || detail::Element<T>, "a bias holds float, Half, BFloat16 or bool");
  constexpr Precision precision = detail::precision_of<std::conditional_t<boolean, float, T>>;
  return {bias(data, precision, queries, heads, keys, strides).array, boolean};
}

/// The same for float, Half, BFloat16 or bool memory. Nothing is copied.
template <class T>
Bias bias(const T* data, Index queries, Index heads, Index keys, const BiasStrides& strides = {}) {
  return bias<T>(static_cast<const void*>(data), queries, heads, keys, strides);
}

}  // namespace kvattn::inline KVATTN_ABI
