// The C interface through which native.py drives a side that is written in C++.
#pragma once

#include <cstdint>

namespace peers {

/// Mirrored by `NativeJob` in native.py. Arrays are [sequence][token][head][dim], and outlive the
/// side.
struct Job {
  std::int64_t sequences, query_heads, kv_heads, dim, tokens, capacity, queries, chain;
  std::int64_t latent_dim;  // for MLA, the values are so many of the keys' first dims; else 0
  std::int64_t layers, threads;
  std::int64_t padding;  // a mask fills the length up to a multiple of this; 0 for none
  bool appends, folded, head_major;
  const char* cache;
  const char* method;
  const float* query_data;
  const float* key_data;
  const float* value_data;
  float* output_data;

  std::int64_t value_dim() const { return latent_dim > 0 ? latent_dim : dim; }
};

class Side {
 public:
  virtual ~Side() = default;
  /// Attends `Job::chain` times over one layer.
  virtual void step(std::int64_t layer) = 0;
  /// Leaves that layer's last result in `Job::output_data`.
  virtual void fetch_output(std::int64_t /*layer*/) {}
};

}  // namespace peers

// Each side is a shared library of one source file, which defines the first two.
extern "C" {
const char* side_isa();
peers::Side* side_create(const peers::Job* job);
[[gnu::used]] inline void side_step(peers::Side* side, std::int64_t layer) { side->step(layer); }
[[gnu::used]] inline void side_fetch_output(peers::Side* side, std::int64_t layer) {
  side->fetch_output(layer);
}
[[gnu::used]] inline void side_destroy(peers::Side* side) { delete side; }
}
