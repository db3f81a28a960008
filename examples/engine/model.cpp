#include "model.hpp"

#include <omp.h>

#include <cmath>

#include "files.hpp"

namespace engine {

Model::Model(const Path& folder, kvattn::Arithmetic arithmetic) : arithmetic_(arithmetic) {
  Checkpoint checkpoint(folder);
  config_ = checkpoint.config();
  const Index hidden = config_.hidden;
  const Index queries = config_.query_heads * config_.head_dim;
  const Index keys = config_.kv_heads * config_.head_dim;
  const Index wide = config_.intermediate;
  const Biases biases = config_.biases;
  embedding_ = stack(checkpoint, {{"model.embed_tokens", config_.vocabulary}}, hidden);
  for (Index i = 0; i < config_.layers; ++i) {
    const std::string layer = fmt::format("model.layers.{}.", i);
    const std::string attention = layer + "self_attn.";
    const std::string mlp = layer + "mlp.";
    Layer& added = layers_.emplace_back();
    added.attention_norm = checkpoint.read(layer + "input_layernorm.weight", {hidden});
    added.qkv = stack(checkpoint,
                      {{attention + "q_proj", queries},
                       {attention + "k_proj", keys},
                       {attention + "v_proj", keys}},
                      hidden, biases.qkv);
    added.output = stack(checkpoint, {{attention + "o_proj", hidden}}, queries, biases.output);
    added.mlp_norm = checkpoint.read(layer + "post_attention_layernorm.weight", {hidden});
    added.gate_and_up =
        stack(checkpoint, {{mlp + "gate_proj", wide}, {mlp + "up_proj", wide}}, hidden, biases.mlp);
    added.down = stack(checkpoint, {{mlp + "down_proj", hidden}}, wide, biases.mlp);
  }
  final_norm_ = checkpoint.read("model.norm.weight", {hidden});
  const auto read_head = [&] {
    return stack(checkpoint, {{"lm_head", config_.vocabulary}}, hidden);
  };
  if (!config_.tied_embeddings) head_ = read_head();
  fingerprint_ = checkpoint.fingerprint();
  // As in transformers, a stored head that differs from the embedding wins over the setting.
  if (config_.tied_embeddings && checkpoint.has("lm_head.weight")) {
    Linear stored = read_head();
    config_.tied_embeddings = stored.weights == embedding_.weights;
    if (!config_.tied_embeddings) head_ = std::move(stored);
  }
}

ModelCache Model::new_cache(const kvattn::CacheConfig& config, Index tokens) const {
  const std::vector layers(layers_.size(), kvattn::layer_spec(config, cache_shape()));
  ModelCache cache(layers, {.bytes = ModelCache::bytes_for(layers, tokens, /*step=*/tokens)});
  cache.create(0);
  return cache;
}

Matrix Model::run(std::span<const Token> tokens, ModelCache& cache, Feeding feeding) const {
  kvattn::Step step =
      cache.begin({{.queries = std::ssize(tokens), .parents = feeding.parents}}, tokens);
  Matrix states =
      forward(tokens, cache.length(0) + feeding.dropped, feeding.parents,
              [&](const Matrix& qkv, Index layer) { return attend(qkv, step, layer, feeding); });
  step.commit();
  return states;
}

/// All that a layer asks of kvattn.
Matrix Model::attend(const Matrix& qkv, kvattn::Step& step, Index layer, Feeding feeding) const {
  const Index tokens = qkv.cols();
  const Projections own = split(qkv, 0, tokens);
  Matrix outputs(config_.query_heads * config_.head_dim, tokens);
  const kvattn::Options options{
      .arithmetic = feeding.is_reference ? kvattn::Arithmetic::fast : arithmetic_,
      .sample_below = feeding.sample_below};
  step.attend(layer, own.keys, own.values, own.queries,
              kvattn::rows(outputs.data(), tokens, config_.query_heads, config_.head_dim), options,
              kvattn::OpenMP{omp_get_max_threads()});
  return outputs;
}

Model::Projections Model::split(const Matrix& qkv, Index first, Index tokens) const {
  const Index heads = config_.query_heads;
  const Index kv_heads = config_.kv_heads;
  const Index dim = config_.head_dim;
  const auto slice = [&](Index first_head, Index count) {
    return kvattn::rows(&qkv(first_head * dim, first), tokens, count, dim, {.token = qkv.rows()});
  };
  return {slice(0, heads), slice(heads, kv_heads), slice(heads + kv_heads, kv_heads)};
}

Matrix Model::forward(std::span<const Token> tokens, Index position, std::span<const Index> parents,
                      const Attention& attention) const {
  Matrix x = embed(tokens);
  const Eigen::ArrayXXf angles = rope_angles(position, x.cols(), parents);
  const Eigen::ArrayXXf cos = angles.cos();
  const Eigen::ArrayXXf sin = angles.sin();
  for (Index i = 0; const Layer& layer : layers_) {
    Matrix qkv = apply(layer.qkv, normalize(x, layer.attention_norm));
    rotate(qkv, cos, sin);
    x += apply(layer.output, attention(qkv, i++));
    x += apply(layer.down, activate(apply(layer.gate_and_up, normalize(x, layer.mlp_norm))));
  }
  return normalize(x, final_norm_);
}

void Model::prefill(std::span<const Token> tokens, ModelCache& cache, Index dropped) const {
  constexpr std::size_t chunk = 512;
  for (std::size_t first = 0; first < tokens.size(); first += chunk) {
    run(tokens.subspan(first, std::min(chunk, tokens.size() - first)), cache, {.dropped = dropped});
  }
}

Matrix Model::logits(const Matrix& states) const {
  return apply(config_.tied_embeddings ? embedding_ : head_, states);
}

Model::Linear Model::stack(Checkpoint& checkpoint, const std::vector<Part>& parts, Index inputs,
                           bool biased) {
  Linear all;
  for (const auto& [name, outputs] : parts) {
    const Weights weights = checkpoint.read(name + ".weight", {outputs, inputs});
    all.weights.conservativeResize(all.weights.rows() + outputs, inputs);
    all.weights.bottomRows(outputs) = weights;
    all.bias.conservativeResizeLike(Eigen::VectorXf::Zero(all.weights.rows()));
    if (biased && checkpoint.has(name + ".bias")) {  // transformers too takes a missing one as zero
      all.bias.tail(outputs) = checkpoint.read(name + ".bias", {outputs});
    }
  }
  return all;
}

/// Eigen would keep a single token's product on one thread, so the outputs are shared out here.
Matrix Model::apply(const Linear& linear, const Matrix& x) {
  Matrix y(linear.weights.rows(), x.cols());
#pragma omp parallel
  {
    const Index first = y.rows() * omp_get_thread_num() / omp_get_num_threads();
    const Index count = y.rows() * (omp_get_thread_num() + 1) / omp_get_num_threads() - first;
    y.middleRows(first, count).colwise() = linear.bias.segment(first, count);
    y.middleRows(first, count).noalias() += linear.weights.middleRows(first, count) * x;
  }
  return y;
}

Matrix Model::embed(std::span<const Token> tokens) const {
  Matrix x(config_.hidden, std::ssize(tokens));
  for (Index column = 0; const Token token : tokens) {
    if (token < 0 || token >= config_.vocabulary) fail("the model has no token {}", token);
    x.col(column++) = embedding_.weights.row(token).transpose();
  }
  return x;
}

Matrix Model::normalize(const Matrix& x, const Eigen::VectorXf& gains) const {
  Matrix y(x.rows(), x.cols());
  for (Index token = 0; token < x.cols(); ++token) {
    const float mean_square = x.col(token).squaredNorm() / static_cast<float>(x.rows());
    y.col(token) = gains.cwiseProduct(x.col(token) / std::sqrt(mean_square + config_.norm_epsilon));
  }
  return y;
}

/// [pair of dims][token], in float32 as the models were trained. A tree's node stands at its depth.
Eigen::ArrayXXf Model::rope_angles(Index first, Index count, std::span<const Index> parents) const {
  Eigen::ArrayX<Index> positions(count);
  for (Index token = 0; token < count; ++token) {
    const Index parent = parents.empty() ? token - 1 : parents[static_cast<std::size_t>(token)];
    positions[token] = parent < 0 ? first : positions[parent] + 1;
  }
  const auto dim = static_cast<float>(config_.head_dim);
  return Eigen::ArrayXXf::NullaryExpr(config_.head_dim / 2, count, [&](Index pair, Index token) {
    const float frequency = 1 / std::pow(config_.rope_base, static_cast<float>(2 * pair) / dim);
    return frequency * static_cast<float>(positions[token]);
  });
}

void Model::rotate(Matrix& qkv, const Eigen::ArrayXXf& cos, const Eigen::ArrayXXf& sin) const {
  const Index pairs = cos.rows();
  for (Index head = 0; head < config_.query_heads + config_.kv_heads; ++head) {
    auto low = qkv.middleRows(2 * pairs * head, pairs).array();
    auto high = qkv.middleRows(2 * pairs * head + pairs, pairs).array();
    const Eigen::ArrayXXf turned = low * cos - high * sin;
    high = high * cos + low * sin;
    low = turned;
  }
}

Matrix Model::activate(const Matrix& gate_and_up) const {
  const auto gate = gate_and_up.topRows(config_.intermediate).array();
  return gate / (1 + (-gate).exp()) * gate_and_up.bottomRows(config_.intermediate).array();
}

}  // namespace engine
