// Preloaded after kvattn's library, this stands for a release of ggml that has changed one thing.
// STRANGE_GGML in the environment says which.
#include <dlfcn.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>

#include <cstdlib>
#include <string_view>

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

namespace {

bool changes(std::string_view what) {
  const char* const setting = std::getenv("STRANGE_GGML");
  return setting != nullptr && setting == what;
}

/// Whether it is no backend that ggml has made. Those start with their GUID.
bool is_decoy(ggml_backend_t backend) {
  static ggml_backend* const real = ggml_backend_cpu_init();
  return ggml_backend_guid(backend) != ggml_backend_guid(real);
}

ggml_backend_dev_t cpu_device() { return ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0); }

}  // namespace

// kvattn looks all functions up in the library that has this one.
ggml_backend_reg_t ggml_backend_cpu_reg() { return REAL(ggml_backend_cpu_reg)(); }

const char* ggml_type_name(ggml_type type) {
  return changes("types") ? "strange" : REAL(ggml_type_name)(type);
}

// The next three lead a decoy to the wrong place, where a real object has its name.
ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t device, const char* params) {
  if (!changes("init") || device == cpu_device()) {
    return REAL(ggml_backend_dev_init)(device, params);
  }
  ggml_backend_dev_name(device);
  return nullptr;
}

ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, ggml_cgraph* cgraph) {
  if (changes("calls") && is_decoy(backend)) ggml_backend_name(backend);
  if (!changes("compute") || !is_decoy(backend)) {
    return REAL(ggml_backend_graph_compute_async)(backend, cgraph);
  }
  ggml_backend_name(backend);
  return GGML_STATUS_SUCCESS;
}

void ggml_backend_free(ggml_backend_t backend) {
  if (!changes("free") || !is_decoy(backend)) return REAL(ggml_backend_free)(backend);
  ggml_backend_name(backend);
}

/// Its custom ops do nothing.
ggml_tensor* ggml_custom_4d(ggml_context* ctx, ggml_type type, int64_t ne0, int64_t ne1,
                            int64_t ne2, int64_t ne3, ggml_tensor** args, int n_args,
                            ggml_custom_op_t fun, int n_tasks, void* userdata) {
  if (changes("custom")) fun = [](ggml_tensor*, int, int, void*) {};
  return REAL(ggml_custom_4d)(ctx, type, ne0, ne1, ne2, ne3, args, n_args, fun, n_tasks, userdata);
}
