// A node of ggml_lightning_indexer, by the names of its parts. For each query and key, it adds the
// mask to the sum over the heads of weight * relu(query . key).
#pragma once

#include <kvattn/view/cache_view.hpp>

#include "cache_types.hpp"

namespace kvattn::ggml {

struct IndexerNode {
  /// For a node of which `Host::is_indexer` holds.
  IndexerNode(const Host& host, ggml_tensor& node);

  /// Why kvattn cannot compute it, or null if it can. It reads no tensor's contents.
  const char* obstacle(const Host& host) const;

  /// For a node without an obstacle. Throws ArgumentError if kvattn refuses the keys.
  CacheView view() const;

  ggml_tensor* output;         // [key, query, 1, sequence]
  const ggml_tensor* queries;  // [dim, head, query, sequence]
  const ggml_tensor* keys;     // [dim, 1, key, sequence]
  const ggml_tensor* weights;  // [head, query, 1, sequence]
  const ggml_tensor* mask;     // [key, query, 1, sequence], whose sequences may repeat
  const CacheType* key_type;   // null if it is unknown
};

}  // namespace kvattn::ggml
