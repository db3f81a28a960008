// What it costs to read ggml's tensors in place.
#include <kvattn/interop/ggml.hpp>
#include <kvattn/testing/accuracy.hpp>

#include "common/ggml_layer.hpp"
#include "common/read_limit.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// kvattn and ggml's flash attention on the same tensors, with llama.cpp's strides and mask,
/// against `Tiled` in the same format.
void against_ggml(benchmark::State& state, const Setup& setup, ggml_type type, int threads) {
  const Workload& workload = setup.workload;
  const Shape& shape = workload.shape;
  Inputs inputs(workload);
  Candidate tiled(setup.choice(), inputs, threads);
  const GgmlLayer layer({1, 1, workload.tokens, workload.query_heads, shape.heads, shape.key_dim},
                        type, type, threads);
  GgmlLayer::store(layer.q, 0, 0, inputs.queries().data);
  const auto numbers = [](const ConstRows& packed) {
    return std::span(static_cast<const float*>(packed.data),
                     detail::to_size(packed.tokens * packed.token_stride));
  };
  for (Index t = 0; t < workload.tokens; t += Inputs::chunk) {
    GgmlLayer::store(layer.k, 0, t, numbers(inputs.keys(0, t, Inputs::chunk)));
    GgmlLayer::store(layer.v, 0, t, numbers(inputs.values(0, t, Inputs::chunk)));
  }
  ggml_cgraph* const graph = layer.graph_of(layer.flash_attention());
  Tensor ours(1, workload.query_heads, shape.value_dim);
  std::span<const float> theirs;
  ReadLimit evictor(0, true, threads);
  Samples in_place;
  Samples stock;
  run_rounds(state, setup, tiled, threads, [&] {
    evictor.finish_round(0);
    in_place.take(true, [&] {
      attend(view_from_ggml(layer.k, layer.v), {{.bias = bias_from_ggml(layer.mask, 0, 1)}},
             queries_from_ggml(layer.q), ours, {.causal = false}, OpenMP{threads});
    });
    evictor.finish_round(0);
    // ggml has threads of its own, and OpenMP's would spin beside them for a while.
    omp_pause_resource_all(omp_pause_soft);
    stock.take(true, [&] { theirs = layer.compute(graph); });
  });
  detail::RelativeError difference;
  difference.add(ours.data, std::vector<double>(theirs.begin(), theirs.end()));
  if (difference.value() > 0.1) throw Error("kvattn disagrees with ggml's attention");
  state.counters["in_place_us"] = in_place.median() * 1e6;
  state.counters["ggml_us"] = stock.median() * 1e6;
  state.counters["in_place_over_tiled"] = in_place.over(tiled.measurement().attention);
  state.counters["ggml_over_in_place"] = stock.over(in_place);
}

}  // namespace

void register_ggml_benchmarks(int threads) {
  for (const auto& pair :
       {std::pair(Precision::f16, GGML_TYPE_F16), std::pair(Precision::s8, GGML_TYPE_Q8_0),
        std::pair(Precision::s4, GGML_TYPE_Q4_0)}) {
    const Setup setup{find_workload("llama3-8b"), pair.first};
    add_benchmark("ggml/llama3-8b", setup, [=](benchmark::State& state) {
      against_ggml(state, setup, pair.second, threads);
    });
  }
}

}  // namespace kvattn::bench
