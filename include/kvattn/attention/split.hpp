// The units of attention's work: jobs, their splits, and the rows of those.
#pragma once

#include <kvattn/attention/checked_request.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index most_split_heads = 16;  // KV heads

/// Rows that pass over each tile together. The same job is done for each KV head. A request has a
/// row for each query and each query head of a KV head, ordered by query. With a selection, a job's
/// rows are all of one query.
struct Job {
  const CheckedRequest* request;
  Index gqa_ratio;  // the query heads for each KV head
  Index query;      // the first row's query, within the request
  Index head;       // the first row's query head, within its KV head
  Index rows;
  Index pass_tiles;
  bool samples;         // its values
  bool is_coarse;       // in the tiles that lie far from its queries
  Index packed_bytes;   // of its queries, in each head
  Index coarse_start;   // where those for its coarse reader start among them
  VisibleKeys visible;  // to any row; with a selection, the ranks of its keys
  VisibleKeys common;   // to all rows
  Index splits;
  Index split_tiles;  // the last split may have fewer
  Range siblings;     // the jobs of its request
  Range numbers;      // the numbers of its splits, counting through all jobs, in one range of heads
  Range costs;        // its part of the running total of estimated time, likewise
  Index length_seen;  // as of which its rows read the sequence
  /// How many successive splits one thread does and merges: a power of two. That changes no bit, as
  /// they are a branch of the tree in which all splits merge.
  Index branch_splits = largest_size;
  Index first_partial = 0;  // the row where its branches leave their results, if it is parallel
  Index first_counter = 0;  // for merging those

  const Recipe& recipe() const { return *request->recipe; }

  /// Whether several threads may work on it in the same heads, and leave partial results.
  bool is_parallel() const { return branch_splits < splits; }
  Index branches() const { return ceil_div(splits, branch_splits); }

  /// For a job with a selection, given its `sorted` entries.
  SelectedKeys selected_keys(const std::int32_t* sorted, Range ranks) const {
    return {sorted, request->selection.block, ranks,
            request->visibility.to_any({query, query + 1})};
  }
};

/// What a thread takes at a time, as in split-KV: some of a job's keys, in a range of KV heads.
struct Split {
  const Job* job;
  Index head;  // the first
  Index heads;
  Index index;  // among the job's splits

  Index rows() const { return heads * job->rows; }  // ordered by KV head
  VisibleKeys keys() const {
    return job->splits == 1 ? job->visible
                            : job->visible.slice(index * job->split_tiles, job->split_tiles);
  }
  /// The same keys, for its head `i` alone.
  Split of_head(Index i) const { return {job, head + i, 1, index}; }
};

/// A row of a split: one query head of one query.
struct SplitRow {
  Index number;  // in the split
  Index query;   // in the request
  Index head;
};

/// Calls `visit(row)` for each of a split's rows, in order.
template <class Visit>
KVATTN_INLINE void for_rows(const Split& split, Visit visit) {
  const Job job = *split.job;                // a copy, which stores cannot alias
  Index first = split.head * job.gqa_ratio;  // query head of the present KV head
  SplitRow row{0, job.query, first + job.head};
  for (Index turn = job.rows, end = split.rows(); row.number < end;) {
    visit(row);
    if (++row.number == turn) {
      turn += job.rows;
      first += job.gqa_ratio;
      row = {row.number, job.query, first + job.head};
    } else if (++row.head == first + job.gqa_ratio) {
      row = {row.number, row.query + 1, first};
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
