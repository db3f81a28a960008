// Finds torch if the program has imported it. The package itself never does.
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

/// Null until torch has been imported in full. It needs the GIL.
inline const Torch* loaded_torch() {
  static Torch torch;
  if (torch.module.is_valid()) return &torch;
  static const nb::handle name = nb::str("torch").release();
  const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
  if (!module.is_valid() || !nb::hasattr(module, "to_dlpack")) return nullptr;
  const auto keep = [&](const char* member) { return nb::getattr(module, member).release(); };
  torch = {module.inc_ref(), keep("Tensor"), keep("to_dlpack"), keep("get_num_threads")};
  return &torch;
}

}  // namespace kvattn::python
