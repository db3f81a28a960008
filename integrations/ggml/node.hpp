// A flash attention node, by the names of its parts.
#pragma once

#include "host.hpp"

namespace kvattn::ggml {

template <class Cell>
const Cell* cells_at(const ggml_tensor& tensor, std::size_t byte_offset) {
  return reinterpret_cast<const Cell*>(static_cast<const char*>(tensor.data) + byte_offset);
}

struct Node {
  explicit Node(ggml_tensor& node);

  /// Why kvattn cannot compute it, or null if it can. This neither throws nor allocates.
  const char* obstacle(const Host& host) const;

  /// Whether the values are the first dims of the keys, as in MLA.
  bool shares_keys() const;

  ggml_tensor* output;         // [dim, head, query, sequence]
  const ggml_tensor* queries;  // [dim, query, head, sequence]
  const ggml_tensor* keys;     // [dim, token, KV head, sequence]
  const ggml_tensor* values;   // the same
  const ggml_tensor* mask;     // [token, query, head or 1, sequence], or null
  const ggml_tensor* sinks;    // [head], or null
  const ggml_tensor* rows;     // [place in the mask, sequence], or null; see row_mask.hpp
  Operation operation;         // as ggml made it
  float scale;
  float softcap;
};

}  // namespace kvattn::ggml
