// One thread's work on an indexer's split: sums each tile's scores over the heads, and then writes
// them out, or keeps the best.
#pragma once

#include <kvattn/attention/worker.hpp>
#include <kvattn/indexer/problem.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The lists of a job's queries, as [query][list]. There are none if the scores are wanted.
struct TopLists {
  std::int32_t* memory;
  Index count;
  Index most;

  TopList operator[](Index i) const { return {memory + i * TopList::words_for(most), most}; }
};

/// It has the calls of attention's `Worker`, for `Execution`.
class IndexerWorker {
 public:
  /// Its scratch is attention's, and then a job's lists.
  static Index scratch_bytes(const IndexerProblem& problem) {
    const Index floats = problem.schedule.totals().most_rows * row_floats(problem);
    return Scratch(problem, nullptr).bytes + round_up(floats * Index{sizeof(float)}, cache_line);
  }
  /// A row's share of the memory of its query's lists.
  static Index row_floats(const IndexerProblem& problem) {
    return problem.selects ? ceil_div(problem.query_words(), problem.queries.heads) : 1;
  }

  IndexerWorker(const IndexerProblem& problem, std::byte* scratch)
      : problem_(problem),
        attention_(problem, scratch),
        own_lists_(reinterpret_cast<float*>(scratch + attention_.scratch().bytes)) {}

  void do_job(const Split& split) const {
    const TopLists lists = state_at(own_lists_, 0, split);
    load_queries(split);
    do_branch(split, lists);
    write_outputs(split, lists);
  }

  void load_queries(const Split& split) const { attention_.load_queries(split); }

  void do_branch(Split split, const TopLists& lists) const {
    const Job& job = *split.job;
    for (Index i = 0; i < lists.count; ++i) lists[i].clear();
    const Index end = lesser(split.index + job.branch_splits, job.splits);
    Index written = first_key_of(split);
    for (; split.index < end; ++split.index) {
      for (VisibleKeys rest = split.keys(); !rest.empty();) {
        const Range keys = rest.take(rest.tiles());
        Pipeline(problem_, attention_.scratch(), split, keys, rest, {nullptr, job.rows, 0})
            .score([&](const PassTile& tile, const ScoreRules& rules) {
              hide_scores(job, {std::exchange(written, tile.tokens.end), tile.first_key});
              take_tile(job, tile, rules, lists);
            });
      }
    }
    hide_scores(job, {written, first_key_of(split)});
  }

  static void merge(const TopLists& lists, const TopLists& later) {
    for (Index i = 0; i < lists.count; ++i) lists[i].add(later[i]);
  }

  void write_outputs(const Split& split, const TopLists& lists) const {
    const Job& job = *split.job;
    const TopKeys& top = problem_.top;
    const Index each = problem_.indexer.lists;
    std::int32_t* to =
        top.entries.data() + (job.request->first_query + job.query) * each * top.count;
    for (Index i = 0; i < lists.count; ++i, to += top.count) {
      const std::span<const std::int32_t> best = lists[i].best();
      std::memcpy(to, best.data(), best.size_bytes());
      Index count = std::ssize(best);
      const Index tokens = job.request->visibility.position + job.query + i / each + 1;
      if (top.unfinished && tokens > 0 && tokens % problem_.pool != 0) {
        const auto own = static_cast<std::int32_t>(tokens / problem_.pool / top.block);
        if (count == 0 || to[count - 1] != own) to[count++] = own;
      }
      while (count < top.count) to[count++] = -1;
    }
  }

  TopLists state_at(float* memory, Index first, const Split& split) const {
    return {reinterpret_cast<std::int32_t*>(memory + first * row_floats(problem_)),
            problem_.selects ? queries_of(*split.job) * problem_.indexer.lists : 0,
            problem_.list_size};
  }

 private:
  static Index queries_of(const Job& job) { return job.rows / job.gqa_ratio; }

  /// The first key whose scores a split writes. It writes those up to the next split's.
  Index first_key_of(const Split& split) const {
    if (split.index == 0) return 0;
    return split.index < split.job->splits ? split.keys().front().first : problem_.scores.dim;
  }

