#include "attention.hpp"

#include <kvattn/attention/merge.hpp>
#include <kvattn/interop/ggml.hpp>

#include "settings.hpp"

namespace kvattn::ggml {
namespace {

Options options_of(const Node& node) {
  Options options{.scale = node.scale, .causal = false, .softcap = node.softcap};
  options.arithmetic = settings().arithmetic_for({node.key_type, node.value_type});
  options.sample_below = settings().sample_below;
  if (node.sinks != nullptr) {
    options.sinks = {static_cast<const float*>(node.sinks->data), to_size(node.sinks->ne[0])};
  }
  return options;
}

/// Checks this thread's share of the copies that the node's queries see. Returns whether some are
/// stale or missing, as they are after a chat is restored.
bool needs_recognizing(ExactLayer& layer, const Partition& partition, const Team& team) {
  constexpr Index ahead = 4;  // tokens, for prefetching
  const std::span<const SeenToken> seen = partition.seen();
  const Range share = team.share(std::ssize(seen));
  bool is_stale = false;
  for (Index i = share.first; i < share.end; ++i) {
    if (i + ahead < share.end) layer.prefetch(seen[to_size(i + ahead)].token);
    if (!layer.check(seen[to_size(i)].token)) is_stale = true;
  }
  return is_stale || partition.lacks_copies();
}

}  // namespace

void Attention::run(const AttentionNode& taken, const Team& team) noexcept {
  Mask& mask = masks_[taken.mask.number % masks_.size()];
  if (!team.lead([&] { prepare(taken, mask, team.threads()); })) return;

  if (taken.layer != nullptr && team.any(needs_recognizing(*taken.layer, mask.partition, team))) {
    const bool is_ready = team.lead([&] {
      mask.partition.recognize(taken.node, taken.cache, *taken.layer);
      prepare(taken, mask, team.threads());
    });
    if (!is_ready) return;
  }

  if (exact_.is_used) exact_.plan.work(team.thread(), team.threads());
  if (coded_.is_used) coded_.plan.work(team.thread(), team.threads());
  if (coded_.is_used && exact_.is_used) {
    team.wait();
    merge_share(team);
  }
  // Other threads may still read the copies that this drops. Only a later node reuses them.
  if (taken.layer != nullptr && team.thread() == 0) taken.layer->settle(mask.partition.seen());
}

void Attention::prepare(const AttentionNode& taken, Mask& mask, int threads) {
  const Node& node = taken.node;
  Partition& partition = mask.partition;
  if (taken.mask.graph == 0 || mask.id != taken.mask) {
    mask.id = {};
    partition.survey(node);
    mask.id = taken.mask;
  }
  if (taken.layer == nullptr) {
    partition.split(node);
  } else {
    partition.split(node, taken.cache, *taken.layer);
  }
  exact_.is_used = !partition.seen().empty();
  coded_.is_used = !exact_.is_used || !partition.coded().empty();

  const ConstRows queries = queries_from_ggml(node.queries);
  Rows outputs = outputs_from_ggml(node.output);
  Options options = options_of(node);
  const auto plan = [&](Part& part, CacheView view, const KeyLists& lists) {
    if (coded_.is_used && exact_.is_used) {
      part.lse.resize(to_size(outputs.tokens * outputs.heads));
      options.lse = part.lse;
    }
    part.outputs = outputs;
    view.owner.listed = lists.sequences();
    part.plan.prepare(view, lists.requests(), queries, outputs, options, threads);
  };
  if (coded_.is_used) plan(coded_, node.view(), partition.coded());
  if (coded_.is_used && exact_.is_used) {
    exact_outputs_.resize(to_size(outputs.tokens * outputs.heads * outputs.dim));
    outputs.data = exact_outputs_.data();
    options.sinks = {};
  }
  if (exact_.is_used) plan(exact_, taken.layer->view(node), partition.exact());
}

void Attention::merge_share(const Team& team) const {
  const detail::simd::DefaultFloatMode mode;
  const Partial parts[] = {{coded_.outputs, coded_.lse}, {exact_.outputs, exact_.lse}};
  const Index heads = coded_.outputs.heads;
  const Range share = team.share(std::ssize(coded_.lse));
  for (Index i = share.first; i < share.end; ++i) {
    detail::merge_row(parts, i / heads, i % heads, coded_.outputs);
  }
}

void PiecewiseAttention::run(const AttentionNode& taken, const Team& team) noexcept {
  const Index pieces = taken.node.pieces();
  if (pieces == 1) return together_.run(taken, team);

  const Index dealt = pieces - pieces % team.threads();
  if (!team.lead([&] { alone_.resize(std::max(alone_.size(), to_size(team.threads()))); })) return;
  const Range share = team.share(dealt);
  for (Index i = share.first; i < share.end; ++i) {
    alone_[to_size(team.thread())].run({Piece(taken.node, i).node()}, team.alone());
  }
  for (Index i = dealt; i < pieces; ++i) {
    together_.run({Piece(taken.node, i).node()}, team);
    team.wait();
  }
}

}  // namespace kvattn::ggml
