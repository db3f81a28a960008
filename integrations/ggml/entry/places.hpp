// Where ggml's private objects keep what kvattn replaces or reads.
//
// The places differ between releases that have one version of the interface. So each is found by
// giving a decoy object to the public function that uses it.
#pragma once

#include <ggml-backend.h>

#include <cstddef>
#include <cstring>
#include <optional>

#include "loader.hpp"

namespace kvattn::ggml {

/// A pointer in one of ggml's objects, by its index.
template <class Pointer>
struct Place {
  std::size_t index = 0;

  Pointer get(const void* object) const {
    Pointer pointer = nullptr;
    std::memcpy(&pointer, static_cast<void* const*>(object) + index, sizeof(void*));
    return pointer;
  }
  void set(void* object, Pointer pointer) const {
    std::memcpy(static_cast<void**>(object) + index, &pointer, sizeof(void*));
  }
};

using InitBackend = ggml_backend_t (*)(ggml_backend_dev_t device, const char* params);
/// Only ollama's ggml has the last parameter. Any other neither sets nor reads its register.
using GraphCompute = ggml_status (*)(ggml_backend_t backend, ggml_cgraph* graph, int batch_size);
using FreeBackend = void (*)(ggml_backend_t backend);

class Places {
 public:
  /// Throws if a decoy is not used as expected. `cpu` is the library of ggml's CPU backend.
  explicit Places(const Library& cpu);

  /// Whether the backend's owner has asked for ggml's reference kernels.
  bool wants_reference(ggml_backend_t backend) const;

  Place<InitBackend> init_backend;    // in a device
  Place<GraphCompute> graph_compute;  // in a backend
  Place<FreeBackend> free;            // the same

 private:
  /// A byte in the context that a backend points to.
  struct Flag {
    Place<const char*> context;
    std::size_t offset;
  };

  static std::optional<Flag> find_reference_flag(const Library& cpu);

  std::optional<Flag> reference_;  // none in a ggml without such kernels
};

}  // namespace kvattn::ggml
