// One thread's work: the walk over tiles that is attention itself.
#pragma once

#include <kvattn/attention/prefetch.hpp>
#include <kvattn/attention/schedule.hpp>
#include <kvattn/attention/tile_source.hpp>
#include <kvattn/kernel/softmax.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// What a plan has checked and chosen, and all its threads share.
struct Problem {
  TileSource keys;
  TileSource values;
  ConstRows queries = {};
  Rows outputs = {};
  Index group = 0;  // query heads for each KV head
  float scale = 0;  // times log2(e)
  Arithmetic arithmetic = Arithmetic::fast;
  Schedule schedule;
  PrefetchPlan prefetch;

  Index softmax_floats() const { return checked_product(group, Softmax::row_floats(values.dim())); }
};

/// Where each of a thread's buffers starts, in floats.
struct ScratchMap {
  Index query_stride = 0;
  Index rounded = 0;
  Index scores = 0;
  Index softmax = 0;
  Index spare = 0;
  Index decoded = 0;
  Index clean = 0;
  Index size = 0;

  ScratchMap() = default;
  explicit ScratchMap(const Problem& problem)
      : query_stride(round_up(problem.keys.dim() + lanes, 16)),
        rounded(checked_product(problem.group, query_stride)),
        scores(rounded + problem.keys.rounded_bytes(problem.group) / Index{sizeof(float)}),
        softmax(scores + problem.group * tile_tokens),
        spare(softmax + problem.softmax_floats()),
        decoded(spare + problem.softmax_floats()),
        clean(decoded + tile_tokens * greater(problem.keys.dim(), problem.values.dim())),
        size(clean + guard_bytes(problem.values.dim()) / Index{sizeof(float)}) {}
};

class Worker {
 public:
  Worker(const Problem& problem, const ScratchMap& map, float* scratch)
      : problem_(problem),
        queries_{scratch, map.query_stride, scratch + map.scores,
                 reinterpret_cast<std::byte*>(scratch + map.rounded)},
        softmax_(scratch + map.softmax),
        spare_(scratch + map.spare),
        decoded_(scratch + map.decoded),
        clean_(reinterpret_cast<std::byte*>(scratch + map.clean)) {}

  /// For a part whose result no other thread needs.
  Softmax own_softmax() const { return {softmax_, problem_.group, problem_.values.dim()}; }

  /// Rounding the queries once serves all the parts of a head that this thread takes.
  void load_queries(const Part& part) const {
    const Index dim = problem_.keys.dim();
    for (Index row = 0; row < problem_.group; ++row) {
      const Row from = row_at(problem_.queries, part.row, part.head * problem_.group + row);
      load_row(from, dim, problem_.scale, queries_.rows + row * queries_.stride);
    }
    problem_.keys.prepare(queries_, problem_.group);
  }

  void attend(const Part& part, const Softmax& softmax) const {
    const Softmax spare(spare_, problem_.group, problem_.values.dim());
    const SequenceMap* const sequence = &problem_.schedule.job(part).sequence;
    Seen rest = problem_.schedule.keys_of(part);
    for (bool first = true; first || !rest.empty(); first = false) {
      const Cursor stretch{sequence, part.head, rest.take(longest_stretch)};
      const Cursor following =
          rest.empty() ? after(part) : Cursor{sequence, part.head, rest.front()};
      attend_stretch(stretch, following, first ? softmax : spare);
      if (!first) softmax.merge(spare);
    }
  }

  /// Divides by the sum of the weights. A row that saw no key has none, and gives zeros.
  void write_outputs(const Part& part, const Softmax& softmax) const {
    for (Index row = 0; row < problem_.group; ++row) {
      const float sum = softmax.sum(row);
      store_row(softmax.output(row), problem_.values.dim(), sum == 0 ? 0 : 1 / sum,
                row_at(problem_.outputs, part.row, part.head * problem_.group + row));
    }
  }

 private:
  using Blocks = Planes[2 * tile_blocks];  // the keys', then the values'

  /// A float sum drifts as terms pile up, so a longer part is summed in two levels.
  static constexpr Index longest_stretch = 128;  // tiles

  /// Where this thread will most likely go next, if that is worth prefetching.
  Cursor after(const Part& part) const {
    if (problem_.prefetch.bursts().empty()) return {};
    const Part next = problem_.schedule.after(part);
    return {&problem_.schedule.job(next).sequence, next.head,
            problem_.schedule.keys_of(next).front()};
  }

  [[gnu::noinline]] void attend_stretch(Cursor here, const Cursor& following,
                                        const Softmax& softmax) const {
    softmax.clear();
    const Panel outputs = softmax.panel(queries_.scores);
    const std::span<const Burst> bursts = problem_.prefetch.bursts();
    Blocks blocks[2];  // this tile's and the next one's, by turns
    if (!here.keys.empty()) locate(here, blocks[0]);
    for (std::size_t turn = 0; !here.keys.empty(); turn ^= 1) {
      const Range tile = here.tile();
      const Index unseen = std::exchange(here.keys.first, tile.end) - tile.first;
      const Cursor& next = here.keys.empty() ? following : here;
      Lookahead ahead{bursts.data(), bursts.data(), blocks[turn ^ 1]};
      if (!next.keys.empty()) {
        locate(next, blocks[turn ^ 1]);
        ahead.end += bursts.size();
        if (!bursts.empty()) touch_pages(blocks[turn ^ 1]);
      }
      const Tile values{tile.size(), blocks[turn] + tile_blocks, &ahead};
      problem_.keys.apply({tile.size(), blocks[turn], &ahead}, queries_, problem_.group, decoded_);
      if (unseen > 0) [[unlikely]] {
        for (Index row = 0; row < problem_.group; ++row) {
          hide_scores(queries_.scores + row * tile_tokens, {0, unseen});
        }
      }
      if (unseen == 0 || !mix_clean_copy(values, softmax)) {
        softmax.weigh(queries_.scores, tile.size());
        problem_.values.apply(values, outputs, problem_.group, decoded_);
      }
      while (ahead.next != ahead.end) prefetch_bursts(ahead);
    }
  }

  /// For a tile with hidden tokens. Does nothing, and returns false, if all its values are finite.
  [[gnu::cold, gnu::noinline]] bool mix_clean_copy(const Tile& tile, const Softmax& softmax) const {
    const StoreView& store = problem_.values.store();
    StoreView copy;
    const std::uint64_t bad = store.guard == nullptr ? 0 : store.guard(store, tile, clean_, copy);
    if (bad == 0) return false;
    for (Index i = 0; i < problem_.group * tile_tokens; ++i) {
      float& score = queries_.scores[i];
      // A row that does see such a token must not come out as a plausible number.
      if ((bad >> (i % tile_tokens) & 1) != 0 && score != hidden_score) score = spoiled_score;
    }
    softmax.weigh(queries_.scores, tile.tokens);
    Planes blocks[tile_blocks];
    for (Index b = 0; b < tile_blocks; ++b) blocks[b] = copy.block_at(0, b, 0);
    TileSource(copy, Side::values, problem_.arithmetic)
        .apply({tile.tokens, blocks, tile.ahead}, softmax.panel(queries_.scores), problem_.group,
               decoded_);
    return true;
  }

  [[gnu::noinline]] void locate(const Cursor& at, Blocks& blocks) const {
    problem_.keys.locate(at, blocks);
    problem_.values.locate(at, blocks + tile_blocks);
  }

  const Problem& problem_;
  Panel queries_;
  float* softmax_;
  float* spare_;
  float* decoded_;
  std::byte* clean_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
