// Cuts a batch into splits, and deals them to threads.
//
// Where a request is cut depends only on that request and the number of heads. That is why a result
// has the same bits for any number of threads and in any batch. A split takes a band of adjacent
// heads through each tile; as heads never meet, the band's width changes no bit either.
//
// Splits are numbered by request, then band, then job, then index. So a thread's share is some
// adjacent heads, in the order in which an append deals them too.
#pragma once

#include <kvattn/attention/split.hpp>
#include <kvattn/core/buffer.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// How many rows a job may have, as the kernels of both sides ask.
struct JobSizes {
  Index rows;                         // the most in a job
  Index least_wide_rows = INT64_MAX;  // a request with so many has wide jobs
  Index wide_rows = 0;                // the most in one of those
};

class Schedule {
 public:
  /// What all the jobs come to, for each KV head.
  struct Totals {
    Index splits = 0;
    Index tokens = 0;  // that are read
    Index pairs = 0;   // of a row and a key
    Index cost = 0;
    Index most_rows = 1;  // in a job
    Index wide_jobs = 0;
    Index most_entries = 0;     // that a query selects
    bool heads_differ = false;  // some selection is per head or gathered, so a band has one head
    // These are for full sequences, so that the workspace does not grow with a sequence:
    Index most_splits = 1;  // of a job
    Index partials = 0;     // the results of splits, if all jobs were shared
    Index partial_rows = 0;
  };

  /// The memory for the jobs that threads share.
  struct Shared {
    Index rows = 0;
    Index counters = 0;
    Index most_counters = 0;  // when the sequences have grown
  };

  /// `heads` are KV heads.
  void reset(Index heads, Index gqa_ratio, const JobSizes& sizes) {
    jobs_.reset(0);
    heads_ = bands_ = heads;
    gqa_ratio_ = gqa_ratio;
    sizes_ = sizes;
    band_ = 1;
    totals_ = {};
  }

  /// The request must outlive the work.
  void add(const CheckedRequest& request) {
    Range siblings{jobs_.size(), jobs_.size()};
    for_jobs(request, [&](Range) { ++siblings.end; });
    jobs_.reserve(siblings.end);
    for_jobs(request, [&](Range rows) { add_job(request, rows, siblings); });
    const Selection& selection = request.selection;
    totals_.most_entries = greater(totals_.most_entries, selection.count);
    totals_.heads_differ = totals_.heads_differ || selection.per_head || is_gathered(selection);
  }

  /// Chooses the widest bands that leave each thread eight splits. Call it after the last `add`.
  void join_heads(int threads) {
    band_ = most_heads();
    const Index even = totals_.splits * heads_ / (Index{8} * threads);
    if (threads > 1) band_ = lesser(band_, greater(1, even));
    while (heads_ % band_ != 0) --band_;
    bands_ = heads_ / band_;
  }

  /// Chooses the jobs that threads share: those of which one band is a sixteenth of a thread's work
  /// or more. They get the shortest spans whose partial results fit in `spare_rows`. Call it last.
  Shared share_jobs(int threads, Index spare_rows) {
    const Index pieces = threads > 1 ? Index{16} * threads : 0;
    // More partial results than two for each piece would balance the threads no better.
    const Index useful = 2 * pieces * totals_.most_rows * most_heads();
    const Index room = lesser(lesser(heads_ * totals_.partial_rows, spare_rows), useful);
    if (room <= 0) return {};
    const Index least = ceil_div(totals_.pairs, pieces) * bands_;
    for (Index span = 1;; span *= 2) {
      Shared used;
      for (Index i = 0; i < jobs_.size(); ++i) {
        Job& job = jobs_[i];
        if (job.visible.size() * job.rows < least) continue;
        job.span = span;
        if (!job.is_shared()) continue;
        job.first_partial = std::exchange(used.rows, used.rows + heads_ * job.spans() * job.rows);
        job.first_counter = std::exchange(used.counters, used.counters + bands_ * job.spans());
      }
      if (used.rows <= room) return {room, used.counters, lesser(heads_ * totals_.partials, room)};
    }
  }

