// ggml's side: flash attention, or matmul, softmax, matmul over transposed values.
// KVATTN_OLD_GGML is for the interface from before ggml-cpu.h, which ik_llama.cpp has.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml.h>
#ifndef KVATTN_OLD_GGML
#include <ggml-cpu.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "native.hpp"

namespace {

using Index = std::int64_t;

ggml_type type_named(std::string_view name) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0}) {
    if (name == ggml_type_name(type)) return type;
  }
  return GGML_TYPE_Q4_0;
}

Index round_up(Index count, Index step) { return (count + step - 1) / step * step; }

char* address(const ggml_tensor* tensor, Index i1, Index i2 = 0, Index i3 = 0) {
  const auto stride = [&](int axis) { return static_cast<Index>(tensor->nb[axis]); };
  return static_cast<char*>(tensor->data) + i1 * stride(1) + i2 * stride(2) + i3 * stride(3);
}

#ifdef GGML_KQ_MASK_PAD
constexpr Index mask_row_multiple = GGML_KQ_MASK_PAD;
#else
constexpr Index mask_row_multiple = 1;
#endif

ggml_from_float_t encoder(ggml_type type) {
#ifdef KVATTN_OLD_GGML
  return ggml_internal_get_type_traits(type).from_float;
#else
  return ggml_get_type_traits_cpu(type)->from_float;
#endif
}

/// Asks for sums in float32, as llama.cpp does. The function's name depends on the release.
void sum_in_floats(auto* node) {
  if constexpr (requires { ggml_prec_set_acc(node, GGML_PREC_F32); }) {
    ggml_prec_set_acc(node, GGML_PREC_F32);
  } else if (node->op == GGML_OP_MUL_MAT) {
    ggml_mul_mat_set_prec(node, GGML_PREC_F32);
  } else {
    ggml_flash_attn_ext_set_prec(node, GGML_PREC_F32);
  }
}

/// One layer's tensors and graph. Shapes are in ggml's order, innermost first.
class Layer {
 public:
  /// Copies the cache of `filled`, if there is one, which is quicker than encoding it again.
  Layer(const peers::Job& job, ggml_context* context, ggml_backend_t backend, const Layer* filled)
      : job_(job),
        flash_(std::string_view(job.method) == "flash"),
        length_(padded(job.tokens)),
        context_(context),
        scratch_(ggml_gallocr_new(ggml_backend_cpu_buffer_type())) {
    keys_ = new_cache(job.dim, /*transposed=*/false);
    values_ = shares_keys() ? crop(keys_, job.value_dim(), length_)
                            : new_cache(job.value_dim(), /*transposed=*/!flash_);
    queries_ = ggml_new_tensor_4d(context, GGML_TYPE_F32, job.dim, job.query_heads, job.queries,
                                  job.sequences);
    if (job.queries > 1 || job.padding > 0) {
      mask_ = ggml_new_tensor_2d(context, flash_ ? GGML_TYPE_F16 : GGML_TYPE_F32, length_,
                                 round_up(mask_rows(), mask_row_multiple));
    }
    buffer_.reset(ggml_backend_alloc_ctx_tensors(context, backend));
    ggml_backend_buffer_clear(buffer_.get(), 0);

    std::memcpy(queries_->data, job.query_data, ggml_nbytes(queries_));
    if (mask_ != nullptr) fill_mask();
    if (filled != nullptr) {
      std::memcpy(keys_->data, filled->keys_->data, ggml_nbytes(keys_));
      if (!shares_keys()) std::memcpy(values_->data, filled->values_->data, ggml_nbytes(values_));
    } else {
      fill_cache(keys_, job.key_data, job.dim, /*transposed=*/false);
      if (!shares_keys()) {
        fill_cache(values_, job.value_data, job.value_dim(), /*transposed=*/!flash_);
      }
    }

    graph_ = ggml_new_graph(context);
    for (Index call = 0; call < job.chain; ++call) {
      output_ = flash_ ? flash_attention() : matmul_attention();
      ggml_build_forward_expand(graph_, output_);
    }
    ggml_set_output(output_);
    ggml_gallocr_alloc_graph(scratch_.get(), graph_);
  }

  ggml_cgraph* graph() const { return graph_; }
  const ggml_tensor* output() const { return output_; }

 private:
  Index padded(Index tokens) const { return round_up(tokens, std::max<Index>(1, job_.padding)); }
  Index mask_rows() const { return job_.folded ? job_.query_heads / job_.kv_heads : job_.queries; }
  bool shares_keys() const { return job_.latent_dim > 0 && flash_; }

  ggml_tensor* crop(ggml_tensor* all, Index n0, Index n1) const {
    return ggml_view_4d(context_, all, n0, n1, job_.kv_heads, job_.sequences, all->nb[1],
                        all->nb[2], all->nb[3], 0);
  }

  ggml_tensor* swap_heads(ggml_tensor* tensor) const {
    return ggml_permute(context_, tensor, 0, 2, 1, 3);
  }

  /// A view of [dim][token][head][sequence], or with the first two swapped if transposed.
  ggml_tensor* new_cache(Index dims, bool transposed) const {
    const Index capacity = padded(round_up(job_.capacity, 32));
    const auto make = [&](Index n0, Index n1, Index n2) {
      return ggml_new_tensor_4d(context_, type_named(job_.cache), n0, n1, n2, job_.sequences);
    };
    if (transposed) return crop(make(capacity, dims, job_.kv_heads), length_, dims);
    return crop(job_.head_major ? make(dims, capacity, job_.kv_heads)
                                : swap_heads(make(dims, job_.kv_heads, capacity)),
                dims, length_);
  }

