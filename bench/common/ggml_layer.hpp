// One layer's queries, cache and mask in ggml, laid out as llama.cpp lays them out.
#pragma once

#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <cmath>
#include <cstdint>
#include <span>
#include <stdexcept>

namespace kvattn::bench {

struct LayerShape {
  std::int64_t sequences = 1;
  std::int64_t queries = 1;  // in each; they are its last tokens
  std::int64_t tokens = 1;
  std::int64_t query_heads = 32;
  std::int64_t heads = 8;
  std::int64_t dim = 128;
};

class GgmlLayer {
 public:
  // As ggml_flash_attn_ext takes them:
  ggml_tensor* q;
  ggml_tensor* k;
  ggml_tensor* v;
  ggml_tensor* mask;

  /// The cache is padded to a multiple of 256 tokens, which the causal mask hides.
  GgmlLayer(const LayerShape& shape, ggml_type key_type, ggml_type value_type, int threads)
      : backend_(ggml_backend_cpu_init()) {
    const auto [sequences, queries, tokens, query_heads, heads, dim] = shape;
    const std::int64_t room = (tokens + 255) / 256 * 256;
    const std::int64_t floats =
        sequences * (2 * room * heads * dim + queries * (8 * query_heads * dim + room));
    context_.reset(ggml_init({static_cast<std::size_t>(4 * floats + (1 << 22)), nullptr, false}));
    ggml_backend_cpu_set_n_threads(backend_.get(), threads);

    // In memory, each token's heads lie together.
    const auto by_token = [&](ggml_type type, std::int64_t count, std::int64_t head_count) {
      ggml_tensor* const tensor =
          ggml_new_tensor_4d(context(), type, shape.dim, head_count, count, shape.sequences);
      return ggml_permute(context(), ggml_set_zero(tensor), 0, 2, 1, 3);
    };
    q = by_token(GGML_TYPE_F32, queries, query_heads);
    k = by_token(key_type, room, heads);
    v = by_token(value_type, room, heads);
    mask = ggml_new_tensor_4d(context(), GGML_TYPE_F16, room, queries, 1, sequences);
    auto* const cells = static_cast<ggml_fp16_t*>(mask->data);
    for (std::int64_t i = 0; i < ggml_nelements(mask); ++i) {
      const std::int64_t position = tokens - queries + i / room % queries;
      cells[i] = ggml_fp32_to_fp16(i % room <= position ? 0 : -INFINITY);
    }
  }

  ggml_context* context() const { return context_.get(); }

  /// Stores [token][head][dim] numbers in q, k or v, from token `first` of a sequence on.
  static void store(ggml_tensor* tensor, std::int64_t sequence, std::int64_t first,
                    std::span<const float> numbers) {
    ggml_quantize_chunk(tensor->type, numbers.data(), token_at(tensor, sequence, first), 0,
                        std::ssize(numbers) / tensor->ne[0], tensor->ne[0], nullptr);
  }

  static char* token_at(const ggml_tensor* tensor, std::int64_t sequence, std::int64_t token) {
    return static_cast<char*>(tensor->data) + static_cast<std::size_t>(sequence) * tensor->nb[3] +
           static_cast<std::size_t>(token) * tensor->nb[1];
  }

  /// ggml's own attention.
  ggml_tensor* flash_attention() const {
    const float scale = 1 / std::sqrt(static_cast<float>(q->ne[0]));
    ggml_tensor* const output = ggml_flash_attn_ext(context(), q, k, v, mask, scale, 0, 0);
    ggml_flash_attn_ext_set_prec(output, GGML_PREC_F32);
    return output;
  }

  ggml_cgraph* graph_of(ggml_tensor* output) const {
    ggml_cgraph* const graph = ggml_new_graph(context());
    ggml_build_forward_expand(graph, output);
    return graph;
  }

  /// Returns the graph's output.
  std::span<const float> compute(ggml_cgraph* graph) const {
    if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS) {
      throw std::runtime_error("ggml could not compute the graph");
    }
    const ggml_tensor* const output = ggml_graph_node(graph, -1);
    return {static_cast<const float*>(output->data),
            static_cast<std::size_t>(ggml_nelements(output))};
  }

 private:
  ggml_backend_ptr backend_;
  ggml_context_ptr context_;
};

}  // namespace kvattn::bench
