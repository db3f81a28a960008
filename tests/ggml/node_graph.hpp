// A ggml graph that ends in one node, and runs with the preloaded library or without it.
#pragma once

#include <kvattn/testing/accuracy.hpp>

#include <dlfcn.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <bit>
#include <cstring>
#include <random>
#include <vector>

namespace kvattn::tests {

/// `ggml_flash_attn_ext_rows`, or null in a release without it.
inline auto flash_attention_with_rows() {
  using Tensor = ggml_tensor*;
  return reinterpret_cast<Tensor (*)(ggml_context*, Tensor, Tensor, Tensor, Tensor, Tensor, float,
                                     float, float)>(
      dlsym(RTLD_DEFAULT, "ggml_flash_attn_ext_rows"));
}

/// All that llama.cpp offers for its cache, as far as this ggml has them.
inline std::vector<ggml_type> cache_types() {
  std::vector<ggml_type> types = {GGML_TYPE_F32,  GGML_TYPE_F16,  GGML_TYPE_BF16,
                                  GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1,
                                  GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_IQ4_NL};
  // f8_e4m3 is newer than row lists, and than the headers here.
  if (flash_attention_with_rows() != nullptr) types.push_back(std::bit_cast<ggml_type>(43));
  return types;
}

/// A direct call of ggml is stock, and a backend takes kvattn's way.
enum class Side { stock, preloaded };

class NodeGraph {
 public:
  explicit NodeGraph(int threads)
      : threads_(threads), context_(ggml_init({std::size_t{64} << 20, nullptr, false})) {
    ggml_cpu_init();
    graph = ggml_new_graph(context());
    ggml_backend_cpu_set_n_threads(backend_.get(), threads);
    ggml_backend_cpu_set_abort_callback(backend_.get(), watch, this);
  }
  NodeGraph(const NodeGraph&) = delete;
  NodeGraph& operator=(const NodeGraph&) = delete;

  ggml_context* context() const { return context_.get(); }

  ggml_status compute(Side side) {
    was_taken = false;
    std::memset(node->data, 0xff, ggml_nbytes(node));
    if (side == Side::preloaded) return ggml_backend_graph_compute(backend_.get(), graph);
    ggml_cplan plan = ggml_graph_plan(graph, threads_, nullptr);
    work_.resize(plan.work_size + 1);
    plan.work_data = work_.data();
    plan.abort_callback = watch;
    plan.abort_callback_data = this;
    return ggml_graph_compute(graph, &plan);
  }

  /// Makes the graph anew, from these nodes and then the `node`.
  void rebuild(std::initializer_list<ggml_tensor*> earlier = {}) const {
    ggml_graph_clear(graph);
    for (ggml_tensor* const each : earlier) ggml_build_forward_expand(graph, each);
    ggml_build_forward_expand(graph, node);
  }

  std::vector<float> output(Side side) {
    if (compute(side) != GGML_STATUS_SUCCESS) return {};
    const auto* const first = static_cast<const float*>(node->data);
    return {first, first + ggml_nelements(node)};
  }

  ggml_tensor* node = nullptr;
  ggml_cgraph* graph;
  bool aborts = false;     // after the first node
  bool was_taken = false;  // whether the node was a custom op during the last run

 protected:
  /// Its numbers are [sequence][token][head][dim].
  struct Array {
    ggml_tensor* tensor = nullptr;
    std::vector<float> drawn;
    std::vector<float> stored;
  };

  std::vector<float> normal(Index count, float mean = 0) {
    std::vector<float> numbers(detail::to_size(count));
    std::normal_distribution<float> distribution(mean);
    for (float& number : numbers) number = distribution(random_);
    return numbers;
  }

  Array by_token(ggml_type type, std::array<std::int64_t, 4> lengths) {
    ggml_tensor* const tensor = ggml_new_tensor(context(), type, 4, lengths.data());
    Array array{ggml_permute(context(), tensor, 0, 2, 1, 3), normal(ggml_nelements(tensor)), {}};
    array.stored = array.drawn;
    ggml_quantize_chunk(type, array.drawn.data(), tensor->data, 0, ggml_nrows(tensor), lengths[0],
                        nullptr);
    if (type != GGML_TYPE_F32) {
      ggml_get_type_traits(type)->to_float(tensor->data, array.stored.data(),
                                           ggml_nelements(tensor));
    }
    return array;
  }

 private:
  static bool watch(void* self) {
    auto& own = *static_cast<NodeGraph*>(self);
    own.was_taken = std::string_view(ggml_op_name(own.node->op)) == "CUSTOM";
    return own.aborts;
  }

  int threads_;
  ggml_context_ptr context_;
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  std::mt19937 random_{7};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same inputs in each run
  std::vector<std::uint8_t> work_;
};

}  // namespace kvattn::tests
