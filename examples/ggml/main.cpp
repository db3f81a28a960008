// Runs kvattn on ggml's tensors and threads, and compares it with ggml's own attention.
#include <cstdio>
#include <random>

#include "ggml/attention_op.hpp"
#include "ggml/layer.hpp"

namespace {

std::vector<float> normal_numbers(std::int64_t count, std::mt19937& random) {
  std::vector<float> numbers(static_cast<std::size_t>(count));
  std::normal_distribution<float> normal;
  for (float& x : numbers) x = normal(random);
  return numbers;
}

/// The relative L2 distance between the two, with a cache of this type.
double difference(ggml_type type, unsigned seed) {
  constexpr int threads = 2;
  const LayerShape shape{.queries = 3, .tokens = 1000};
  const GgmlLayer layer(shape, type, type, threads);
  std::mt19937 random(seed);
  GgmlLayer::store(layer.q, 0, 0, normal_numbers(ggml_nelements(layer.q), random));
  for (ggml_tensor* const side : {layer.k, layer.v}) {
    GgmlLayer::store(side, 0, 0, normal_numbers(shape.tokens * shape.heads * shape.dim, random));
  }

  AttentionOp op({}, threads);
  ggml_tensor* const output = op.build(layer.context(), layer.q, layer.k, layer.v, layer.mask);
  const std::span<const float> ours = layer.compute(layer.graph_of(output));
  if (!op.error().empty()) throw std::runtime_error(op.error());
  const std::span<const float> theirs = layer.compute(layer.graph_of(layer.flash_attention()));

  double distance = 0;
  double norm = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    distance += std::pow(ours[i] - theirs[i], 2);
    norm += std::pow(theirs[i], 2);
  }
  return std::sqrt(distance / norm);
}

}  // namespace

int main() try {
  // What storing such numbers costs. ggml sums an f16 cache's values in f16, which costs it more.
  constexpr std::pair<ggml_type, double> errors[] = {{GGML_TYPE_F16, 8e-3},
                                                     {GGML_TYPE_BF16, 4e-3},
                                                     {GGML_TYPE_Q8_0, 8e-3},
                                                     {GGML_TYPE_Q4_0, 0.12}};
  bool agrees = true;
  for (const auto& [type, error] : errors) {
    const double found = difference(type, 1);
    std::printf("%-4s  differs from ggml by %.1e\n", ggml_type_name(type), found);
    agrees = agrees && found < error;
  }
  return agrees ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
