// Finds torch, which the package never imports itself, and asks whether it is tracing.
#pragma once

#include "calls.hpp"

namespace kvattn::python {

/// Its references are never given back, as it outlives the interpreter.
struct Torch {
  nb::handle module;
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle get_num_threads;
};

/// Null until torch has been imported in full. It needs the GIL, as all of these do.
const Torch* loaded_torch();

bool is_torch_tensor(nb::handle object);

/// Whether autograd would record an operation on the object.
bool needs_gradient(nb::handle object);

/// Whether torch is recording this thread's operations, to run them again later.
bool torch_is_tracing();

/// Whether it is tracing, or has forward-mode gradients or a transform of torch.func under way.
bool torch_is_watching();

}  // namespace kvattn::python
