// One thread's work on a split: loads its queries, runs the pipeline, and writes its outputs.
#pragma once

#include <kvattn/attention/epilogue.hpp>
#include <kvattn/attention/pipeline.hpp>

#include <bit>

namespace kvattn::detail::inline KVATTN_ABI {

class Worker {
 public:
  Worker(const Problem& problem, std::byte* scratch)
      : problem_(problem), scratch_(problem, scratch) {}

  /// For a job that is not parallel: does all of it in some heads, given its first split.
  void do_job(const Split& split) const {
    const Softmax state = state_at(scratch_.states, split.rows(), split);
    load_queries(split);
    do_branch(split, state);
    write_outputs(split, state);
  }

  /// Makes `result` the attention over the branch that starts with `split`. Splits merge as a
  /// binary tree: 0 with 1, 2 with 3, those two with each other, and so on.
  void do_branch(const Split& split, const Softmax& result) const {
    KVATTN_ASSERT(split.index % split.job->branch_splits == 0);
    const Index count = lesser(split.job->branch_splits, split.job->splits - split.index);
    const auto state = [&](Index depth) {
      return depth == 0 ? result : state_at(scratch_.states, (depth + 1) * split.rows(), split);
    };
    for (Index done = 1, depth = 0; done <= count; ++done, ++depth) {
      attend({split.job, split.head, split.heads, split.index + done - 1}, state(depth));
      const Index merges = done == count ? depth : std::countr_zero(to_size(done));
      for (Index i = 0; i < merges; ++i, --depth) kernels().merge(state(depth - 1), state(depth));
    }
  }

  static void merge(const Softmax& state, const Softmax& later) { kernels().merge(state, later); }

  /// Scales and packs a split's queries in the scratch, sorts its selection, and weighs its
  /// anchors. They then serve all the splits of that job and those heads which this thread takes.
  void load_queries(const Split& split) const {
    const Job& job = *split.job;
    const RowLayout& rows = problem_.recipes.rows(Side::keys);
    kernels().load_rows(list_rows(problem_.queries, split), rows.dim, problem_.scale,
                        scratch_.queries + rows.plain_start, rows.floats());
    if (rows.rotate != nullptr) {
      rows.rotate(rows.dim, {split.rows(), scratch_.queries, rows.floats()});
    }
    const TileReader& keys = *job.recipe().readers.keys.body;
    if (job.packed_bytes > 0) pack_queries(split, keys);
    const TileReader* const coarse = job.recipe().readers.keys.coarse;
    if (job.is_coarse && coarse != nullptr) pack_queries(split, *coarse);
    if (job.request->has_selection()) {
      sort_entries(entries_of(job.request->selection, job.query, split.head, keys.store().heads),
                   scratch_.sorted);
    }
    if (job.samples) weigh_anchors(split);
  }

  void write_outputs(const Split& split, const Softmax& state) const {
    finish_rows(problem_, split, scratch_.sorted, state, scratch_.factors);
    if (const float gain = problem_.recipes.store(Side::values).gain(); gain != 1) {
      for (float& factor : std::span(scratch_.factors, to_size(state.rows))) factor *= gain;
    }
    const RowLayout& rows = problem_.recipes.rows(Side::values);
    if (rows.rotate != nullptr) rows.rotate(rows.dim, {state.rows, state.memory, state.stride});
    kernels().store_rows(state.memory, state.stride, problem_.outputs.dim, scratch_.factors,
                         list_rows(problem_.outputs, split));
  }

  const Scratch& scratch() const { return scratch_; }

  /// The state of a split's rows, from row number `first` of some `memory` on.
  Softmax state_at(float* memory, Index first, const Split& split) const {
    const Index stride = problem_.state_floats();
    return {memory + first * stride, split.rows(), stride};
  }

 private:
  /// A float sum drifts as terms pile up, so a long split is summed in segments of so many tiles.
  static constexpr Index segment_tiles = 128;

  void pack_queries(const Split& split, const TileReader& reader) const {
    for (Index i = 0; i < split.heads; ++i) {
      Panel queries = queries_of(problem_, scratch_, *split.job, i, reader);
      queries.data += reader.row_start();
      reader.pack_queries(queries);
    }
  }

  /// For `Sampler`. A sink counts among them.
  KVATTN_NOINLINE void weigh_anchors(const Split& split) const {
    const Softmax state = state_at(scratch_.states, 0, split);
    kernels().clear(state);
    for (VisibleKeys rest = anchor_keys(*split.job); !rest.empty();) {
      const Range keys = rest.take(segment_tiles);
      Pipeline(problem_, scratch_, split, keys, rest.empty() ? split.keys() : rest, state)
          .weigh_only();
    }
    kernels().totals(state, scratch_.anchor_weights);
    for_rows(split, [&](SplitRow row) {
      float& weight = scratch_.anchor_weights[row.number];
      const RowTotal total =
          with_sink(problem_.options, row.head, state.maximum(row.number), weight);
      weight = total.sum == 0 ? hidden_score : total.top + scalar::log2(total.sum);
    });
  }

  /// Makes `state` the attention of the split's rows over its keys.
  void attend(const Split& split, const Softmax& state) const {
    VisibleKeys rest = split.keys();
    attend_segment(split, rest, state);
    while (!rest.empty()) {
      const Softmax later = state_at(scratch_.states, 0, split);
      attend_segment(split, rest, later);
      kernels().merge(state, later);
    }
  }

  /// The same as `attend`, over a segment that it takes from the front of `keys`.
  KVATTN_NOINLINE void attend_segment(const Split& split, VisibleKeys& keys,
                                      const Softmax& state) const {
    kernels().clear(state);
    const Range segment = keys.take(segment_tiles);
    Pipeline(problem_, scratch_, split, segment, keys, state).run();
  }

  /// A split's rows of the queries or the outputs.
  KVATTN_NOINLINE RowList list_rows(const ConstRows& all, const Split& split) const {
    const Job& job = *split.job;
    const Index rows = job.rows;  // copies, which the stores below cannot alias
    const Index heads = split.heads;
    const Index gqa_ratio = job.gqa_ratio;
    const Index size = element_bytes(all.precision);
    const Index head_bytes = all.head_stride * size;
    std::byte** const starts = scratch_.starts;
    // Each row of the first KV head, and then the same row of the others.
    Index token = job.request->first_query + job.query;
    std::byte* query = row_at(all, token, split.head * gqa_ratio).data;
    for (Index row = 0, head = job.head; row < rows; ++row, ++head) {
      if (head == gqa_ratio) {
        head = 0;
        query = row_at(all, ++token, split.head * gqa_ratio).data;
      }
      for (Index i = 0; i < heads; ++i) {
        starts[i * rows + row] = query + (i * gqa_ratio + head) * head_bytes;
      }
    }
    return {starts, heads * rows, all.precision, all.dim_stride * size};
  }

  const Problem& problem_;
  Scratch scratch_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
