#include "indexer.hpp"

#include <kvattn/interop/ggml.hpp>

#include "settings.hpp"
#include "tensors.hpp"

namespace kvattn::ggml {

// The sequences take turns, as llama.cpp may have them at any distance in each tensor.
void Indexer::run(const IndexerNode& node, const Team& team) noexcept {
  for (Index sequence = 0; sequence < node.queries->ne[3]; ++sequence) {
    if (sequence > 0) team.wait();
    if (!team.lead([&] { prepare(node, sequence, team.threads()); })) return;
    plan_.work(team.thread(), team.threads());
  }
}

void Indexer::prepare(const IndexerNode& node, Index sequence, int threads) {
  const auto rows = [&](const ggml_tensor* tensor, int query_axis) {
    const ggml_tensor own = narrowed(*tensor, 3, sequence);
    return detail::GgmlTensor("indexer", &own).first_rows(query_axis, 3 - query_axis);
  };
  const ConstRows queries = rows(node.queries, 2);
  const std::span weights(static_cast<const float*>(rows(node.weights, 1).data),
                          to_size(queries.tokens * queries.heads));
  const Request request{
      .sequence = sequence, .queries = queries.tokens, .bias = {rows(node.mask, 1)}};
  plan_.prepare(node.view(), {request}, queries, weights, Rows{rows(node.output, 1)},
                {.causal = false, .arithmetic = settings().arithmetic_for({node.key_type})},
                threads);
}

}  // namespace kvattn::ggml
