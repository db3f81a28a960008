// Cuts a batch into splits, and deals them to threads.
//
// Where a request is cut depends only on that request and the number of heads. That is why a result
// has the same bits for any number of threads and in any batch. A split takes a range of adjacent
// heads through each tile; as heads never meet, how many it has changes no bit either.
//
// Splits are numbered by request, then range of heads, then job, then index. So a thread's share is
// some adjacent heads, in the order in which an append deals them too.
#pragma once

#include <kvattn/attention/split.hpp>
#include <kvattn/core/buffer.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class Schedule {
 public:
  /// What all the jobs come to, for each KV head.
  struct Totals {
    Index splits = 0;
    Index tokens = 0;  // that are read
    Index pairs = 0;   // of a row and a key
    Index cost = 0;
    Index most_rows = 1;       // in a job
    Index most_pass_rows = 1;  // a job's rows, times the tiles of its passes
    Index most_packed_bytes = 0;
    Index fewest_job_rows = INT64_MAX;  // that any job's recipe allows
    Index most_entries = 0;             // that a query selects
    bool gathers_tiles = false;         // some job has a selection or a listed sequence
    bool has_coarse_job = false;
    bool may_sample = false;   // some job does, or will when its sequence has grown
    bool parts_heads = false;  // some job packs its tiles, or its heads read different ones
    // These are for full sequences, so that the workspace does not grow with a sequence:
    Index most_splits = 1;  // of a job
    Index partials = 0;     // the results of splits, if all jobs were parallel
    Index partial_rows = 0;
  };

  /// The memory for the parallel jobs.
  struct Partials {
    Index rows = 0;
    Index counters = 0;
    Index most_counters = 0;  // when the sequences have grown
  };

  /// `heads` are KV heads.
  void reset(Index heads, Index gqa_ratio) {
    jobs_.reset(0);
    heads_ = head_ranges_ = heads;
    gqa_ratio_ = gqa_ratio;
    split_heads_ = 1;
    totals_ = {};
  }

  /// The request has its recipe, and must outlive the work.
  void add(const CheckedRequest& request) {
    Range siblings{jobs_.size(), jobs_.size()};
    for_jobs(request, [&](Range) { ++siblings.end; });
    jobs_.reserve(siblings.end);
    for_jobs(request, [&](Range rows) { add_job(request, rows, siblings); });
    const Selection& selection = request.selection;
    totals_.most_entries = greater(totals_.most_entries, selection.count);
    totals_.gathers_tiles = totals_.gathers_tiles || request.gathers_tiles();
    totals_.may_sample = totals_.may_sample || request.may_sample;
    const bool heads_differ = selection.per_head || request.bias.array.head_stride != 0;
    totals_.parts_heads = totals_.parts_heads || heads_differ || request.recipe->is_matrix;
    totals_.fewest_job_rows = lesser(totals_.fewest_job_rows, request.recipe->job_rows);
  }

  /// Gives splits the most heads that leave each thread four of them, as its heads share the fixed
  /// costs of a split and of each tile. Call it after the last `add`.
  void join_heads(int threads) {
    split_heads_ = most_heads();
    const Index even = totals_.splits * heads_ / (Index{4} * threads);
    if (threads > 1) split_heads_ = lesser(split_heads_, greater(1, even));
    while (heads_ % split_heads_ != 0) --split_heads_;
    head_ranges_ = heads_ / split_heads_;
  }

  /// Chooses the parallel jobs: those that are, in one range of heads, a sixteenth of a thread's
  /// work or more. They get the shortest branches whose partial results fit in `spare_rows`. Call
  /// it last.
  Partials make_parallel(int threads, Index spare_rows) {
    const Index pieces = threads > 1 ? Index{16} * threads : 0;
    // More partial results than two for each piece would balance the threads no better.
    const Index useful = 2 * pieces * totals_.most_rows * most_heads();
    const Index room = lesser(lesser(heads_ * totals_.partial_rows, spare_rows), useful);
    if (room <= 0) return {};
    const Index least = ceil_div(totals_.pairs, pieces) * head_ranges_;
    for (Index length = 1;; length *= 2) {
      Partials used;
      for (Index i = 0; i < jobs_.size(); ++i) {
        Job& job = jobs_[i];
        if (job.visible.size() * job.rows < least) continue;
        job.branch_splits = length;
        if (!job.is_parallel()) continue;
        job.first_partial =
            std::exchange(used.rows, used.rows + heads_ * job.branches() * job.rows);
        job.first_counter =
            std::exchange(used.counters, used.counters + head_ranges_ * job.branches());
      }
      if (used.rows <= room) return {room, used.counters, lesser(heads_ * totals_.partials, room)};
    }
  }

  const Totals& totals() const { return totals_; }
  Index splits() const { return totals_.splits * head_ranges_; }

  /// Null unless there are jobs, and all have the same.
  const Recipe* common_recipe() const {
    for (const Job& job : jobs_.span()) {
      if (job.request->recipe != jobs_[0].request->recipe) return nullptr;
    }
    return jobs_.size() == 0 ? nullptr : jobs_[0].request->recipe;
  }

  /// The most KV heads that a split may have.
  Index most_heads() const {
    if (totals_.parts_heads) return 1;
    return greater(
        1, lesser(lesser(heads_, most_split_heads), totals_.fewest_job_rows / totals_.most_rows));
  }

  bool is_gemv(const CheckedRequest& request) const {
    const Recipe* const recipe = request.recipe;
    return recipe != nullptr && !recipe->is_matrix && request.queries <= 1 &&
           request.queries * gqa_ratio_ <= recipe->job_rows;
  }

  Split split(Index number) const {
    KVATTN_ASSERT(number >= 0 && number < splits());
    const Place place = find<&Job::numbers>(number);
    return {place.job, place.head_range * split_heads_, split_heads_, place.offset};
  }

  /// The split with the next number; after the last, the first.
  Split after(const Split& split) const {
    if (split.index + 1 < split.job->splits) {
      return {split.job, split.head, split_heads_, split.index + 1};
    }
    const Range siblings = split.job->siblings;
    if (split.job != &jobs_[siblings.end - 1]) return {split.job + 1, split.head, split_heads_, 0};
    if (split.head + split_heads_ < heads_) {
      return {&jobs_[siblings.first], split.head + split_heads_, split_heads_, 0};
    }
    return {&jobs_[siblings.end < jobs_.size() ? siblings.end : 0], 0, split_heads_, 0};
  }

  /// The number of the first split in a thread's share. Shares cost about the same, though the jobs
  /// of a causal prompt do not. With few splits, it matters more that each thread has some.
  Index share_start(int thread, int threads) const {
    if (thread == 0 || thread == threads || splits() <= Index{2} * threads) {
      return splits() * thread / threads;
    }
    const Place place = find<&Job::costs>(totals_.cost * head_ranges_ / threads * thread);
    const Job& job = *place.job;
    const Range request{jobs_[job.siblings.first].numbers.first,
                        jobs_[job.siblings.end - 1].numbers.end};
    const Index index = (place.offset * job.splits + job.costs.size() / 2) / job.costs.size();
    return request.first * (head_ranges_ - 1) + place.head_range * request.size() +
           job.numbers.first + index;
  }

 private:
  /// A long request is cut into about `wanted_splits`, a few more than the largest servers have
  /// cores. Its jobs are not cut if it has `enough_jobs`, counted over all KV heads.
  static constexpr Index wanted_splits = 256;
  static constexpr Index enough_jobs = 192;
  /// With fewer, too few blocks are light for sampling to gain.
  static constexpr Index least_sampled_keys = 1024;

  struct Place {
    const Job* job;
    Index head_range;
    Index offset;  // within that job, in those heads
  };

  /// Calls `visit(rows)` for each job of a request.
  template <class Visit>
  void for_jobs(const CheckedRequest& request, Visit visit) const {
    const Index most = request.recipe->job_rows;
    for (Index query = request.due.first; query < request.due.end;) {
      const Index first_query = std::exchange(query, request.end_of_alike(query));
      const Range rows{first_query * gqa_ratio_, query * gqa_ratio_};
      // Make the jobs as equal as whole panels allow: a small last job would read every tile for
      // only a few rows.
      Index each = most;
      if (rows.size() > most) {
        const Index even = ceil_div(rows.size(), ceil_div(rows.size(), most));
        each = lesser(most, round_up(even, request.recipe->panel_rows));
      }
      for (Index first = rows.first; first < rows.end; first += each) {
        visit(rows.within({first, first + each}));
      }
    }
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

  /// The same for a number that counts through all ranges of heads, in the order of the splits.
  template <Range Job::*Counts>
  Place find(Index number) const {
    const Range siblings = job_at<Counts>(number / head_ranges_, {0, jobs_.size()}).siblings;
    const Range request{(jobs_[siblings.first].*Counts).first,
                        (jobs_[siblings.end - 1].*Counts).end};
    const Index within = number - request.first * head_ranges_;
    const Index in_range = request.first + within % request.size();
    const Job& job = job_at<Counts>(in_range, siblings);
    return {&job, within / request.size(), in_range - (job.*Counts).first};
  }

  void add_job(const CheckedRequest& request, Range rows, Range siblings) {
    const Recipe& recipe = *request.recipe;
    KVATTN_ASSERT(!rows.empty() && rows.size() <= recipe.job_rows);
    const Range queries{rows.first / gqa_ratio_, (rows.end - 1) / gqa_ratio_ + 1};
    VisibleKeys visible = request.visibility.to_any(queries);
    if (request.has_selection()) {
      const Index length = request.sequence.extent.length;
      const Index block = request.selection.block;
      visible = {{},
                 {0, lesser(length, lesser(request.selection.count, length / block + 1) * block)}};
    }
    const Index most = count_splits(visible.size(), rows.size(), siblings.size(), recipe.is_matrix);
    const bool samples = request.may_sample && visible.size() >= least_sampled_keys;
    Index split_tiles = greater(1, ceil_div(visible.tiles(), most));
    if (samples) split_tiles = round_up(split_tiles, most_pass_tiles);
    const Index splits = greater(1, ceil_div(visible.tiles(), split_tiles));
    // An estimate of the time: starting a job costs as much as a tile, and reading a tile as much
    // as the arithmetic of four rows. The cap keeps the sum over all jobs from overflowing.
    const Index cost = lesser(visible.tiles() + 1, Index{1} << 20) * (rows.size() + 4);
    const Index pass_tiles = samples ? most_pass_tiles : recipe.pass_tiles(rows.size());
    const auto bytes_for = [&](const TileReader* reader) {
      return reader == nullptr ? 0 : round_up(reader->packed_query_bytes(rows.size()), cache_line);
    };
    const Index coarse_start = bytes_for(recipe.readers.keys.body);
    const Index packed_bytes = coarse_start + bytes_for(recipe.readers.keys.coarse);
    const bool is_coarse = recipe.is_coarse(rows.size(), visible.size() - queries.size());
    Totals& all = totals_;
    jobs_.add({.request = &request,
               .gqa_ratio = gqa_ratio_,
               .query = queries.first,
               .head = rows.first % gqa_ratio_,
               .rows = rows.size(),
               .pass_tiles = pass_tiles,
               .samples = samples,
               .is_coarse = is_coarse,
               .packed_bytes = packed_bytes,
               .coarse_start = coarse_start,
               .visible = visible,
               .common = request.visibility.to_all(queries),
               .splits = splits,
               .split_tiles = split_tiles,
               .siblings = siblings,
               .numbers = {all.splits, all.splits + splits},
               .costs = {all.cost, all.cost + cost},
               .length_seen = request.length_seen_by(queries.first)});
    all.has_coarse_job = all.has_coarse_job || is_coarse;
    all.splits += splits;
    all.tokens += visible.size();
    all.pairs = lesser(all.pairs + visible.size() * rows.size(), largest_size);
    all.cost += cost;
    all.most_rows = greater(all.most_rows, rows.size());
    all.most_pass_rows = greater(all.most_pass_rows,
                                 (request.may_sample ? most_pass_tiles : pass_tiles) * rows.size());
    all.most_packed_bytes = greater(all.most_packed_bytes, packed_bytes);
    const Index when_full =
        count_splits(request.sequence.room, rows.size(), siblings.size(), recipe.is_matrix);
    if (when_full == 1) return;
    all.most_splits = greater(all.most_splits, when_full);
    all.partials += when_full;
    all.partial_rows += when_full * rows.size();
  }

  /// How many splits a job over `tokens` gets. Each has a fixed cost, so they are short only if the
  /// job has several rows, or if few heads must keep many threads busy.
  Index count_splits(Index tokens, Index rows, Index jobs, bool is_matrix) const {
    if (tokens <= 256 || heads_ * jobs >= enough_jobs) return 1;
    const Index length = greater(256, lesser(128 * heads_ * jobs, is_matrix ? 1024 : 1024 / rows));
    return lesser(ceil_div(tokens, length), ceil_div(wanted_splits, heads_ * jobs));
  }

  Buffer<Job> jobs_;
  Index heads_ = 0;
  Index gqa_ratio_ = 0;
  Index split_heads_ = 0;
  Index head_ranges_ = 0;
  Totals totals_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
