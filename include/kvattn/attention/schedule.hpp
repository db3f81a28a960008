// Cuts a batch into parts, which threads can take in any order.
//
// Where a request is cut depends only on that request and the number of heads. That is why a result
// has the same bits for any number of threads and in any batch. A part takes a band of adjacent
// heads through each tile; as heads never meet, the band's width changes no bit either.
#pragma once

#include <kvattn/attention/checked_request.hpp>
#include <kvattn/core/buffer.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The most rows in a part. They are enough that reading a tile costs nothing beside the
/// arithmetic, and few enough that their queries and sums stay near. It is a whole number of
/// panels, wide or not.
inline constexpr Index block_rows = 48;

/// Rows that pass over each tile together; the same job is done for each KV head. A request has a
/// row for each query and each query head of a KV head, by query.
struct Job {
  const CheckedRequest* request;
  Index query;  // of its first row, in the request
  Index head;   // of its first row, among those of a KV head
  Index rows;
  Seen seen;    // by any row
  Seen common;  // by all of them
  Index parts;
  Index part_tiles;  // the last part may have fewer
  Index first_part;  // in a count over all jobs, for one band
  /// Whether threads may share the parts of a band. If not, one thread does and merges them in
  /// turn, which gives the same bits and keeps nothing.
  bool spread = false;
  Index first_partial = 0;  // the row where spread parts leave their results
};

struct Part {
  const Job* job;
  Index head;  // the first of its band
  Index heads;
  Index index;

  Index rows() const { return heads * job->rows; }  // by head
  Seen keys() const {
    return job->parts == 1 ? job->seen : job->seen.slice(index * job->part_tiles, job->part_tiles);
  }
};

class Schedule {
 public:
  /// `group` is the number of query heads for each KV head.
  void reset(Index heads, Index group, Index requests) {
    requests_.reset(requests);
    jobs_.reset(0);
    heads_ = bands_ = heads;
    group_ = group;
    band_ = most_rows_ = 1;
    parts_ = partials_ = tokens_ = pairs_ = 0;
  }

  void add(const CheckedRequest& checked) {
    requests_.add(checked);
    const CheckedRequest& request = requests_[requests_.size() - 1];
    const Index rows = checked_product(request.queries, group_);
    const Index jobs = ceil_div(rows, block_rows);
    jobs_.reserve(jobs_.size() + jobs);
    for (Index first = 0; first < rows; first += block_rows) {
      add_job(request, {first, lesser(first + block_rows, rows)}, jobs);
    }
  }

  /// After the last `add`. Makes the bands as wide as leaves the threads enough parts.
  void join_heads(int threads) {
    band_ = widest_band();
    if (threads > 1) band_ = lesser(band_, greater(1, parts_ * heads_ / (Index{8} * threads)));
    while (heads_ % band_ != 0) --band_;
    bands_ = heads_ / band_;
  }

  /// Last of all. A job is spread only if a band of it is much of a thread's work, and while the
  /// partial results fit in `most_partials` rows. The largest jobs come first; among similar ones
  /// the last, as the end of a call is when threads would otherwise be idle.
  void spread(int threads, Index most_partials) {
    const Index shares = threads > 1 ? Index{16} * threads : 0;
    partials_ =
        lesser(lesser(partials_, most_partials), shares * most_parts * most_rows_ * widest_band());
    if (partials_ == 0) return;
    const Index least = greater(1, ceil_div(pairs_, shares) * bands_);
    Index size = least;
    while (size <= pairs_ / 2) size *= 2;
    for (Index row = 0; size >= least; size /= 2) {
      for (Index i = jobs(); i-- > 0;) {
        Job& job = jobs_[i];
        if (job.spread || job.parts == 1 || job.seen.size() * job.rows < size) continue;
        const Index rows = heads_ * job.parts * job.rows;
        if (row + rows > partials_) continue;
        job.spread = true;
        job.first_partial = std::exchange(row, row + rows);
      }
    }
  }

  Index heads() const { return heads_; }
  Index group() const { return group_; }
  std::span<const CheckedRequest> requests() const { return requests_.span(); }
  Index jobs() const { return jobs_.size(); }
  Index widest_band() const { return lesser(lesser(heads_, 16), block_rows / most_rows_); }
  Index parts() const { return parts_ * bands_; }
  Index partial_rows() const { return partials_; }
  Index most_rows() const { return most_rows_; }  // in a job
  Index tokens() const { return tokens_; }        // that are read, for each head
  Index pairs() const { return pairs_; }          // of a row and a key, for each head

  bool is_gemv(const CheckedRequest& request) const {
    return request.queries <= 1 && group_ <= block_rows;
  }

  /// Counts the pairs of a job and a head.
  Index head_number(const Part& part) const {
    return (part.job - jobs_.data()) * heads_ + part.head;
  }

  /// Parts are numbered by job, then band, then index.
  Part part(Index number) const {
    Index first = 0;
    for (Index end = jobs(); end - first > 1;) {
      const Index middle = (first + end) / 2;
      (jobs_[middle].first_part * bands_ <= number ? first : end) = middle;
    }
    const Job& job = jobs_[first];
    const Index within = number - job.first_part * bands_;
    return {&job, within / job.parts * band_, band_, within % job.parts};
  }

  /// The part with the next number; after the last, the first.
  Part after(const Part& part) const {
    if (part.index + 1 < part.job->parts) return {part.job, part.head, band_, part.index + 1};
    if (part.head + band_ < heads_) return {part.job, part.head + band_, band_, 0};
    return {part.job == &jobs_[jobs() - 1] ? jobs_.data() : part.job + 1, 0, band_, 0};
  }

 private:
  static constexpr Index most_parts = 64;

  void add_job(const CheckedRequest& request, Range rows, Index jobs) {
    const Range queries{rows.first / group_, (rows.end - 1) / group_ + 1};
    const Seen seen = request.sight.by_any(queries);
    const Index most = count_parts(seen.size(), request.queries, jobs);
    const Index part_tiles = greater(1, ceil_div(seen.tiles(), most));
    const Index parts = greater(1, ceil_div(seen.tiles(), part_tiles));
    jobs_.add({&request, queries.first, rows.first % group_, rows.size(), seen,
               request.sight.by_all(queries), parts, part_tiles, parts_});
    // Room is counted for a full sequence, so that the workspace does not grow with it.
    const Index room = count_parts(request.sequence.room, request.queries, jobs);
    if (room > 1) partials_ += heads_ * room * rows.size();
    parts_ += parts;
    tokens_ += seen.size();
    pairs_ = lesser(pairs_ + seen.size() * rows.size(), largest_size);
    most_rows_ = greater(most_rows_, rows.size());
  }

  /// A part has a fixed cost, so parts are short only where few heads must feed many threads. The
  /// limit on their number bounds the workspace.
  Index count_parts(Index tokens, Index queries, Index jobs) const {
    if (tokens <= 256) return 1;
    const Index length = greater(256, lesser(128 * heads_ * jobs, 1024));
    const Index limit = greater(most_parts / queries, ceil_div(32, heads_ * jobs));
    return lesser(ceil_div(tokens, length), limit);
  }

  Buffer<CheckedRequest> requests_;
  Buffer<Job> jobs_;
  Index heads_ = 0;
  Index group_ = 0;
  Index band_ = 0;
  Index bands_ = 0;
  Index parts_ = 0;  // of one band
  Index partials_ = 0;
  Index tokens_ = 0;
  Index pairs_ = 0;
  Index most_rows_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
