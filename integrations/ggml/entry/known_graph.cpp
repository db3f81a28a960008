#include "known_graph.hpp"

#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "../report.hpp"

namespace kvattn::ggml {

// Every other token has ones for its key and value, and the rest have zeros. The query weighs the
// first kind three times as much, so each output is 3/4.
bool gives_known_answer(const Library& cpu, ggml_backend_t backend) {
  constexpr int dim = 64;
  constexpr int tokens = 256;
  constexpr std::uint16_t half_one = 0x3c00;
  const std::unique_ptr<ggml_context, decltype(&ggml_free)> context(
      GGML_FUNCTION(cpu,
                    ggml_init)({.mem_size = 1 << 18, .mem_buffer = nullptr, .no_alloc = false}),
      GGML_FUNCTION(cpu, ggml_free));
  if (context == nullptr) return false;
  const auto tensor = [&](ggml_type type, int rows) {
    return GGML_FUNCTION(cpu, ggml_new_tensor_4d)(context.get(), type, dim, rows, 1, 1);
  };
  ggml_tensor* const query = tensor(GGML_TYPE_F32, 1);
  ggml_tensor* const keys = tensor(GGML_TYPE_F16, tokens);
  std::fill_n(static_cast<float*>(query->data), dim, std::log(3.0F));
  for (int i = 0; i < tokens * dim; ++i) {
    static_cast<std::uint16_t*>(keys->data)[i] = i / dim % 2 == 0 ? half_one : 0;
  }
  ggml_tensor* const node = GGML_FUNCTION(cpu, ggml_flash_attn_ext)(
      context.get(), query, keys, keys, nullptr, 1.0F / dim, 0, 0);
  const std::span output(static_cast<float*>(node->data), dim);
  std::ranges::fill(output, 0.0F);
  ggml_cgraph* const graph = GGML_FUNCTION(cpu, ggml_new_graph_custom)(context.get(), 8, false);
  GGML_FUNCTION(cpu, ggml_build_forward_expand)(graph, node);

  // A program may fork later, which OpenMP's threads do not survive.
  GGML_FUNCTION(cpu, ggml_backend_cpu_set_n_threads)(backend, 1);
  const report::Muted muted;
  return GGML_FUNCTION(cpu, ggml_backend_graph_compute)(backend, graph) == GGML_STATUS_SUCCESS &&
         std::ranges::all_of(output, [](float x) { return std::abs(x - 0.75F) < 0.01F; });
}

}  // namespace kvattn::ggml
