// Preloaded after kvattn's library, this stands for a release of ggml that has changed its types.
#include <dlfcn.h>
#include <ggml-cpu.h>

ggml_status ggml_graph_compute(ggml_cgraph* cgraph, ggml_cplan* cplan) {
  void* const real = dlsym(RTLD_NEXT, "ggml_graph_compute");
  return reinterpret_cast<decltype(&ggml_graph_compute)>(real)(cgraph, cplan);
}

const char* ggml_type_name(ggml_type) { return "strange"; }
