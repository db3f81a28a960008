// The library as one that is loaded with the program: preloaded, inserted or linked.
#include <dlfcn.h>
#include <ggml-cpu.h>

#include "hooks.hpp"

namespace kvattn::ggml {
namespace {

/// For a program that has ggml's CPU backend from its start.
[[gnu::constructor]] void hook_at_start() {
  if (const void* const mark = dlsym(RTLD_DEFAULT, cpu_library_mark)) {
    hook_device(Library::holding(mark));
  }
}

}  // namespace
}  // namespace kvattn::ggml

// A ggml that is loaded later is noticed when it makes a backend, by standing in for two of its
// functions. Only ELF binds a call to a library that was not there at link time.
#ifdef __ELF__
namespace kvattn::ggml {
namespace {

/// The library that the code at `caller` would have reached without this one. `mark` is another of
/// its functions, for which nothing stands in.
Library shadowed_library(const char* mark, const void* caller) {
  // The loader's own order: first the global libraries, then those that were loaded with the
  // caller, as Python's ctypes and ggml's backends are.
  const void* function = dlsym(RTLD_NEXT, mark);
  if (function == nullptr) function = Library::holding(caller).find(mark);
  // After a tail call, the return address is not the caller's.
  return function != nullptr ? Library::holding(function) : Library::first_with(mark);
}

}  // namespace
}  // namespace kvattn::ggml

/// llama.cpp and whisper.cpp call this from another library than the one that defines it, so the
/// call arrives here even after -Bsymbolic-functions.
KVATTN_EXPORT ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t device, const char* params) {
  using namespace kvattn::ggml;
  const Library owner = Library::holding(device);
  if (owner.find(cpu_library_mark) != nullptr) hook_device(owner);
  const Library base = shadowed_library("ggml_backend_dev_name", __builtin_return_address(0));
  const auto real = base.find<decltype(&ggml_backend_dev_init)>("ggml_backend_dev_init");
  return real == nullptr ? nullptr : real(device, params);
}

/// Some programs call this in place of asking the device. And ollama, which has the function above
/// inside its program, reaches this one through the device.
KVATTN_EXPORT ggml_backend_t ggml_backend_cpu_init() {
  using namespace kvattn::ggml;
  const Library cpu = shadowed_library(cpu_library_mark, __builtin_return_address(0));
  const auto real = cpu.find<decltype(&ggml_backend_cpu_init)>("ggml_backend_cpu_init");
  if (real == nullptr) return nullptr;
  ggml_backend* const backend = real();
  hook_backend(cpu, backend);
  return backend;
}
#endif
