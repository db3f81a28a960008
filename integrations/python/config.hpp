// Configurations, which pass between the languages as text.
#pragma once

#include "calls.hpp"

namespace kvattn::python {

/// From a kvattn.CacheConfig, its text, or None.
CacheConfig to_config(nb::handle config);

nb::object to_python(const CacheConfig& config);

inline Shape to_shape(Index heads, Index key_dim, std::optional<Index> value_dim) {
  return {heads, key_dim, value_dim.value_or(0)};
}

}  // namespace kvattn::python
