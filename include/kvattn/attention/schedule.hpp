// Cuts a batch into parts, which threads can take in any order.
//
// Where a sequence is cut depends only on the keys that it sees and the number of KV heads and
// queries. That is why a result has the same bits for any number of threads and in any batch.
#pragma once

#include <kvattn/attention/sight.hpp>
#include <kvattn/core/buffer.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// One query row: the same parts for each KV head.
struct Job {
  SequenceMap sequence;
  Seen seen;
  Index parts;
  Index part_tiles;     // the last part may have fewer
  Index first_partial;  // where its parts leave their results, if it has more than one
  Index first_part;     // in a count over all jobs and heads
};

struct Part {
  Index row;  // the job's index
  Index head;
  Index index;
};

class Schedule {
 public:
  void reset(Index heads, Index rows) {
    jobs_.reset(rows);
    heads_ = heads;
    parts_ = partials_ = tokens_ = 0;
  }

  /// Adds a row from a request of `queries` rows. Room for partial results is counted for the most
  /// keys that it could see, so that the workspace does not grow with the sequence.
  void add(const SequenceMap& sequence, const Seen& seen, Index queries, Index capacity) {
    const Index tokens = seen.size();
    const Index part_tiles = greater(1, ceil_div(seen.tiles(), count_parts(tokens, queries)));
    const Index parts = greater(1, ceil_div(seen.tiles(), part_tiles));
    jobs_.add({sequence, seen, parts, part_tiles, partials_, parts_});
    const Index room = count_parts(capacity, queries);
    if (room > 1) partials_ += heads_ * room;
    parts_ += heads_ * parts;
    tokens_ += tokens;
  }

  Index heads() const { return heads_; }
  Index rows() const { return jobs_.size(); }
  Index parts() const { return parts_; }
  Index partials() const { return partials_; }
  Index tokens() const { return tokens_; }
  const Job& job(const Part& part) const { return jobs_[part.row]; }

  Seen keys_of(const Part& part) const {
    const Job& whole = job(part);
    if (whole.parts == 1) return whole.seen;
    return whole.seen.slice(part.index * whole.part_tiles, whole.part_tiles);
  }

  /// Parts are numbered by row, then head, then index.
  Part part(Index number) const {
    Index row = 0;
    for (Index end = rows(); end - row > 1;) {
      const Index middle = (row + end) / 2;
      (jobs_[middle].first_part <= number ? row : end) = middle;
    }
    const Job& job = jobs_[row];
    return {row, (number - job.first_part) / job.parts, (number - job.first_part) % job.parts};
  }

  /// The part with the next number; after the last, the first.
  Part after(const Part& part) const {
    if (part.index + 1 < job(part).parts) return {part.row, part.head, part.index + 1};
    if (part.head + 1 < heads_) return {part.row, part.head + 1, 0};
    return {part.row + 1 < rows() ? part.row + 1 : 0, 0, 0};
  }

 private:
  /// A part has a fixed cost, so parts are short only where few heads must feed many threads. The
  /// limit of 64 bounds the workspace.
  Index count_parts(Index tokens, Index queries) const {
    const Index length = greater(256, lesser(128 * heads_, 1024));
    return greater(1, lesser(ceil_div(tokens, length), 64 / queries));
  }

  Buffer<Job> jobs_;
  Index heads_ = 0;
  Index parts_ = 0;
  Index partials_ = 0;
  Index tokens_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
