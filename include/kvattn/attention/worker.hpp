// One thread's work: the walk over tiles that is attention itself.
#pragma once

#include <kvattn/attention/score_rules.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Where each of a thread's buffers starts, in floats.
struct ScratchMap {
  Index query_stride = 0;
  Index rounded = 0;
  Index scores = 0;
  Index softmax = 0;  // three of them: for a band, a part and a stretch
  Index decoded = 0;
  Index clean = 0;
  Index channels = 0;
  Index size = 0;

  ScratchMap() = default;
  /// There is room for the widest band, so that a growing sequence does not come to allocate.
  explicit ScratchMap(const Problem& problem) {
    const Index band = problem.schedule.widest_band();
    const Index rows = problem.schedule.most_rows();
    const Index key_dim = problem.keys.dim();
    const Index value_dim = problem.values.dim();
    query_stride = round_up(key_dim, most_lanes) + most_lanes;
    rounded = band * rows * query_stride;
    scores = rounded + band * problem.keys.rounded_bytes(rows) / Index{sizeof(float)};
    softmax = scores + band * rows * tile_tokens;
    decoded = softmax + 3 * band * rows * Softmax::row_floats(value_dim);
    clean = channels = decoded + checked_product(tile_tokens, greater(key_dim, value_dim));
    if (problem.values.store().guard != nullptr) {
      channels += guard_bytes(value_dim) / Index{sizeof(float)};
    }
    size = channels;
    if (problem.keys.store().is_by_channel()) {
      size += ChannelScores::scratch_floats(rows, query_stride);
    }
  }
};

class Worker {
 public:
  Worker(const Problem& problem, const ScratchMap& map, float* scratch)
      : problem_(problem),
        queries_{scratch, map.query_stride, scratch + map.scores,
                 reinterpret_cast<std::byte*>(scratch + map.rounded)},
        softmax_(scratch + map.softmax),
        decoded_(scratch + map.decoded),
        clean_(reinterpret_cast<std::byte*>(scratch + map.clean)),
        channels_(scratch + map.channels) {}

  /// All the parts of a band, from its first.
  void do_band(const Part& part) const {
    const Softmax total = own_softmax(0, part);
    load_queries(part);
    attend(part, total);
    for (Index index = 1; index < part.job->parts; ++index) {
      attend({part.job, part.head, part.heads, index}, own_softmax(1, part));
      kernels().merge(total, own_softmax(1, part));
    }
    write_outputs(part, total);
  }

  /// Rounding the queries once serves all the parts of a band that this thread takes.
  void load_queries(const Part& part) const {
    std::byte* starts[block_rows];
    kernels().load_rows(list_rows(problem_.queries, part, starts), problem_.keys.dim(),
                        problem_.scale, queries_.rows, queries_.stride);
    if (problem_.keys.store().is_by_channel()) return;
    const Index rows = part.job->rows;
    Panel queries = queries_;
    for (Index heads = part.heads; heads > 0; --heads, problem_.keys.advance(queries, rows)) {
      problem_.keys.prepare(queries, rows);
    }
  }

  void attend(const Part& part, const Softmax& softmax) const {
    Seen rest = part.keys();
    Range stretch = rest.take(longest_stretch);
    attend_stretch(part, stretch, rest, softmax);
    while (!rest.empty()) {
      const Softmax spare = own_softmax(2, part);
      stretch = rest.take(longest_stretch);
      attend_stretch(part, stretch, rest, spare);
      kernels().merge(softmax, spare);
    }
  }

  /// Divides by the sum of the weights. A row that saw no key has none, and gives zeros.
  void write_outputs(const Part& part, const Softmax& softmax) const {
    float factors[block_rows + most_lanes];
    kernels().totals(softmax, factors);
    if (const ScoreRules rules(problem_, part); rules.needs_finish()) {
      for (const PartRow row : PartRows(part, problem_.schedule.group())) {
        factors[row.number] = rules.finish(row, softmax.maximum(row.number), factors[row.number]);
      }
    } else {
      for (float& sum : std::span(factors, to_size(softmax.rows))) sum = sum == 0 ? 0 : 1 / sum;
    }
    std::byte* starts[block_rows];
    kernels().store_rows(softmax.memory, softmax.stride, problem_.outputs.dim, factors,
                         list_rows(problem_.outputs, part, starts));
  }

