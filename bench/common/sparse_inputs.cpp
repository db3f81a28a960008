#include "common/sparse_inputs.hpp"

#include <kvattn/testing/inputs.hpp>

#include <algorithm>
#include <limits>

namespace kvattn::bench {
namespace {

/// Adds a list of `sparsity.count()` entries for so many keys. Each that is not kept is as likely
/// as any other.
void add_random_list(std::vector<std::int32_t>& list, const Sparsity& sparsity, Index keys,
                     detail::Random& random) {
  const std::size_t size = list.size() + detail::to_size(sparsity.count());
  const Index entries = detail::ceil_div(keys, sparsity.block);
  const Index last = sparsity.keep_last + (sparsity.unfinished ? 1 : 0);
  Index wanted = sparsity.count() - sparsity.keep_first - last;
  for (Index entry = 0; entry < entries; ++entry) {
    const Index left = entries - last - entry;
    const bool is_kept = entry < sparsity.keep_first || left <= 0;
    if (!is_kept && random.between(1, left) > wanted) continue;
    if (!is_kept) --wanted;
    list.push_back(static_cast<std::int32_t>(entry));
  }
  list.resize(size, -1);
}

std::vector<float> random_offer(const Sparsity& sparsity, Index keys, detail::Random& random) {
  const Index block = sparsity.offered_block;
  std::vector<std::int32_t> blocks;
  add_random_list(blocks, {.top = sparsity.offered, .block = block}, keys, random);
  std::vector<float> bias(detail::to_size(keys), -std::numeric_limits<float>::infinity());
  const auto offer = [&](Index first, Index count) {
    std::fill(bias.begin() + std::clamp<Index>(first, 0, keys),
              bias.begin() + std::clamp<Index>(first + count, 0, keys), 0.0F);
  };
  for (const std::int32_t entry : blocks) offer(entry * block, block);
  offer(0, sparsity.keep_first);
  offer(keys - sparsity.keep_last, sparsity.keep_last);
  return bias;
}

}  // namespace

SparseInputs::SparseInputs(const Workload& workload) : workload_(workload) {
  const Sparsity& sparsity = workload.sparsity;
  detail::Random random(2);
  if (sparsity.is_selected()) {
    for (Index list = 0; list < workload.batch * sparsity.lists; ++list) {
      add_random_list(entries_, sparsity, workload.tokens, random);
    }
  }
  if (!sparsity.is_indexer) return;
  if (sparsity.weighted) {
    head_weights_ = random.tensor(workload.batch, workload.query_heads, 1).data;
  }
  if (sparsity.offered > 0) offered_ = random_offer(sparsity, workload.tokens, random);
}

Request SparseInputs::request(Index sequence) const {
  const Sparsity& sparsity = workload_.sparsity;
  Request request{sequence, workload_.queries};
  if (sparsity.is_indexer) request.position = workload_.tokens * sparsity.pool - 1;
  if (!offered_.empty()) request.bias = {rows(offered_.data(), 1, 1, workload_.tokens)};
  if (entries_.empty()) return request;
  const std::size_t each = detail::to_size(sparsity.lists * sparsity.count());
  request.selection = {std::span(entries_).subspan(detail::to_size(sequence) * each, each),
                       sparsity.count(), sparsity.block, sparsity.lists > 1};
  return request;
}

Selection SparseInputs::selection(Index sequence, Index head) const {
  const Selection all = request(sequence).selection;
  if (!all.per_head) return all;
  return {all.entries.subspan(detail::to_size(head * all.count), detail::to_size(all.count)),
          all.count, all.block};
}

IndexerOptions SparseInputs::indexer_options(Prefetch prefetch) const {
  const Sparsity& sparsity = workload_.sparsity;
  return {.pool = sparsity.pool,
          .lists = sparsity.lists,
          .relu = sparsity.relu,
          .arithmetic = workload_.arithmetic,
          .prefetch = prefetch};
}

TopKeys SparseInputs::top_keys(std::vector<std::int32_t>& entries) const {
  const Sparsity& sparsity = workload_.sparsity;
  entries.resize(detail::to_size(workload_.batch * sparsity.lists * sparsity.count()));
  return {entries,
          sparsity.count(),
          sparsity.block,
          sparsity.keep_first,
          sparsity.keep_last,
          sparsity.unfinished};
}

}  // namespace kvattn::bench
