// A layer's whole cache as llama.cpp lays it out, of which a node views a part.
#pragma once

#include <array>
#include <optional>

#include "node.hpp"

namespace kvattn::ggml {

/// The keys or the values of one layer: a row for each token, in which its heads follow each other.
struct CacheSide {
  std::byte* data = nullptr;  // null for values that are shared with the keys
  const CacheType* type = nullptr;
  Index numbers = 0;      // in a row
  std::size_t bytes = 0;  // of all rows

  Index row_bytes() const { return data == nullptr ? 0 : type->row_bytes(numbers); }
  std::byte* row(Index number) const { return data + number * row_bytes(); }
  bool operator==(const CacheSide&) const = default;
};
using CacheSides = std::array<CacheSide, 2>;

/// Where a node's tokens lie in its layer's cache.
struct CacheRows {
  CacheSides sides;
  Index first;   // the row of the node's first token
  Index stride;  // from one of its streams to the next

  Index first_of(Index stream) const { return first + stream * stride; }

  /// None unless the node's keys or values have under 8 bits, and are laid out as llama.cpp's.
  static std::optional<CacheRows> of(const Node& node);
};

}  // namespace kvattn::ggml
