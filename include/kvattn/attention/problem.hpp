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
      : row_{0, part.job->query, part.head * group + part.job->head},
        rows_(part.job->rows),
        heads_{part.head * group, (part.head + 1) * group} {}

  PartRows begin() const { return *this; }
  Index end() const { return rows_; }

  bool operator!=(Index end) const { return row_.number != end; }
  PartRow operator*() const { return row_; }
  void operator++() {
    ++row_.number;
    if (++row_.head == heads_.end) row_ = {row_.number, row_.query + 1, heads_.first};
  }

 private:
  PartRow row_;
  Index rows_;
  Range heads_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