  void fill_cache(const ggml_tensor* cache, const float* data, Index dims, bool transposed) const {
    const auto encode = encoder(cache->type);
    std::vector<std::uint16_t> row(static_cast<std::size_t>(dims));
    for (Index i = 0; i < job_.sequences * job_.tokens * job_.kv_heads; ++i) {
      const Index head = i % job_.kv_heads;
      const Index token = i / job_.kv_heads % job_.tokens;
      const Index sequence = i / job_.kv_heads / job_.tokens;
      if (!transposed) {
        encode(data + i * dims, address(cache, token, head, sequence), dims);
        continue;
      }
      encode(data + i * dims, row.data(), dims);
      for (Index dim = 0; dim < dims; ++dim) {
        std::memcpy(address(cache, dim, head, sequence) + 2 * token, row.data() + dim, 2);
      }
    }
  }

  void fill_mask() const {
    std::vector<float> row(static_cast<std::size_t>(length_));
    for (Index i = 0; i < mask_rows(); ++i) {
      const Index visible = job_.tokens - job_.queries + i % job_.queries + 1;
      std::fill(std::fill_n(row.begin(), visible, 0.0F), row.end(), -INFINITY);
      if (flash_) {
        encoder(GGML_TYPE_F16)(row.data(), address(mask_, i), length_);
      } else {
        std::memcpy(address(mask_, i), row.data(), mask_->nb[1]);
      }
    }
  }

  /// [dim][query][head][sequence]
  ggml_tensor* query_rows() const {
    if (!job_.folded) return swap_heads(queries_);
    return ggml_reshape_4d(context_, queries_, job_.dim, job_.query_heads / job_.kv_heads,
                           job_.kv_heads, job_.sequences);
  }

  float scale() const { return 1 / std::sqrt(static_cast<float>(job_.dim)); }

  ggml_tensor* flash_attention() const {
    ggml_tensor* const output =
        ggml_flash_attn_ext(context_, query_rows(), keys_, values_, mask_, scale(), 0, 0);
    sum_in_floats(output);
    return job_.folded ? ggml_cont(context_, swap_heads(output)) : output;
  }

  ggml_tensor* matmul_attention() const {
    ggml_tensor* const scores = ggml_mul_mat(context_, keys_, query_rows());
    sum_in_floats(scores);
    ggml_tensor* const weights = ggml_soft_max_ext(context_, scores, mask_, scale(), 0);
    ggml_tensor* const output = ggml_mul_mat(context_, values_, weights);
    return job_.queries > 1 ? ggml_cont(context_, swap_heads(output)) : output;
  }

  peers::Job job_;
  bool flash_;
  Index length_;  // the tokens, and any padding
  ggml_context* context_;
  ggml_gallocr_ptr scratch_;
  ggml_backend_buffer_ptr buffer_;
  ggml_tensor* keys_ = nullptr;
  ggml_tensor* values_ = nullptr;
  ggml_tensor* queries_ = nullptr;
  ggml_tensor* mask_ = nullptr;
  ggml_tensor* output_ = nullptr;
  ggml_cgraph* graph_ = nullptr;
};

class GgmlSide final : public peers::Side {
 public:
  explicit GgmlSide(const peers::Job& job)
      : output_(job.output_data),
        context_(ggml_init({.mem_size = static_cast<std::size_t>(job.layers) << 20,
                            .mem_buffer = nullptr,
                            .no_alloc = true})) {
    ggml_backend_cpu_set_n_threads(backend_.get(), static_cast<int>(job.threads));
#ifndef KVATTN_OLD_GGML
    // Without a pool, ggml would start its threads anew for each graph.
    ggml_threadpool_params pool = ggml_threadpool_params_default(static_cast<int>(job.threads));
    pool_.reset(ggml_threadpool_new(&pool));
    ggml_backend_cpu_set_threadpool(backend_.get(), pool_.get());
#endif
    layers_.reserve(static_cast<std::size_t>(job.layers));
    for (Index layer = 0; layer < job.layers; ++layer) {
      layers_.emplace_back(job, context_.get(), backend_.get(),
                           layer > 0 ? layers_.data() : nullptr);
    }
  }

  void step(Index layer) override {
    const ggml_status status = ggml_backend_graph_compute(backend_.get(), at(layer).graph());
    GGML_ASSERT(status == GGML_STATUS_SUCCESS);
  }

  void fetch_output(Index layer) override {
    std::memcpy(output_, at(layer).output()->data, ggml_nbytes(at(layer).output()));
  }

 private:
  const Layer& at(Index layer) const { return layers_[static_cast<std::size_t>(layer)]; }

  float* output_;
  ggml_context_ptr context_;  // one for all layers, as an old ggml allows only 64
#ifndef KVATTN_OLD_GGML
  std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool*)> pool_{nullptr, ggml_threadpool_free};
#endif
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  std::vector<Layer> layers_;
};

}  // namespace

const char* side_isa() {
  if (ggml_cpu_has_avx512() != 0) return "avx512";
  return ggml_cpu_has_avx2() != 0 ? "avx2" : "no avx2";
}

peers::Side* side_create(const peers::Job* job) { return new GgmlSide(*job); }
