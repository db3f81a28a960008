// A Llama or Qwen2 model in float32, with Eigen for its products and kvattn for its attention.
#pragma once

#include <functional>
#include <span>

#include "checkpoint.hpp"

namespace engine {

/// Activations, with a column for each token.
using Matrix = Eigen::MatrixXf;

using kvattn::ModelCache;

/// How a layer takes the tokens that it is given.
struct Feeding {
  bool is_reference = false;  // if so, attention always uses `Arithmetic::fast`
  /// How many tokens were erased from the cache. The keys that stay keep their rotary positions,
  /// so new tokens go on counting.
  Index dropped = 0;
  std::span<const Index> parents = {};  // if the tokens are a draft tree
  float sample_below = 0;               // as in `kvattn::Options`
};

class Model {
 public:
  explicit Model(const std::filesystem::path& folder,
                 kvattn::Arithmetic arithmetic = kvattn::Arithmetic::fast);

  const ModelConfig& config() const { return config_; }
  kvattn::Shape cache_shape() const { return {config_.kv_heads, config_.head_dim}; }

  /// For prompt files. It is the same only for weights that give the same keys and values.
  std::uint64_t fingerprint() const { return fingerprint_; }

  /// It has room for so many tokens, and an empty sequence 0 for the text.
  ModelCache new_cache(const kvattn::CacheConfig& config, Index tokens) const;

  /// Appends tokens to the cache, and returns their final states.
  Matrix run(std::span<const Token> tokens, ModelCache& cache, Feeding feeding = {}) const;

  /// The same for any number of tokens, in chunks, and without the states. It never samples, not
  /// even for a last chunk of one token, so a prompt file serves for any `sample_below`.
  void prefill(std::span<const Token> tokens, ModelCache& cache, Index dropped = 0) const;

  /// Returns a layer's attention outputs. Each column of `qkv` has a token's queries, keys and
  /// values.
  using Attention = std::function<Matrix(const Matrix& qkv, Index layer)>;

  /// `run` without its cache, for tokens that start at `position`.
  Matrix forward(std::span<const Token> tokens, Index position, std::span<const Index> parents,
                 const Attention& attention) const;

  struct Projections {
    kvattn::ConstRows queries;
    kvattn::ConstRows keys;
    kvattn::ConstRows values;
  };

  /// Those of some tokens, which stay where the product left them.
  Projections split(const Matrix& qkv, Index first, Index tokens) const;

  Matrix logits(const Matrix& states) const;

 private:
  struct Linear {
    Weights weights;
    Eigen::VectorXf bias;
  };

  struct Layer {
    Eigen::VectorXf attention_norm;
    Linear qkv;
    Linear output;
    Eigen::VectorXf mlp_norm;
    Linear gate_and_up;
    Linear down;
  };

  /// The outputs of a tensor that is stacked with others.
  struct Part {
    std::string name;
    Index outputs;
  };

  static Linear stack(Checkpoint& checkpoint, const std::vector<Part>& parts, Index inputs,
                      bool biased = false);
  static Matrix apply(const Linear& linear, const Matrix& x);
  Matrix embed(std::span<const Token> tokens) const;
  Matrix normalize(const Matrix& x, const Eigen::VectorXf& gains) const;
  Eigen::ArrayXXf rope_angles(Index first, Index count, std::span<const Index> parents) const;
  void rotate(Matrix& qkv, const Eigen::ArrayXXf& cos, const Eigen::ArrayXXf& sin) const;
  Matrix attend(const Matrix& qkv, kvattn::Step& step, Index layer, Feeding feeding) const;
  Matrix activate(const Matrix& gate_and_up) const;

  kvattn::Arithmetic arithmetic_;
  ModelConfig config_;
  std::uint64_t fingerprint_ = 0;
  Linear embedding_;
  std::vector<Layer> layers_;
  Eigen::VectorXf final_norm_;
  Linear head_;  // empty if the embedding serves as it
};

}  // namespace engine