 private:
  using Blocks = Planes[2 * tile_blocks];  // the keys', then the values'

  /// A float sum drifts as terms pile up, so a part with more tiles is summed in two levels.
  static constexpr Index longest_stretch = 128;

  /// A part's rows of the queries or the outputs.
  KVATTN_KERNEL [[gnu::noinline]] RowList list_rows(const ConstRows& all, const Part& part,
                                                    std::byte** starts) const {
    const ConstRows rows = all;  // which no store can change
    const Index first_row = part.job->request->first_row;
    for (const PartRow row : PartRows(part, problem_.schedule.group())) {
      starts[row.number] = row_at(rows, first_row + row.query, row.head).data;
    }
    return {starts, part.rows(), rows.precision, row_at(rows, first_row, 0).stride};
  }

  Softmax own_softmax(Index which, const Part& part) const {
    const Index dim = problem_.values.dim();
    return {softmax_ + which * part.rows() * Softmax::row_floats(dim), part.rows(), dim};
  }

  /// For a head of the band, when they take turns and so can use the same scores.
  Panel queries_of(Index head, Index rows) const {
    return {queries_.rows + head * rows * queries_.stride, queries_.stride, queries_.scores,
            queries_.rounded + head * problem_.keys.rounded_bytes(rows)};
  }

  /// `rest` is what comes after it in the part.
  KVATTN_KERNEL [[gnu::noinline]] void attend_stretch(const Part& part, Range stretch,
                                                      const Seen& rest,
                                                      const Softmax& softmax) const {
    const ScoreRules band_rules(problem_, part);
    const Job& job = *part.job;
    const bool plain = !band_rules.touches_all();
    const bool is_small = problem_.prefetch.empty() && !problem_.keys.store().is_by_channel();
    Cursor here{&job.request->sequence, part.head, stretch};
    Blocks blocks[2];  // this tile's and the next one's, by turns
    softmax.clear();
    bool next_is_biased = job.request->has_bias() && band_rules.find_bias(here);
    locate(here, blocks[0]);
    for (std::size_t turn = 0; !here.keys.empty();) {
      const Range tile = here.tile();
      const Index first = std::exchange(here.keys.first, tile.end);
      const bool has_rules = !plain || next_is_biased || !job.common.covers(tile);
      next_is_biased = job.request->has_bias() && band_rules.find_bias(here);
      if (is_small && !has_rules) {
        attend_together(part, tile.size(), blocks[turn], softmax);
        locate(here, blocks[turn]);
        continue;
      }
      for (Index head = 0; head < part.heads; ++head, turn ^= 1) {
        Lookahead ahead = head + 1 < part.heads ? look_aside(blocks[turn], blocks[turn ^ 1])
                                                : look_ahead(part, here, rest, blocks[turn ^ 1]);
        score({here.sequence, part.head + head, tile}, {tile.size(), blocks[turn], &ahead},
              queries_of(head, job.rows), job.rows);
        const bool hides =
            has_rules && ScoreRules(problem_, {&job, part.head + head, 1, part.index})
                             .apply(queries_.scores, tile, first);
        mix({tile.size(), blocks[turn] + tile_blocks, &ahead},
            softmax.slice(head * job.rows, job.rows), hides);
        while (ahead.next != ahead.end) prefetch_bursts(ahead);
      }
    }
  }

  /// For a plain tile that needs no prefetching. A step waits for the one before it, so all heads
  /// take it in a row, and their waits overlap.
  KVATTN_INLINE void attend_together(const Part& part, Index tokens, Blocks& blocks,
                                     const Softmax& softmax) const {
    const Index rows = part.job->rows;
    problem_.keys.apply_to_heads(part.heads, tokens, blocks, queries_, rows, decoded_);
    kernels().weigh(softmax, queries_.scores, tokens);
    problem_.values.apply_to_heads(part.heads, tokens, blocks + tile_blocks,
                                   softmax.panel(queries_.scores), rows, decoded_);
  }

  KVATTN_INLINE void score(const Cursor& at, const Tile& tile, const Panel& queries,
                           Index rows) const {
    if (problem_.keys.store().is_by_channel()) {
      problem_.channels.apply(problem_.keys, at, tile, queries, rows, {channels_, decoded_});
    } else {
      problem_.keys.apply(tile, queries, rows, decoded_);
    }
  }

