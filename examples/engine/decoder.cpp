#include "decoder.hpp"

#include <omp.h>

#include "stopwatch.hpp"

namespace engine {

Decoder::Decoder(const Model& model, const ModelCache& prompt, const kvattn::CacheConfig& config,
                 Index steps)
    : model_(model) {
  const ModelConfig& sizes = model.config();
  const Index length = prompt.length(0);
  Matrix keys(sizes.kv_heads * sizes.head_dim, length);
  Matrix values(keys.rows(), length);
  const auto rows = [&](Matrix& x) {
    return kvattn::rows(x.data(), length, sizes.kv_heads, sizes.head_dim);
  };
  for (Index layer = 0; layer < sizes.layers; ++layer) {
    prompt.read(layer, 0, 0, rows(keys), rows(values));
    layers_.push_back(make_dense_cache(config, model.cache_shape(), {.capacity = length + steps}));
    layers_.back().append(0, rows(keys), rows(values));
  }
}

Matrix Decoder::decode(std::span<const Token> tokens, float sample_below,
                       std::vector<Matrix>* seen) {
  const ModelConfig& sizes = model_.config();
  const auto attention = [&](const Matrix& qkv, Index layer) {
    if (seen != nullptr) seen->push_back(qkv);
    Matrix outputs(sizes.query_heads * sizes.head_dim, qkv.cols());
    for (Index token = 0; token < qkv.cols(); ++token) {
      const Model::Projections own = model_.split(qkv, token, 1);
      append_and_attend(layers_[static_cast<std::size_t>(layer)], 0, own.keys, own.values,
                        own.queries, output_rows(outputs, token), {.sample_below = sample_below},
                        kvattn::OpenMP{omp_get_max_threads()});
    }
    return outputs;
  };
  return model_.logits(model_.forward(tokens, layers_[0].length(0), {}, attention));
}

void Decoder::append(const std::vector<Matrix>& seen, Index first, Index count) {
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    const Model::Projections own = model_.split(seen[layer], first, count);
    layers_[layer].append(0, own.keys, own.values);
  }
}

double Decoder::time_attention(const std::vector<Matrix>& seen, Index token,
                               float sample_below) const {
  Matrix outputs(model_.config().query_heads * model_.config().head_dim, 1);
  return seconds_for([&] {
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
      attend(layers_[layer], 0, model_.split(seen[layer], token, 1).queries,
             output_rows(outputs, 0), {.sample_below = sample_below},
             kvattn::OpenMP{omp_get_max_threads()});
    }
  });
}

kvattn::Rows Decoder::output_rows(Matrix& outputs, Index token) const {
  return kvattn::rows(&outputs(0, token), 1, model_.config().query_heads, model_.config().head_dim);
}

}  // namespace engine
