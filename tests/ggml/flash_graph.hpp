// A ggml graph of one flash attention node, which runs with the preloaded library or without it.
#pragma once

#include <kvattn/testing/accuracy.hpp>

#include <dlfcn.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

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

class FlashGraph {
 public:
  explicit FlashGraph(const NodeSpec& spec, int threads = 3)
      : spec_(spec),
        threads_(threads),
        context_(ggml_init({std::size_t{64} << 20, nullptr, false})) {
    ggml_cpu_init();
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
    graph = ggml_new_graph(context());
    ggml_build_forward_expand(graph, node);
    ggml_backend_cpu_set_n_threads(backend_.get(), threads);
    ggml_backend_cpu_set_abort_callback(backend_.get(), watch, this);
  }
  FlashGraph(const FlashGraph&) = delete;
  FlashGraph& operator=(const FlashGraph&) = delete;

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

  /// Against attention in float64, over the numbers as they were drawn and as they are stored.
  detail::Accuracy accuracy(std::span<const float> output) const {
    detail::Accuracy all;
    all.add(output, reference(&Array::drawn), reference(&Array::stored));
    return all;
  }

  ggml_tensor* node;
  ggml_cgraph* graph;
  bool aborts = false;     // after the first node
  bool was_taken = false;  // whether the node was a custom op during the last run

 private:
  static constexpr float scale = 0.125F;

  /// Its numbers are [sequence][token][head][dim].
  struct Array {
    ggml_tensor* tensor = nullptr;
    std::vector<float> drawn;
    std::vector<float> stored;
  };
  using Numbers = std::vector<float> Array::*;

  static bool watch(void* self) {
    auto& flash = *static_cast<FlashGraph*>(self);
    flash.was_taken = std::string_view(ggml_op_name(flash.node->op)) == "CUSTOM";
    return flash.aborts;
  }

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
  int threads_;
  ggml_context_ptr context_;
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  std::mt19937 random_{7};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same inputs in each run
  Array q_;
  Array k_;
  Array v_;
  std::vector<float> sinks_;
  std::vector<std::uint8_t> work_;
};

}  // namespace kvattn::tests
