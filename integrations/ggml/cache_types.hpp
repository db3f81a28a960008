// The types of cache that kvattn can read, and the view of each.
#pragma once

#include <kvattn/view/store_view.hpp>

#include <string_view>

#include "host.hpp"

namespace kvattn::ggml {

struct CacheType {
  std::string_view name;
  Index values;  // in an element, which is a block for the quantized ones
  Index bytes;   // of an element
  /// Views a [dim, token, head, sequence] tensor. Throws ArgumentError.
  detail::StoreView (*view)(const ggml_tensor&, const CacheType&);

  /// Whether it has fewer than 8 bits for each value.
  bool is_coarse() const { return bytes < values; }
  Index row_bytes(Index count) const { return count / values * bytes; }

  /// Null if kvattn cannot read the tensor's type. It goes by the type's name and size, as the
  /// number may be missing from the headers that this library was built with.
  static const CacheType* of(const Host& host, const ggml_tensor& tensor);
};

}  // namespace kvattn::ggml
