// One thread's work: the walk over tiles that is attention itself.
#pragma once

#include <kvattn/attention/prefetch.hpp>
#include <kvattn/attention/schedule.hpp>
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
  Index size = 0;

  ScratchMap() = default;
  explicit ScratchMap(const Problem& problem)
      : query_stride(round_up(problem.keys.dim() + lanes, 16)),
        rounded(checked_product(problem.group, query_stride)),
        scores(rounded + problem.keys.rounded_bytes(problem.group) / Index{sizeof(float)}),
        softmax(scores + problem.group * tile_tokens),
        spare(softmax + problem.softmax_floats()),
        decoded(spare + problem.softmax_floats()),
        size(decoded + tile_tokens * greater(problem.keys.dim(), problem.values.dim())) {}
};

class Worker {
 public:
  Worker(const Problem& problem, const ScratchMap& map, float* scratch)
      : problem_(problem),
        queries_{scratch, map.query_stride, scratch + map.scores,
                 reinterpret_cast<std::byte*>(scratch + map.rounded)},
        softmax_(scratch + map.softmax),
        spare_(scratch + map.spare),
        decoded_(scratch + map.decoded) {}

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

  /// Attends over one part. `following` is where this thread will go next.
  void attend(const Part& part, const Cursor& following, const Softmax& softmax) const {
    const Softmax spare(spare_, problem_.group, problem_.values.dim());
    Cursor rest = problem_.schedule.start_of(part);
    for (bool first = true; first || rest.tokens > 0; first = false) {
      const Cursor stretch = rest.take(longest_stretch);
      attend_stretch(stretch, rest.tokens > 0 ? rest : following, first ? softmax : spare);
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
  static constexpr Index longest_stretch = 128 * tile_tokens;

  [[gnu::noinline]] void attend_stretch(Cursor here, const Cursor& following,
                                        const Softmax& softmax) const {
    softmax.clear();
    const Panel outputs = softmax.panel(queries_.scores);
    const std::span<const Burst> bursts = problem_.prefetch.bursts();
    Blocks blocks[2];  // this tile's and the next one's, by turns
    if (here.tokens > 0) locate(here, blocks[0]);
    for (std::size_t turn = 0; here.tokens > 0; turn ^= 1) {
      const Index tokens = here.take(tile_tokens).tokens;
      if (here.tokens > 0 || !bursts.empty()) {
        locate(here.tokens > 0 ? here : following, blocks[turn ^ 1]);
      }
      Lookahead ahead{bursts.data(), bursts.data() + bursts.size(), blocks[turn ^ 1]};
      problem_.keys.apply({tokens, blocks[turn], &ahead}, queries_, problem_.group, decoded_);
      softmax.weigh(queries_.scores, tokens);
      problem_.values.apply({tokens, blocks[turn] + tile_blocks, &ahead}, outputs, problem_.group,
                            decoded_);
      while (ahead.next != ahead.end) prefetch_bursts(ahead);
    }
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
};

}  // namespace kvattn::detail::inline KVATTN_ABI
