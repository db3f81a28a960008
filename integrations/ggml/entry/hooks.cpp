#include "hooks.hpp"

#include <kvattn/kvattn.hpp>

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "../report.hpp"
#include "../settings.hpp"
#include "../takeover.hpp"
#include "known_graph.hpp"
#include "places.hpp"

/// Only its name is used: by this, copies of kvattn know each other.
KVATTN_EXPORT void kvattn_ggml_mark() {}

namespace kvattn::ggml {
namespace {

/// The CPU device of one ggml. A process may have several.
struct HookedDevice {
  enum class Trust { on_trial, trusted, refused };

  Library cpu;
  Trust trust = Trust::on_trial;
  std::optional<Host> host;
  std::optional<Places> places;
  InitBackend init_backend = nullptr;  // ggml's
};

struct HookedBackend {
  const HookedDevice* device = nullptr;
  GraphCompute graph_compute = nullptr;  // ggml's
  FreeBackend free = nullptr;            // the same
  Takeover takeover;
};

struct Hooks {
  std::recursive_mutex mutex;  // a trial holds it, and calls the hooks
  std::map<ggml_backend_dev_t, HookedDevice> devices;
  std::map<ggml_backend_t, HookedBackend> backends;
};

/// Never destroyed, as a graph may run while the program ends.
Hooks& hooks() {
  static Hooks& all = *new Hooks;
  return all;
}

HookedBackend& hooked(ggml_backend_t backend) {
  const std::scoped_lock lock(hooks().mutex);
  return hooks().backends.at(backend);
}

/// Returns false if kvattn has no part in this graph.
bool take_nodes(HookedBackend& ours, ggml_backend_t backend, ggml_cgraph* graph) try {
  if (ours.device->places->wants_reference(backend)) return false;
  ours.takeover.take(*ours.device->host, graph);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

ggml_status graph_compute_hook(ggml_backend_t backend, ggml_cgraph* graph, int batch_size) {
  HookedBackend& ours = hooked(backend);
  if (!take_nodes(ours, backend, graph)) return ours.graph_compute(backend, graph, batch_size);
  try {
    return ours.takeover.give_back(ours.graph_compute(backend, graph, batch_size));
  } catch (...) {  // ggml allocates with `new`
    ours.takeover.give_back(GGML_STATUS_ALLOC_FAILED);
    throw;
  }
}

void free_hook(ggml_backend_t backend) {
  const FreeBackend free = hooked(backend).free;
  {
    const std::scoped_lock lock(hooks().mutex);
    hooks().backends.erase(backend);
  }
  free(backend);
}

/// Without the memory for it, the backend stays as it is.
void adopt(const HookedDevice& device, ggml_backend_t backend) noexcept try {
  const std::scoped_lock lock(hooks().mutex);
  if (backend == nullptr || device.trust == HookedDevice::Trust::refused) return;
  if (hooks().backends.contains(backend)) return;
  const Places& places = *device.places;
  HookedBackend& ours = hooks().backends[backend];
  ours.device = &device;
  ours.graph_compute = places.graph_compute.get(backend);
  ours.free = places.free.get(backend);
  places.graph_compute.set(backend, graph_compute_hook);
  places.free.set(backend, free_hook);
} catch (const std::bad_alloc&) {
}

ggml_backend_t init_backend_hook(ggml_backend_dev_t device, const char* params) {
  std::unique_lock lock(hooks().mutex);
  const HookedDevice& ours = hooks().devices.at(device);
  lock.unlock();
  ggml_backend* const backend = ours.init_backend(device, params);
  adopt(ours, backend);
  return backend;
}

/// Makes a backend, runs a graph and frees the backend, all as a program would. Throws unless each
/// step goes through its hook, and the answer is right.
void prove_hooks(const Library& cpu, ggml_backend_dev_t device) {
  const auto free = GGML_FUNCTION(cpu, ggml_backend_free);
  std::unique_ptr<ggml_backend, FreeBackend> backend(
      GGML_FUNCTION(cpu, ggml_backend_dev_init)(device, nullptr), free);
  ggml_backend* const address = backend.get();
  require(hooks().backends.contains(address), "its device makes backends in another way");
  require(gives_known_answer(cpu, address), "a small graph gave a wrong answer");
  require(hooked(address).takeover.took_any(), "its backends run graphs in another way");
  backend.reset();
  require(hooks().backends.erase(address) == 0, "its backends are freed in another way");
}

/// This library has its own copy of libgcc's unwinder, which sets itself up on its first throw.
/// Until then, it would abort when an exception of ggml's reaches `graph_compute_hook`.
void set_up_unwinder() try { throw std::exception(); } catch (const std::exception&) {
}

/// Throws if this ggml is not understood, and has then changed nothing.
void try_device(HookedDevice& ours, ggml_backend_dev_t device) {
  set_up_unwinder();
  ours.host.emplace(ours.cpu, Takeover::run_node);
  const Place<InitBackend> place = ours.places.emplace(ours.cpu).init_backend;
  ours.init_backend = place.get(device);
  place.set(device, init_backend_hook);
  try {
    prove_hooks(ours.cpu, device);
  } catch (...) {
    place.set(device, ours.init_backend);
    throw;
  }
}

/// Whether kvattn can run in this process at all. If not, it says why.
bool can_run() try {
  default_prefetch();  // this, `settings` and `isa` throw if their variable has a bad value
  settings();
  if (std::string_view(isa()) != "generic") return true;
  report::takes_nothing("kvattn has no vector kernels for this CPU", "");
  return false;
} catch (const Error& error) {
  const std::string_view message = error.what();
  report::takes_nothing(message.substr(message.find(' ') + 1).data(), "");  // without "kvattn: "
  return false;
}

/// Hooks it on the first call. Returns null unless it has passed its trial.
const HookedDevice* trusted_device(const Library& cpu) noexcept {
  using Trust = HookedDevice::Trust;
  HookedDevice* ours = nullptr;
  std::unique_lock<std::recursive_mutex> lock;
  try {
    if (!is_first_copy()) return nullptr;
    [[maybe_unused]] static const Library* const kept = new Library(Library::own());
    if (!can_run()) return nullptr;
    ggml_backend_device* const device =
        GGML_FUNCTION(cpu, ggml_backend_reg_dev_get)(GGML_FUNCTION(cpu, ggml_backend_cpu_reg)(), 0);
    lock = std::unique_lock(hooks().mutex);
    const auto [entry, is_new] = hooks().devices.try_emplace(device);
    ours = &entry->second;
    if (is_new) {
      ours->cpu = cpu;
      try_device(*ours, device);
      ours->trust = Trust::trusted;
    }
    return ours->trust == Trust::trusted ? ours : nullptr;
  } catch (const std::exception& error) {
    if (ours != nullptr) ours->trust = Trust::refused;
    report::takes_nothing("this ggml is not understood: ", error.what());
    return nullptr;
  }
}

}  // namespace

bool is_first_copy() { return Library::first_with("kvattn_ggml_mark") == Library::own(); }

void hook_device(const Library& cpu) noexcept { trusted_device(cpu); }

void hook_backend(const Library& cpu, ggml_backend_t backend) noexcept {
  if (const HookedDevice* const device = trusted_device(cpu)) adopt(*device, backend);
}

}  // namespace kvattn::ggml
