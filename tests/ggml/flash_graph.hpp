// A ggml graph of one flash attention node, and what that should give.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>

#include "node_graph.hpp"

namespace kvattn::tests {

struct MaskCell {
  Index key;
  Index query;
  Index head;
  Index sequence;
};

struct NodeSpec {
  ggml_type keys = GGML_TYPE_F16;
  ggml_type values = GGML_TYPE_F16;
  Index queries = 1;
  Index tokens = 512;
  Index query_heads = 8;
  Index heads = 2;
  Index key_dim = 64;
  Index value_dim = 64;
  Index sequences = 1;
  /// A cell of the mask. Without this function there is no mask.
  std::function<float(MaskCell)> mask = {};
  /// With this, all sequences share one stream of twice the tokens. It gives the row for a column
  /// of the mask, or -1.
  std::function<Index(MaskCell)> row = {};
  Index mask_heads = 1;
  bool casts_mask = false;  // from float32, in the graph
  bool has_sinks = false;
  float softcap = 0;
  float max_bias = 0;
  bool latent = false;           // the values are a view of the keys
  bool queries_by_head = false;  // in memory; llama.cpp has them by token
};

/// For queries that start at position `first`, and see `window` keys.
inline auto causal(Index first, Index window = 1 << 20) {
  return [=](MaskCell cell) {
    const Index behind = first + cell.query - cell.key;
    return behind >= 0 && behind < window ? 0 : -INFINITY;
  };
}

class FlashGraph : public NodeGraph {
 public:
  explicit FlashGraph(const NodeSpec& spec, int threads = 3) : NodeGraph(threads), spec_(spec) {
    q_ = by_token(GGML_TYPE_F32, {spec.key_dim, spec.query_heads, spec.queries, spec.sequences});
    const Index rows = spec.row ? 2 * spec.tokens : spec.tokens;
    const Index streams = spec.row ? 1 : spec.sequences;
    k_ = by_token(spec.keys, {spec.key_dim, spec.heads, rows, streams});
    v_ = spec.latent ? k_ : by_token(spec.values, {spec.value_dim, spec.heads, rows, streams});
    ggml_tensor* const q = spec.queries_by_head ? ggml_cont(context(), q_.tensor) : q_.tensor;
    ggml_tensor* const k = k_.tensor;
    ggml_tensor* const v = spec.latent
                               ? ggml_view_4d(context(), k, spec.value_dim, rows, spec.heads,
                                              streams, k->nb[1], k->nb[2], k->nb[3], 0)
                               : v_.tensor;
    node = spec.row ? flash_attention_with_rows()(context(), q, k, v, make_mask(), make_rows(),
                                                  scale, 0, spec.softcap)
                    : ggml_flash_attn_ext(context(), q, k, v, make_mask(), scale, spec.max_bias,
                                          spec.softcap);
    if (spec.has_sinks) {
      sinks_ = normal(spec.query_heads, 3);
      ggml_tensor* const sinks = ggml_new_tensor_1d(context(), GGML_TYPE_F32, spec.query_heads);
      std::memcpy(sinks->data, sinks_.data(), ggml_nbytes(sinks));
      ggml_flash_attn_ext_add_sinks(node, sinks);
    }
    rebuild();
  }

  /// Against attention in float64, over the numbers as they were drawn and as they are stored.
  detail::Accuracy accuracy(std::span<const float> output) const {
    detail::Accuracy all;
    all.add(output, reference(&Array::drawn), reference(&Array::stored));
    return all;
  }

 private:
  static constexpr float scale = 0.125F;

  using Numbers = std::vector<float> Array::*;

  ggml_tensor* make_mask() const {
    if (!spec_.mask) return nullptr;
    const Index rows = detail::round_up(spec_.queries, 64);  // as older releases of ggml demand
    std::vector<float> cells;
    for (Index i = 0; i < rows * spec_.mask_heads * spec_.sequences; ++i) {
      for (Index key = 0; key < spec_.tokens; ++key) {
        cells.push_back(
            spec_.mask({key, i % rows, i / rows % spec_.mask_heads, i / rows / spec_.mask_heads}));
      }
    }
    ggml_tensor* const mask =
        ggml_new_tensor_4d(context(), spec_.casts_mask ? GGML_TYPE_F32 : GGML_TYPE_F16,
                           spec_.tokens, rows, spec_.mask_heads, spec_.sequences);
    ggml_quantize_chunk(mask->type, cells.data(), mask->data, 0, ggml_nrows(mask), spec_.tokens,
                        nullptr);
    return spec_.casts_mask ? ggml_cast(context(), mask, GGML_TYPE_F16) : mask;
  }

  ggml_tensor* make_rows() const {
    ggml_tensor* const rows =
        ggml_new_tensor_2d(context(), GGML_TYPE_I32, spec_.tokens, spec_.sequences);
    for (Index i = 0; i < ggml_nelements(rows); ++i) {
      static_cast<std::int32_t*>(rows->data)[i] =
          static_cast<std::int32_t>(spec_.row({i % spec_.tokens, 0, 0, i / spec_.tokens}));
    }
    return rows;
  }

  std::vector<double> reference(Numbers numbers) const {
    std::vector<double> all;
    for (Index i = 0; i < spec_.sequences * spec_.queries * spec_.query_heads; ++i) {
      const Index row = i / spec_.query_heads;
      const std::vector<double> one = reference_row(
          numbers, {0, row % spec_.queries, i % spec_.query_heads, row / spec_.queries});
      all.insert(all.end(), one.begin(), one.end());
    }
    return all;
  }

  std::vector<double> reference_row(Numbers numbers, MaskCell at) const {
    const auto row = [&](const Array& array, Index sequence, Index token, Index head) {
      const auto* const lengths = array.tensor->ne;
      return (array.*numbers).data() +
             ((sequence * lengths[1] + token) * lengths[2] + head) * lengths[0];
    };
    const float* const query = row(q_, at.sequence, at.query, at.head);
    const Index head = at.head / (spec_.query_heads / spec_.heads);
    std::vector<double> output(detail::to_size(spec_.value_dim));
    double total = spec_.has_sinks ? std::exp(double{sinks_[detail::to_size(at.head)]}) : 0;
    for (Index key = 0; key < spec_.tokens; ++key) {
      const double bias =
          spec_.mask ? spec_.mask({key, at.query, at.head % spec_.mask_heads, at.sequence}) : 0;
      if (std::isinf(bias)) continue;
      const Index stream = spec_.row ? 0 : at.sequence;
      const Index token = spec_.row ? spec_.row({key, 0, 0, at.sequence}) : key;
      double score = scale * std::inner_product(query, query + spec_.key_dim,
                                                row(k_, stream, token, head), 0.0);
      if (spec_.softcap != 0) score = spec_.softcap * std::tanh(score / spec_.softcap);
      const double weight = std::exp(score + bias);
      total += weight;
      const float* value = row(v_, stream, token, head);
      for (double& sum : output) sum += weight * *value++;
    }
    for (double& sum : output) sum = total == 0 ? 0 : sum / total;
    return output;
  }

  NodeSpec spec_;
  Array q_;
  Array k_;
  Array v_;
  std::vector<float> sinks_;
};

}  // namespace kvattn::tests
