// What was found for one kind of layer, and its text for a terminal.
#pragma once

#include <memory>
#include <string>

#include "tune/advice.hpp"

namespace kvattn::bench {

struct Report {
  Settings settings;
  Results results;
  Advice advice;
  /// The same search for a prefill cache in the recommended formats, if this one was for decoding.
  std::shared_ptr<const Report> prefill = {};
  /// The same in the pages of a `ModelCache`.
  std::shared_ptr<const Report> paged = {};

  const Measurement& best() const { return results.finalists[advice.best]; }
  /// `best()` if it has these formats, or else the fastest finalist that has them. One must.
  const Measurement& best_in(const FormatPair& formats) const;
};

/// Such as "2 sequences of 100 tokens".
std::string describe_sequences(const Workload& workload, Index tokens);
/// What each sequence holds, such as "100 tokens" or, with a pool, "25 keys".
std::string describe_length(const Workload& workload);
std::string describe_workload(const Workload& workload);

/// With a unit that suits it.
std::string show_time(double seconds);

/// The table, the lines to paste, and the times of prefetching and sampling. The lines are in the
/// namespace `scope`, unless that is empty.
std::string to_table(const Report& report, const Attention& attention, const std::string& scope);

}  // namespace kvattn::bench
