// What a step would take of the budget.
#pragma once

#include <kvattn/attention/tree.hpp>
#include <kvattn/model/model_sequences.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// What a step must copy before it writes.
struct StepCopies {
  bool last_page = false;
  bool tail = false;

  static StepCopies of(const ModelMemory& memory, Index kind, const KindTokens& tokens, Index more,
                       Holding sharers) {
    if (more == 0) return {};
    const Index length = tokens.extent.length;
    const auto is_shared = [&](const PiecePool& pool, Page piece) {
      return tokens.needs_mending() || pool.counts().holders(piece, sharers) > 1;
    };
    // Tokens beyond the unfinished tile take the places of others in the tail's ring. So
    // would those that an edit brings back, if several tokens finish the tile.
    const bool wraps = more > 1 && length % tile_tokens + more >= tile_tokens;
    return {length % memory.kind(kind).page_tokens() != 0 &&
                is_shared(memory.pages(kind), tokens.last_page()),
            memory.kind(kind).has_tails() &&
                (length == 0 || wraps || is_shared(memory.tails(kind), tokens.tail))};
  }
};

/// The memory in which a step with a request of over 64 tokens keeps its new tokens in f16, so that
/// the layers that read another's are as accurate as that one.
inline Index kept_bytes_of(const ModelLayout& layout, Batch batch) {
  const auto is_long = [](const Request& request) { return request.queries > tile_tokens; };
  if (layout.kept_bytes() == 0 || std::none_of(batch.begin(), batch.end(), is_long)) return 0;
  return PiecePool::stride_for(checked_product(count_rows(batch), layout.kept_bytes()));
}

inline Demand step_demand(const ModelSequences& model, Batch batch, Holding sharers) {
  const ModelMemory& memory = model.memory();
  Demand demand = memory.demand();
  demand.other_bytes = kept_bytes_of(memory, batch);
  for (const Request& request : batch) {
    const Entry& entry = model.find_idle(request.sequence);
    Index pages = 0;
    for (Index k = 0; k < memory.count_kinds(); ++k) {
      const Index each = memory.kind(k).page_tokens();
      const Index added =
          ceil_div(entry.length + request.queries, each) - ceil_div(entry.length, each);
      const auto copies = StepCopies::of(memory, k, entry.kind(k), request.queries, sharers);
      demand.pages(k) += added + (copies.last_page ? 1 : 0);
      demand.tails(k) += copies.tail ? 1 : 0;
      pages += entry.kind(k).pages.size() + added;
    }
    if (memory.has_states() && request.queries > 0) ++demand.states();
    const Index listed = entry.marks.size() + 1 + std::ssize(request.parents);
    demand.other_bytes +=
        Entry::bytes_for(memory.count_kinds(), pages, listed) +
        PrefixIndex::path_bytes(request.queries) * (request.parents.empty() ? 1 : 2);
  }
  return demand;
}

/// Throws ArgumentError for a batch that no step can have, or for `ids` that do not go with it.
inline void check_step(Batch batch, std::optional<TokenIds> ids) {
  const Index tokens = count_appended_rows(batch);
  if (ids && std::ssize(*ids) != tokens) {
    fail({"the step has ", ids->size(), " ids; it must have one for each of its ", tokens,
          " new tokens"});
  }
  for (const Request& request : batch) {
    if (!request.parents.empty()) check_parents(request.parents, request.queries);
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
