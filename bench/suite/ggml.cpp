// What it costs to read ggml's tensors in place.
#include <kvattn/testing/accuracy.hpp>

#include "common/read_limit.hpp"
#include "ggml/attention_op.hpp"
#include "ggml/layer.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// The example's op and ggml's flash attention, both on ggml's threads and with llama.cpp's strides
/// and mask, against `Tiled` in the same format.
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
  AttentionOp op({}, threads);
  ggml_cgraph* const graphs[] = {
      layer.graph_of(op.build(layer.context(), layer.q, layer.k, layer.v, layer.mask)),
      layer.graph_of(layer.flash_attention())};
  ReadLimit evictor(0, true, threads);
  Samples samples[2];
  std::span<const float> outputs[2];
  run_rounds(state, setup, tiled, threads, [&] {
    for (std::size_t i = 0; i < 2; ++i) {
      evictor.finish_round(0);
      // ggml has threads of its own, and OpenMP's would spin beside them for a while.
      omp_pause_resource_all(omp_pause_soft);
      samples[i].take(true, [&] { outputs[i] = layer.compute(graphs[i]); });
    }
  });
  detail::RelativeError difference;
  difference.add(outputs[0], std::vector<double>(outputs[1].begin(), outputs[1].end()));
  if (difference.value() > 0.1) throw Error("the op disagrees with ggml's attention");
  state.counters["op_us"] = samples[0].median() * 1e6;
  state.counters["ggml_us"] = samples[1].median() * 1e6;
  state.counters["op_over_tiled"] = samples[0].over(tiled.measurement().attention);
  state.counters["ggml_over_op"] = samples[1].over(samples[0]);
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