  const Totals& totals() const { return totals_; }
  Index splits() const { return totals_.splits * bands_; }
  bool is_all_wide() const { return totals_.wide_jobs > 0 && totals_.wide_jobs == jobs_.size(); }

  /// The most KV heads that a band may have.
  Index most_heads() const {
    return totals_.wide_jobs > 0 || totals_.heads_differ
               ? 1
               : lesser(lesser(heads_, widest_band), sizes_.rows / totals_.most_rows);
  }

  bool is_gemv(const CheckedRequest& request) const {
    return request.queries <= 1 && request.queries * gqa_ratio_ <= sizes_.rows && !is_wide(request);
  }

  Split split(Index number) const {
    const Place place = find<&Job::numbers>(number);
    return {place.job, place.band * band_, band_, place.offset};
  }

  /// The split with the next number; after the last, the first.
  Split after(const Split& split) const {
    if (split.index + 1 < split.job->splits) return {split.job, split.head, band_, split.index + 1};
    const Range siblings = split.job->siblings;
    if (split.job != &jobs_[siblings.end - 1]) return {split.job + 1, split.head, band_, 0};
    if (split.head + band_ < heads_) return {&jobs_[siblings.first], split.head + band_, band_, 0};
    return {&jobs_[siblings.end < jobs_.size() ? siblings.end : 0], 0, band_, 0};
  }

  /// The number of the first split in a thread's share. Shares cost about the same, though the jobs
  /// of a causal prompt do not. With few splits, it matters more that each thread has some.
  Index share_start(int thread, int threads) const {
    if (thread == 0 || thread == threads || splits() <= Index{2} * threads) {
      return splits() * thread / threads;
    }
    const Place place = find<&Job::costs>(totals_.cost * bands_ / threads * thread);
    const Job& job = *place.job;
    const Range request{jobs_[job.siblings.first].numbers.first,
                        jobs_[job.siblings.end - 1].numbers.end};
    const Index index = (place.offset * job.splits + job.costs.size() / 2) / job.costs.size();
    return request.first * (bands_ - 1) + place.band * request.size() + job.numbers.first + index;
  }

 private:
  /// A long request is cut into about `wanted_splits`, a few more than the largest servers have
  /// cores. Its jobs are not cut if it has `enough_jobs`, counted over all KV heads.
  static constexpr Index wanted_splits = 256;
  static constexpr Index enough_jobs = 192;

  struct Place {
    const Job* job;
    Index band;
    Index offset;  // within that job, in that band
  };

  /// How many of a request's rows read the same tiles.
  Index rows_together(const CheckedRequest& request) const {
    return request.has_selection() ? gqa_ratio_ : request.due.size() * gqa_ratio_;
  }

  /// Calls `visit(rows)` for each job of a request.
  template <class Visit>
  void for_jobs(const CheckedRequest& request, Visit visit) const {
    const Index most = is_wide(request) ? sizes_.wide_rows : sizes_.rows;
    for (Index query = request.due.first; query < request.due.end;) {
      const Index first_query = std::exchange(query, request.end_of_alike(query));
      const Range rows{first_query * gqa_ratio_, query * gqa_ratio_};
      // Make the jobs as equal as whole panels allow: a small last job would read every tile for
      // only a few rows.
      Index each = most;
      if (rows.size() > most) {
        const Index even = ceil_div(rows.size(), ceil_div(rows.size(), most));
        each = lesser(most, round_up(even, whole_panel_rows));
      }
      for (Index first = rows.first; first < rows.end; first += each) {
        visit(rows.within({first, first + each}));
      }
    }
  }

  bool is_wide(const CheckedRequest& request) const {
    return rows_together(request) >= sizes_.least_wide_rows;
  }