  /// From the scores to the outputs. `hides` says whether some score may be hidden.
  KVATTN_INLINE void mix(const Tile& tile, const Softmax& softmax, bool hides) const {
    if (hides && problem_.values.store().guard != nullptr && mix_clean_copy(tile, softmax)) return;
    kernels().weigh(softmax, queries_.scores, tile.tokens);
    problem_.values.apply(tile, softmax.panel(queries_.scores), softmax.rows, decoded_);
  }

  /// Locates the same tile in the band's next head.
  KVATTN_INLINE Lookahead look_aside(const Blocks& here, Blocks& blocks) const {
    for_cells<2, tile_blocks>([&](int side, int b) KVATTN_LAMBDA {
      const Index i = side * tile_blocks + b;
      blocks[i] = (side == 0 ? problem_.keys : problem_.values).next_head(here[i]);
    });
    return problem_.prefetch.of_tile(blocks);
  }

  /// Locates the next tile. At the end of a stretch, that is where this thread will most likely go.
  KVATTN_INLINE Lookahead look_ahead(const Part& part, const Cursor& next, const Seen& rest,
                                     Blocks& blocks) const {
    const PrefetchPlan& prefetch = problem_.prefetch;
    if (next.keys.empty() && prefetch.empty()) return {};
    const bool found =
        next.keys.empty() ? locate(following(part, rest), blocks) : locate(next, blocks);
    if (!found || prefetch.empty()) return {};
    prefetch.touch_tile(blocks);
    return prefetch.of_tile(blocks);
  }

  [[gnu::noinline]] Cursor following(const Part& part, const Seen& rest) const {
    if (!rest.empty()) return {&part.job->request->sequence, part.head, rest.front()};
    const Part next = problem_.schedule.after(part);
    return {&next.job->request->sequence, next.head, next.keys().front()};
  }

  /// For a tile with hidden tokens. Does nothing, and returns false, if all its values are finite.
  [[gnu::cold, gnu::noinline]] bool mix_clean_copy(const Tile& tile, const Softmax& softmax) const {
    const StoreView& store = problem_.values.store();
    StoreView copy;
    const std::uint64_t bad = store.guard(store, tile, clean_, copy);
    if (bad == 0) return false;
    for (Index i = 0; i < softmax.rows * tile_tokens; ++i) {
      float& score = queries_.scores[i];
      // A row that does see such a token must not come out as a plausible number.
      if ((bad >> (i % tile_tokens) & 1) != 0 && score != hidden_score) score = spoiled_score;
    }
    kernels().weigh(softmax, queries_.scores, tile.tokens);
    Planes blocks[tile_blocks];
    for (Index b = 0; b < tile_blocks; ++b) blocks[b] = copy.block_at(0, b, 0);
    TileSource(copy, Side::values, problem_.options.arithmetic)
        .apply({tile.tokens, blocks, tile.ahead}, softmax.panel(queries_.scores), softmax.rows,
               decoded_);
    return true;
  }

  /// Finds the first tile, if there is one. Blocks past its end repeat its last.
  KVATTN_KERNEL [[gnu::noinline]] bool locate(const Cursor& at, Blocks& blocks) const {
    if (at.keys.empty()) return false;
    const SequenceMap& sequence = *at.sequence;
    const Range tile = at.tile();
    const Index count = ceil_div(tile.end - tile.first, block_tokens);
    if (sequence.page_size == 0 || sequence.page_size >= tile_tokens) {
      locate<tile_blocks>(sequence.at(tile.first), at.head, count, blocks);
      return true;
    }
    for (Index b = 0; b < tile_blocks; ++b) {
      locate<1>(sequence.at(tile.first + lesser(b, count - 1) * block_tokens), at.head, 1,
                blocks + b);
    }
    return true;
  }

  template <int Room>
  KVATTN_INLINE void locate(Spot first, Index head, Index count, Planes* keys) const {
    problem_.keys.locate<Room>(first, head, count, keys);
    problem_.values.locate<Room>(first, head, count, keys + tile_blocks);
  }

  const Problem& problem_;
  Panel queries_;
  float* softmax_;
  float* decoded_;
  std::byte* clean_;
  float* channels_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
