// The extension module kvattn._core.
#include <nanobind/stl/string_view.h>

#include "calls.hpp"

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace kvattn::python;
  nb::set_leak_warnings(false);  // a cache may well be alive at exit
  translate_errors();
  classes();
  bind_config(module);
  bind_caches(module);
  bind_attention(module);
  bind_own_memory(module);
  bind_step(module);
  bind_layer_specs(module);
  bind_model_cache(module);
  bind_indexer(module);
  bind_prompts(module);
  bind_checksum(module);
  bind_threads(module);
  bind_watched(module);
  guard_forks();
  module.attr("__version__") = KVATTN_VERSION;
  module.def("isa", kvattn::isa, "The instruction set of the kernels in use, such as 'avx2'.");
  module.def(
      "isa_fallback", kvattn::isa_fallback,
      "Why the CPU's matrix unit is not used, if it was refused or failed its check; or ''.");
}
