#include "torch.hpp"

namespace kvattn::python {
namespace {

/// The quickest of torch's questions about its own state, as each call asks them all. They are
/// private, and one that a version lacks is None.
struct Probes {
  nb::handle is_jit_tracing, dispatch_modes, has_function_mode, has_transform, forward_ad;
};

Probes probes;

bool says_yes(nb::handle probe) { return !probe.is_none() && nb::bool_(probe()); }

}  // namespace

const Torch* loaded_torch() {
  static Torch torch;
  if (torch.module.is_valid()) return &torch;
  static const nb::handle name = nb::str("torch").release();
  const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
  if (!module.is_valid() || !nb::hasattr(module, "to_dlpack")) return nullptr;
  const auto find = [&](const char* part, const char* member) {
    return nb::getattr(nb::getattr(module, part, nb::none()), member, nb::none()).release();
  };
  probes = {find("_C", "_is_tracing"), find("_C", "_len_torch_dispatch_stack"),
            find("_C", "_is_torch_function_mode_enabled"),
            find("_C", "_are_functorch_transforms_active"), find("autograd", "forward_ad")};
  const auto keep = [&](const char* member) { return nb::getattr(module, member).release(); };
  torch = {module.inc_ref(), keep("Tensor"), keep("to_dlpack"), keep("get_num_threads")};
  return &torch;
}

bool is_torch_tensor(nb::handle object) {
  const Torch* const torch = loaded_torch();
  return torch != nullptr &&
         PyType_IsSubtype(Py_TYPE(object.ptr()),
                          reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr())) != 0;
}

bool needs_gradient(nb::handle object) {
  return is_torch_tensor(object) && nb::bool_(object.attr("requires_grad")) &&
         nb::bool_(loaded_torch()->module.attr("is_grad_enabled")());
}

bool torch_is_tracing() {
  if (loaded_torch() == nullptr) return false;
  if (says_yes(probes.is_jit_tracing)) return true;
  return (says_yes(probes.dispatch_modes) || says_yes(probes.has_function_mode)) &&
         nb::bool_(tensor_helper("has_tracing_mode")());
}

bool torch_is_watching() {
  if (loaded_torch() == nullptr) return false;
  return torch_is_tracing() || says_yes(probes.has_transform) ||
         (!probes.forward_ad.is_none() &&
          nb::cast<int>(probes.forward_ad.attr("_current_level")) >= 0);
}

}  // namespace kvattn::python