  KVATTN_NOINLINE void take_tile(const Job& job, const PassTile& tile, const ScoreRules& rules,
                                 const TopLists& lists) const {
    const Index each = problem_.indexer.lists;
    const Index heads = job.gqa_ratio / each;
    const Range keys{tile.first_key, tile.tokens.end};
    for (Index i = 0; i < queries_of(job) * each; ++i) {
      const Index query = job.query + i / each;
      const Index row = job.request->first_query + query;
      const std::uint64_t seen = tile.has_rules ? rules.seen_by(query, tile) : tile.keys();
      const float* const weights = problem_.head_weights.data();
      alignas(cache_line) float sums[tile_tokens + most_lanes];
      // Rows that were not scored see nothing, so what they sum up to is overwritten.
      kernels().sum_heads(
          {attention_.scratch().scores + i * heads * tile_tokens, heads,
           problem_.head_weights.empty() ? nullptr : weights + (row * each + i % each) * heads,
           tile.bias.is_zero ? nullptr : tile.bias.rows[i * heads].values, problem_.indexer.relu},
          sums);
      for (std::uint64_t hidden = tile.keys() & ~seen; hidden != 0; hidden &= hidden - 1) {
        sums[std::countr_zero(hidden)] = minus_infinity;
      }
      const float* const first = sums + (keys.first - tile.tokens.first);
      if (problem_.selects) {
        offer(first, keys, *job.request, query, lists[i]);
      } else {
        write_scores(first, keys, row, i % each);
      }
    }
  }

  /// Offers a list the scores of some `keys` of a tile.
  KVATTN_KERNEL void offer(const float* scores, Range keys, const CheckedRequest& request,
                           Index query, const TopList& list) const {
    Grade grades[tile_tokens];
    std::int32_t entries[tile_tokens];
    Index count = keys.size();
    std::int32_t nans = 0;
    for (Index t = 0; t < count; ++t) {
      grades[t] = grade_of(scores[t]);
      entries[t] = static_cast<std::int32_t>(keys.first + t);
      nans |= infinity_bits - (bits_as<std::int32_t>(scores[t]) & INT32_MAX);
    }
    for (Index t = 0; nans < 0 && t < count; ++t) {
      if (grades[t] >= hidden_grade && grades[t] <= -hidden_grade) continue;
      problem_.first_nan.note(request.first_query + query, keys.first + t);
      grades[t] = hidden_grade;
    }
    const TopKeys& top = problem_.top;
    if (top.block > 1) count = join_blocks(grades, entries, keys);
    if (top.keep_first > 0 || top.keep_last > 0) {
      raise_kept({grades, to_size(count)}, entries, request.visibility, query);
    }
    list.add(grades, entries, count);
  }

  /// Gives the top grade to the visible entries that a query must keep. A tree's nodes count by
  /// their depth.
  void raise_kept(std::span<Grade> grades, const std::int32_t* entries,
                  const Visibility& visibility, Index query) const {
    const TopKeys& top = problem_.top;
    const auto place = [&](Index i) { return visibility.is_tree() ? visibility.key_place(i) : i; };
    const Range seen = visibility.to_any({query, query + 1}).hull();
    if (seen.empty()) return;
    const Range optional{place(seen.first / top.block) + top.keep_first,
                         place((seen.end - 1) / top.block) + 1 - top.keep_last};
    for (std::size_t i = 0; i < grades.size(); ++i) {
      if (grades[i] > hidden_grade && !optional.contains(place(entries[i]))) grades[i] = top_grade;
    }
  }

  /// Turns the grades of some `keys` into those of their blocks. Returns how many those are.
  Index join_blocks(Grade* grades, std::int32_t* entries, Range keys) const {
    const Index block = problem_.top.block;
    Index count = 0;
    for (Index entry = keys.first / block; entry * block < keys.end; ++entry, ++count) {
      const Range own = keys.within({entry * block, (entry + 1) * block});
      Grade best = hidden_grade;
      for (Index t = own.first - keys.first; t < own.end - keys.first; ++t) {
        best = grades[t] > best ? grades[t] : best;
      }
      grades[count] = best;
      entries[count] = static_cast<std::int32_t>(entry);
    }
    return count;
  }

  /// For up to a tile of keys. `from` has a vector more.
  void write_scores(const float* from, Range keys, Index row, Index list) const {
    Row to = row_at(problem_.scores, row, list);
    to.data += keys.first * to.stride;
    const float one = 1;
    kernels().store_rows(from, 0, keys.size(), &one, as_list(to));
  }

  /// If the scores are wanted, writes those of some keys that no query of a job sees.
  void hide_scores(const Job& job, Range keys) const {
    if (keys.empty() || problem_.selects) return;
    float hidden[tile_tokens + most_lanes];
    for (float& score : hidden) score = minus_infinity;
    const Index each = problem_.indexer.lists;
    for (Index i = 0; i < queries_of(job) * each; ++i) {
      for (Index first = keys.first; first < keys.end; first += tile_tokens) {
        write_scores(hidden, keys.within({first, first + tile_tokens}),
                     job.request->first_query + job.query + i / each, i % each);
      }
    }
  }

  const IndexerProblem& problem_;
  Worker attention_;
  float* own_lists_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
