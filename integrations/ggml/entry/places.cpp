#include "places.hpp"

#include <ggml-cpu.h>

#include <algorithm>
#include <array>
#include <utility>

namespace kvattn::ggml {
namespace {

constexpr std::size_t decoy_pointers = 64;  // ggml's objects have about 20

/// An object made of functions, each of which notes its place when ggml calls it.
struct Decoy {
  /// Every function of a device or a backend takes that object first.
  template <std::size_t Index>
  static void* note(Decoy* decoy) {
    decoy->called = Index;
    ++decoy->calls;
    return nullptr;
  }

  template <std::size_t... Indices>
  explicit Decoy(std::index_sequence<Indices...>) : functions{note<Indices>...} {}

  std::array<void* (*)(Decoy*), decoy_pointers> functions;
  std::size_t called = 0;
  int calls = 0;
};

/// The place of the one function that `use` calls in its object.
template <class Result, class Object, class... Others>
std::size_t place_called_by(Result (*use)(Object*, Others...)) {
  Decoy decoy{std::make_index_sequence<decoy_pointers>()};
  use(reinterpret_cast<Object*>(&decoy), Others{}...);
  if (decoy.calls != 1) throw std::runtime_error("it calls its backends in another way");
  return decoy.called;
}

}  // namespace

Places::Places(const Library& cpu)
    : init_backend{place_called_by(GGML_FUNCTION(cpu, ggml_backend_dev_init))},
      graph_compute{place_called_by(GGML_FUNCTION(cpu, ggml_backend_graph_compute_async))},
      free{place_called_by(GGML_FUNCTION(cpu, ggml_backend_free))},
      reference_(find_reference_flag(cpu)) {}

// This decoy has a context in every place but the first, which says what kind of backend it is.
std::optional<Places::Flag> Places::find_reference_flag(const Library& cpu) {
  const auto set_flag = cpu.find<void (*)(ggml_backend_t, bool)>("ggml_backend_cpu_set_use_ref");
  if (set_flag == nullptr) return std::nullopt;
  constexpr std::size_t context_bytes = 256;
  std::array<char, decoy_pointers * context_bytes> contexts{};
  std::array<void*, decoy_pointers> pointers{};
  for (std::size_t i = 0; i < decoy_pointers; ++i) pointers[i] = &contexts[i * context_bytes];
  auto* const decoy = reinterpret_cast<ggml_backend_t>(&pointers);

  const std::unique_ptr<ggml_backend, FreeBackend> real(GGML_FUNCTION(cpu, ggml_backend_cpu_init)(),
                                                        GGML_FUNCTION(cpu, ggml_backend_free));
  pointers[0] = GGML_FUNCTION(cpu, ggml_backend_guid)(real.get());
  if (real != nullptr && GGML_FUNCTION(cpu, ggml_backend_is_cpu)(decoy)) set_flag(decoy, true);
  const auto set = static_cast<std::size_t>(std::ranges::find(contexts, 1) - contexts.begin());
  if (set == contexts.size()) throw std::runtime_error("its CPU backend has another layout");
  return Flag{{set / context_bytes}, set % context_bytes};
}

bool Places::wants_reference(ggml_backend_t backend) const {
  return reference_ && reference_->context.get(backend)[reference_->offset] != 0;
}

}  // namespace kvattn::ggml
