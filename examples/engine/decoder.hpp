// Decodes known tokens at little cost: they share the matrix products, and attend one at a time.
#pragma once

#include "model.hpp"

namespace engine {

class Decoder {
 public:
  /// It starts with a copy of the `prompt`'s sequence 0, and has room for so many `steps` more.
  Decoder(const Model& model, const ModelCache& prompt, const kvattn::CacheConfig& config,
          Index steps);

  /// Returns the logits after each token. If `seen` is given, it gets each layer's `qkv`.
  Matrix decode(std::span<const Token> tokens, float sample_below,
                std::vector<Matrix>* seen = nullptr);

  /// Appends some of the tokens that another decoder has `seen`.
  void append(const std::vector<Matrix>& seen, Index first, Index count);

  /// The seconds that the newest token, which is that one of `seen`, takes to attend in all layers.
  double time_attention(const std::vector<Matrix>& seen, Index token, float sample_below) const;

 private:
  kvattn::Rows output_rows(Matrix& outputs, Index token) const;

  const Model& model_;
  std::vector<kvattn::AnyDenseCache> layers_;
};

}  // namespace engine
