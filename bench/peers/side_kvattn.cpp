// kvattn's side: dense caches, through the public API.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "native.hpp"

namespace {

using namespace kvattn;

template <class Cache>
class KvattnSide final : public peers::Side {
 public:
  explicit KvattnSide(const peers::Job& job)
      : job_(job),
        executor_{static_cast<int>(job.threads)},
        past_(job.tokens - job.queries),
        queries_(rows(job.query_data, job.sequences * job.queries, job.query_heads, job.dim)),
        outputs_(rows(job.output_data, queries_.tokens, job.query_heads, job.value_dim())),
        options_{.scale = 1 / std::sqrt(static_cast<float>(job.dim))} {
    if (job.queries > 1) round_queries();
    for (Index sequence = 0; sequence < job.sequences; ++sequence) {
      batch_.push_back({.sequence = sequence, .queries = job.queries});
      new_keys_.insert(new_keys_.end(), at(job.key_data, sequence, past_),
                       at(job.key_data, sequence, job.tokens));
      if (job.latent_dim > 0) continue;
      new_values_.insert(new_values_.end(), at(job.value_data, sequence, past_),
                         at(job.value_data, sequence, job.tokens));
    }
    for (Index layer = 0; layer < job.layers; ++layer) add_layer();
  }

  void step(Index layer) override {
    Cache& cache = layers_[static_cast<std::size_t>(layer)];
    for (Index call = 0; call < job_.chain; ++call) {
      if (job_.appends) {
        for (const Request& request : batch_) cache.truncate(request.sequence, past_);
        append_new_tokens(cache);
      }
      attend(cache, batch_, queries_, outputs_, options_, executor_);
    }
  }

 private:
  const float* at(const float* data, Index sequence, Index token) const {
    return data + (sequence * job_.tokens + token) * job_.kv_heads * job_.dim;
  }

  ConstRows kv_rows(const float* data, Index tokens) const {
    return rows(data, tokens, job_.kv_heads, job_.dim);
  }

  /// Prefill is compared with BF16 queries.
  void round_queries() {
    const Index count = queries_.tokens * job_.query_heads * job_.dim;
    for (Index i = 0; i < count; ++i) rounded_queries_.emplace_back(job_.query_data[i]);
    queries_ = rows(rounded_queries_.data(), queries_.tokens, job_.query_heads, job_.dim);
  }

  void add_layer() {
    Cache cache({.heads = job_.kv_heads, .key_dim = job_.dim, .value_dim = job_.value_dim()},
                {.sequences = job_.sequences, .capacity = job_.capacity});
    for (Index sequence = 0; sequence < job_.sequences; ++sequence) {
      cache.append(
          sequence, kv_rows(at(job_.key_data, sequence, 0), past_),
          job_.latent_dim > 0 ? ConstRows{} : kv_rows(at(job_.value_data, sequence, 0), past_),
          executor_);
    }
    append_new_tokens(cache);
    layers_.push_back(std::move(cache));
  }

  void append_new_tokens(Cache& cache) const {
    cache.append(batch_, kv_rows(new_keys_.data(), queries_.tokens),
                 job_.latent_dim > 0 ? ConstRows{} : kv_rows(new_values_.data(), queries_.tokens),
                 executor_);
  }

  peers::Job job_;
  OpenMP executor_;
  Index past_;  // tokens of a sequence before its queries
  ConstRows queries_;
  Rows outputs_;
  Options options_;
  std::vector<BFloat16> rounded_queries_;
  std::vector<float> new_keys_;
  std::vector<float> new_values_;
  std::vector<Request> batch_;
  std::vector<Cache> layers_;
};

template <class Format>
peers::Side* new_side(const peers::Job& job) {
  if (job.latent_dim == 0) return new KvattnSide<DenseCache<Store<Format, Tiled>>>(job);
  return new KvattnSide<DenseCache<Store<Format, Order<0, 2, 1, 3>>, SharedWithKeys>>(job);
}

}  // namespace

const char* side_isa() { return isa(); }

peers::Side* side_create(const peers::Job* job) {
  const std::string_view cache = job->cache;
  if (cache == "f16") return new_side<F16>(*job);
  if (cache == "bf16") return new_side<BF16>(*job);
  if (cache == "u8") return new_side<U8<32>>(*job);
  return new_side<U4<32>>(*job);
}
