// Cuts a batch into splits, which threads can take in any order.
//
// Where a request is cut depends only on that request and the number of heads. That is why a result
// has the same bits for any number of threads and in any batch. A split takes a band of adjacent
// heads through each tile; as heads never meet, the band's width changes no bit either.
#pragma once

#include <kvattn/attention/split.hpp>
#include <kvattn/core/buffer.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class Schedule {
 public:
  /// `heads` are KV heads. `job_rows` is the most rows in a job, as the kernels state it.
  void reset(Index heads, Index gqa_ratio, Index job_rows, Index requests) {
    requests_.reset(requests);
    jobs_.reset(0);
    heads_ = bands_ = heads;
    gqa_ratio_ = gqa_ratio;
    job_rows_ = job_rows;
    band_ = most_rows_ = 1;
    splits_ = partials_ = tokens_ = pairs_ = 0;
  }

  void add(const CheckedRequest& checked) {
    requests_.add(checked);
    const CheckedRequest& request = requests_[requests_.size() - 1];
    const Index rows = checked_product(request.queries, gqa_ratio_);
    const Index jobs = ceil_div(rows, job_rows_);
    jobs_.reserve(jobs_.size() + jobs);
    for (Index first = 0; first < rows; first += job_rows_) {
      add_job(request, {first, lesser(first + job_rows_, rows)}, jobs);
    }
  }

  /// After the last `add`. Makes the bands as wide as leaves the threads enough splits.
  void join_heads(int threads) {
    band_ = most_heads();
    if (threads > 1) band_ = lesser(band_, greater(1, splits_ * heads_ / (Index{8} * threads)));
    while (heads_ % band_ != 0) --band_;
    bands_ = heads_ / band_;
  }

  /// Last of all. Threads share a job only if one band of it is much of a thread's work, and while
  /// the partial results fit in `most_partials` rows. The largest jobs come first; among similar
  /// ones the last, as the end of a call is when threads would otherwise be idle. Returns the rows
  /// to make room for.
  Index share_jobs(int threads, Index most_partials) {
    const Index shares = threads > 1 ? Index{16} * threads : 0;
    const Index useful = shares * most_splits * most_rows_ * most_heads();
    const Index room = lesser(lesser(partials_, most_partials), useful);
    if (room <= 0) return 0;
    const Index least = greater(1, ceil_div(pairs_, shares) * bands_);
    Index size = least;
    while (size <= pairs_ / 2) size *= 2;
    for (Index row = 0; size >= least; size /= 2) {
      for (Index i = jobs(); i-- > 0;) {
        Job& job = jobs_[i];
        if (job.is_shared || job.splits == 1 || job.visible.size() * job.rows < size) continue;
        const Index rows = heads_ * job.splits * job.rows;
        if (row + rows > room) continue;
        job.is_shared = true;
        job.first_partial = std::exchange(row, row + rows);
      }
    }
    return room;
  }

  Index heads() const { return heads_; }
  std::span<const CheckedRequest> requests() const { return requests_.span(); }
  Index jobs() const { return jobs_.size(); }
  /// In a band.
  Index most_heads() const { return lesser(lesser(heads_, widest_band), job_rows_ / most_rows_); }
  Index splits() const { return splits_ * bands_; }
  Index most_rows() const { return most_rows_; }  // in a job
  Index tokens() const { return tokens_; }        // that are read, for each KV head
  Index pairs() const { return pairs_; }          // of a row and a key, for each KV head

  bool is_gemv(const CheckedRequest& request) const {
    return request.queries <= 1 && gqa_ratio_ <= job_rows_;
  }

  /// A number for each pair of a job and a KV head: this is that of the split's first head.
  Index head_number(const Split& split) const {
    return (split.job - jobs_.data()) * heads_ + split.head;
  }

  /// Splits are numbered by job, then band, then index.
  Split split(Index number) const {
    Index first = 0;
    for (Index end = jobs(); end - first > 1;) {
      const Index middle = (first + end) / 2;
      (jobs_[middle].first_split * bands_ <= number ? first : end) = middle;
    }
    const Job& job = jobs_[first];
    const Index within = number - job.first_split * bands_;
    return {&job, within / job.splits * band_, band_, within % job.splits};
  }

  /// The split with the next number; after the last, the first.
  Split after(const Split& split) const {
    if (split.index + 1 < split.job->splits) return {split.job, split.head, band_, split.index + 1};
    if (split.head + band_ < heads_) return {split.job, split.head + band_, band_, 0};
    return {split.job == &jobs_[jobs() - 1] ? jobs_.data() : split.job + 1, 0, band_, 0};
  }

 private:
  static constexpr Index most_splits = 64;

  void add_job(const CheckedRequest& request, Range rows, Index jobs) {
    const Range queries{rows.first / gqa_ratio_, (rows.end - 1) / gqa_ratio_ + 1};
    const VisibleKeys visible = request.visibility.to_any(queries);
    const Index most = count_splits(visible.size(), request.queries, jobs);
    const Index split_tiles = greater(1, ceil_div(visible.tiles(), most));
    const Index splits = greater(1, ceil_div(visible.tiles(), split_tiles));
    jobs_.add({&request, gqa_ratio_, queries.first, rows.first % gqa_ratio_, rows.size(), visible,
               request.visibility.to_all(queries), splits, split_tiles, splits_});
    // Room is counted for a full sequence, so that the workspace does not grow with it.
    const Index room = count_splits(request.sequence.room, request.queries, jobs);
    if (room > 1) partials_ += heads_ * room * rows.size();
    splits_ += splits;
    tokens_ += visible.size();
    pairs_ = lesser(pairs_ + visible.size() * rows.size(), largest_size);
    most_rows_ = greater(most_rows_, rows.size());
  }

  /// A split has a fixed cost, so splits are short only where few heads must feed many threads. The
  /// limit on their number bounds the workspace.
  Index count_splits(Index tokens, Index queries, Index jobs) const {
    if (tokens <= 256) return 1;
    const Index length = greater(256, lesser(128 * heads_ * jobs, 1024));
    const Index limit = greater(most_splits / queries, ceil_div(32, heads_ * jobs));
    return lesser(ceil_div(tokens, length), limit);
  }

  Buffer<CheckedRequest> requests_;
  Buffer<Job> jobs_;
  Index heads_ = 0;
  Index gqa_ratio_ = 0;
  Index job_rows_ = 0;
  Index band_ = 0;
  Index bands_ = 0;
  Index splits_ = 0;    // of one band
  Index partials_ = 0;  // the rows of partial results, if all jobs were shared
  Index tokens_ = 0;
  Index pairs_ = 0;
  Index most_rows_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
