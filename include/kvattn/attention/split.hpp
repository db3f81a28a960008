// The units of attention's work: jobs, their splits, and the rows of those.
#pragma once

#include <kvattn/attention/checked_request.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Index widest_band = 16;  // in KV heads

/// Rows that pass over each tile together. The same job is done for each KV head. A request has a
/// row for each query and each query head of a KV head, ordered by query.
struct Job {
  const CheckedRequest* request;
  Index gqa_ratio;  // the query heads for each KV head
  Index query;      // that its first row belongs to, in the request
  Index head;       // that its first row belongs to, among the query heads of a KV head
  Index rows;
  VisibleKeys visible;  // to any row
  VisibleKeys common;   // to all rows
  Index splits;
  Index split_tiles;  // the last split may have fewer
  Index first_split;  // in a count over all jobs, for one band
  /// Whether threads may share the splits of a band. If not, one thread does and merges them in
  /// turn, which gives the same bits and keeps no partial results.
  bool is_shared = false;
  Index first_partial = 0;  // the row where shared splits leave their results
};

/// What a thread takes at a time, as in split-KV: some of a job's keys, in a band of adjacent KV
/// heads.
struct Split {
  const Job* job;
  Index head;  // the first of its band
  Index heads;
  Index index;  // among the job's splits

  Index rows() const { return heads * job->rows; }  // ordered by KV head
  VisibleKeys keys() const {
    return job->splits == 1 ? job->visible
                            : job->visible.slice(index * job->split_tiles, job->split_tiles);
  }
  /// The same keys, for the band's head `i` alone.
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