  /// Binary search for the job whose `Counts`, its `numbers` or its `costs`, contain `number`.
  template <Range Job::*Counts>
  const Job& job_at(Index number, Range among) const {
    while (among.size() > 1) {
      const Index middle = (among.first + among.end) / 2;
      ((jobs_[middle].*Counts).first <= number ? among.first : among.end) = middle;
    }
    return jobs_[among.first];
  }

  /// The same for a number that counts through all bands, in the order of the splits.
  template <Range Job::*Counts>
  Place find(Index number) const {
    const Range siblings = job_at<Counts>(number / bands_, {0, jobs_.size()}).siblings;
    const Range request{(jobs_[siblings.first].*Counts).first,
                        (jobs_[siblings.end - 1].*Counts).end};
    const Index within = number - request.first * bands_;
    const Index in_band = request.first + within % request.size();
    const Job& job = job_at<Counts>(in_band, siblings);
    return {&job, within / request.size(), in_band - (job.*Counts).first};
  }

  void add_job(const CheckedRequest& request, Range rows, Range siblings) {
    const Range queries{rows.first / gqa_ratio_, (rows.end - 1) / gqa_ratio_ + 1};
    VisibleKeys visible = request.visibility.to_any(queries);
    if (request.has_selection()) {
      const Index length = request.sequence.extent.length;
      const Index block = request.selection.block;
      visible = {{},
                 {0, lesser(length, lesser(request.selection.count, length / block + 1) * block)}};
    }
    const Index most = count_splits(visible.size(), rows.size(), siblings.size(), is_wide(request));
    const Index split_tiles = greater(1, ceil_div(visible.tiles(), most));
    const Index splits = greater(1, ceil_div(visible.tiles(), split_tiles));
    // An estimate of the time: starting a job costs as much as a tile, and reading a tile as much
    // as the arithmetic of four rows. The cap keeps the sum over all jobs from overflowing.
    const Index cost = lesser(visible.tiles() + 1, Index{1} << 20) * (rows.size() + 4);
    Totals& all = totals_;
    jobs_.add({.request = &request,
               .gqa_ratio = gqa_ratio_,
               .query = queries.first,
               .head = rows.first % gqa_ratio_,
               .rows = rows.size(),
               .is_wide = is_wide(request),
               .visible = visible,
               .common = request.visibility.to_all(queries),
               .splits = splits,
               .split_tiles = split_tiles,
               .siblings = siblings,
               .numbers = {all.splits, all.splits + splits},
               .costs = {all.cost, all.cost + cost},
               .length_seen = request.length_seen_by(queries.first)});
    all.splits += splits;
    all.tokens += visible.size();
    all.pairs = lesser(all.pairs + visible.size() * rows.size(), largest_size);
    all.cost += cost;
    all.most_rows = greater(all.most_rows, rows.size());
    all.wide_jobs += is_wide(request) ? 1 : 0;
    const Index when_full =
        count_splits(request.sequence.room, rows.size(), siblings.size(), is_wide(request));
    if (when_full == 1) return;
    all.most_splits = greater(all.most_splits, when_full);
    all.partials += when_full;
    all.partial_rows += when_full * rows.size();
  }

  /// How many splits a job over `tokens` gets. Each has a fixed cost, so they are short only if the
  /// job has several rows, or if few heads must keep many threads busy.
  Index count_splits(Index tokens, Index rows, Index jobs, bool is_wide) const {
    if (tokens <= 256 || heads_ * jobs >= enough_jobs) return 1;
    const Index length = greater(256, lesser(128 * heads_ * jobs, is_wide ? 1024 : 1024 / rows));
    return lesser(ceil_div(tokens, length), ceil_div(wanted_splits, heads_ * jobs));
  }

  Buffer<Job> jobs_;
  Index heads_ = 0;
  Index gqa_ratio_ = 0;
  JobSizes sizes_ = {};
  Index band_ = 0;
  Index bands_ = 0;
  Totals totals_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
