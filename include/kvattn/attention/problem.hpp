// What a plan has checked and chosen, and all its threads share.
#pragma once

#include <kvattn/attention/channel_scores.hpp>
#include <kvattn/attention/prefetch.hpp>
#include <kvattn/attention/schedule.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct Problem {
  TileSource keys;
  TileSource values;
  ConstRows queries = {};
  Rows outputs = {};
  Options options = {};
  float scale = 0;  // times log2(e)
  Schedule schedule;
  PrefetchPlan prefetch;
  ChannelScores channels;  // if the keys are by channel
};

/// A row of a part: one query head of one query.
struct PartRow {
  Index number;  // in the part
  Index query;   // in the request
  Index head;
};

/// The rows of a part, for a range-based loop.
class PartRows {
 public:
  PartRows(const Part& part, Index group)
      : job_(*part.job),
        row_{0, job_.query, part.head * group + job_.head},
        rows_(part.rows()),
        heads_{part.head * group, (part.head + 1) * group},
        turn_(job_.rows) {}

  PartRows begin() const { return *this; }
  Index end() const { return rows_; }

  bool operator!=(Index end) const { return row_.number != end; }
  PartRow operator*() const { return row_; }
  void operator++() {
    if (++row_.number == turn_) {
      turn_ += job_.rows;
      heads_ = {heads_.end, 2 * heads_.end - heads_.first};
      row_ = {row_.number, job_.query, heads_.first + job_.head};
    } else if (++row_.head == heads_.end) {
      row_ = {row_.number, row_.query + 1, heads_.first};
    }
  }

 private:
  const Job& job_;
  PartRow row_;
  Index rows_;
  Range heads_;  // the query heads of the present KV head
  Index turn_;   // the first row of the next KV head
};

}  // namespace kvattn::detail::inline KVATTN_ABI
