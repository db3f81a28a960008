#include "common/candidate.hpp"

#include <kvattn/attention/attend.hpp>
#include <kvattn/attention/merge.hpp>
#include <kvattn/indexer/select_keys.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/indexer_check.hpp"

namespace kvattn::bench {
namespace {

Index head_bytes(Format format, detail::Side side, Index dim) {
  const detail::FormatInfo& info = detail::format_info(format);
  const Index groups = dim / detail::group_size("heads", format, side, dim);
  const Index rows = detail::scale_rows(info, side, dim, groups);
  return dim * info.packing.bits / 8 + rows * info.packing.scale_planes * detail::scale_bytes;
}

void extend(Tensor& tensor, const ConstRows& packed) {
  const auto* const first = static_cast<const float*>(packed.data);
  tensor.data.insert(tensor.data.end(), first, first + packed.tokens * packed.token_stride);
  tensor.tokens += packed.tokens;
}

Candidate::Cache empty_cache(const CacheChoice& choice, const Workload& workload) {
  if (choice.page_size > 0) {
    const Index pages = workload.batch * detail::ceil_div(workload.room(), choice.page_size);
    AnyPagedCache cache = make_paged_cache(to_config(choice.keys, choice.values), workload.shape,
                                           {pages, choice.page_size});
    shuffle_free_pages(cache);
    for (Index sequence = 0; sequence < workload.batch; ++sequence) cache.create(sequence);
    return cache;
  }
  const DenseSize size{workload.batch, workload.room()};
  if (choice.packed) return PackedCache(choice.keys, choice.values, workload.shape, size);
  return make_cache(choice.keys, choice.values, workload.shape, size);
}

}  // namespace

Index CacheChoice::bytes_per_token(const Shape& shape) const {
  const Index value_bytes =
      values.shared ? 0 : head_bytes(values.format, detail::Side::values, shape.value_dim);
  return shape.heads * (head_bytes(keys.format, detail::Side::keys, shape.key_dim) + value_bytes);
}

Index CacheChoice::bytes_read(const Workload& workload) const {
  return bytes_per_token(workload.shape) * workload.visible() * workload.batch;
}

Index CacheChoice::bytes(const Workload& workload) const {
  return dense_cache_bytes(to_config(keys, values), workload.shape,
                           {workload.batch, workload.room()});
}

Candidate::Candidate(const CacheChoice& choice, Inputs& inputs, int threads)
    : Candidate(choice, inputs, threads, empty_cache(choice, inputs.workload())) {}

Candidate::Candidate(const CacheChoice& choice, Inputs& inputs, int threads, Cache cache)
    : inputs_(&inputs),
      options_(inputs.options(inputs.workload().query_heads)),
      threads_{threads},
      cache_(std::move(cache)) {
  const Workload& workload = inputs.workload();
  const Shape& shape = workload.shape;
  newest_ = {{0, shape.heads, shape.key_dim}, {0, shape.heads, shape.value_dim}};
  outputs_ = {inputs.queries().tokens, workload.query_heads, shape.value_dim};
  if (workload.sparsity.pool > 1) {
    merged_ = outputs_;
    lse_.resize(detail::to_size(outputs_.tokens * outputs_.heads));
  }
  const Index earlier = workload.tokens - workload.queries;
  for (Index sequence = 0; sequence < workload.batch; ++sequence) {
    batch_.push_back(inputs.sparse().request(sequence));
    for (Index t = 0; t < earlier; t += Inputs::chunk) {
      const Index count = std::min(Inputs::chunk, earlier - t);
      append({{sequence, count}}, inputs.keys(sequence, t, count),
             inputs.values(sequence, t, count));
    }
    for (Index t = earlier; t < workload.tokens; ++t) {
      extend(newest_.keys, inputs.keys(sequence, t, 1));
      extend(newest_.values, inputs.values(sequence, t, 1));
    }
  }
  append();
  measurement_.choice = choice;
  if (workload.sparsity.is_indexer) {
    inspect_indexer();
  } else {
    inspect_attention(inputs);
  }
  const Errors& errors = measurement_.errors;
  if (!errors.acceptable()) {
    throw Error(
        fmt::format("{} gave an error of {:.1e} against the reference, where {:.1e} is "
                    "allowed; that is a fault of the library or the compiler",
                    choice.name(), errors.arithmetic, errors.allowed));
  }
}

void Candidate::inspect_attention(Inputs& inputs) {
  std::vector<Tensor> outputs;
  for (const Tensor& queries : inputs.query_sets()) {
    attend(queries);
    outputs.push_back(outputs_);
  }
  Plan plan;
  plan.prepare(view(), batch_, inputs.queries(), outputs_, options_);
  measurement_.key_kernels = plan.key_kernels();
  measurement_.value_kernels = plan.value_kernels();
  const CacheChoice& choice = measurement_.choice;
  measurement_.errors = inputs.check(outputs, choice.keys.format, choice.values.format);
}

void Candidate::inspect_indexer() {
  const SparseInputs& sparse = inputs_->sparse();
  attend(inputs_->queries());
  IndexerPlan plan;
  plan.prepare(view(), batch_, inputs_->queries(), sparse.head_weights(), sparse.top_keys(entries_),
               sparse.indexer_options());
  measurement_.key_kernels = plan.key_kernels();
  measurement_.errors = check_indexer(view(), measurement_.choice.keys.format, *inputs_, threads_);
}

void Candidate::sample() {
  const bool cold = inputs_->workload().cold;
  sample_append();
  measurement_.attention.take(cold, [this] { attend(inputs_->queries()); });
  measurement_.step.add(measurement_.append.last() + measurement_.attention.last());
}

void Candidate::sample_attention(Prefetch prefetch, Samples& samples, double sample_below) {
  samples.take(inputs_->workload().cold,
               [&] { attend(inputs_->queries(), prefetch, sample_below); });
}

bool Candidate::can_sample() {
  attend(inputs_->queries());
  const Tensor dense = outputs_;
  attend(inputs_->queries(), Prefetch::automatic, usual_sample_below);
  return outputs_.data != dense.data;
}

void Candidate::sample_append() {
  const Workload& workload = inputs_->workload();
  const auto stripe_of = [](const StoreChoice& store) {
    return detail::format_info(store.format).stripe();
  };
  const Index stripe =
      std::max(stripe_of(measurement_.choice.keys), stripe_of(measurement_.choice.values));
  if (const Index pool = workload.sparsity.pool; pool > 1) {  // one step in so many has a new key
    Samples one;
    one.take(workload.cold, [this] { append(); });
    return measurement_.append.add(one.last() / static_cast<double>(pool));
  }
  if (!workload.averages_appends || workload.queries > 1 || stripe == 1 ||
      workload.tokens % stripe != 0) {
    return measurement_.append.take(workload.cold, [this] { append(); });
  }
  Samples usual;
  Samples finishing;
  take_back(/*earlier=*/1);  // reopening a tile is no part of a step
  usual.take(workload.cold, [this] { append(/*earlier=*/1); });
  finishing.take(workload.cold, [this] { append(); });
  measurement_.append.add(
      std::lerp(usual.last(), finishing.last(), 1 / static_cast<double>(stripe)));
}

void Candidate::take_back(Index earlier) {
  const Index kept = inputs_->workload().tokens - inputs_->workload().queries - earlier;
  for (const Request& request : batch_) {
    std::visit([&](auto& cache) { cache.truncate(request.sequence, kept); }, cache_);
  }
}

void Candidate::append(Index earlier) {
  take_back(earlier);
  append(batch_, newest_.keys, newest_.values);
}

void Candidate::append(detail::Batch batch, const ConstRows& keys, const ConstRows& values) {
  const ConstRows own = inputs_->workload().has_values() ? values : ConstRows{};
  std::visit([&](auto& cache) { cache.append(batch, keys, own, threads_); }, cache_);
}

CacheView Candidate::view() const {
  return std::visit([](const auto& cache) { return cache.view(); }, cache_);
}

void Candidate::attend(const Tensor& queries, Prefetch prefetch, double sample_below) {
  if (inputs_->workload().sparsity.is_indexer) {
    const SparseInputs& sparse = inputs_->sparse();
    select_keys(view(), batch_, queries, sparse.head_weights(), sparse.top_keys(entries_),
                sparse.indexer_options(prefetch), threads_);
    return;
  }
  options_.prefetch = prefetch;
  options_.sample_below = static_cast<float>(sample_below);
  options_.lse = lse_;
  kvattn::attend(view(), batch_, queries, outputs_, options_, threads_);
  if (!lse_.empty()) merge({{outputs_, lse_}, {merged_, lse_}}, merged_);
}

}  // namespace kvattn::bench
