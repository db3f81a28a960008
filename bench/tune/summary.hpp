// The whole model: what its kinds of layer add up to, as text, as JSON and as a chart.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "tune/report.hpp"
#include "tune/sets.hpp"

namespace kvattn::bench {

/// One for each kind, or none if nothing was timed.
using Reports = std::span<const Report>;

/// The whole model in one of the job's formats.
struct Total {
  std::string format;
  std::vector<Index> kind_bytes = {};  // over all the layers of each kind
  double seconds = 0;                  // of attention and indexers in all layers, for one step
  double indexer_seconds = 0;          // their part of that

  Index bytes() const;
};

/// Each kind counts in its best layouts for the format, or without reports in the default one.
std::vector<Total> totals(const Job& job, Reports reports);

std::string describe_machine(const Settings& settings);

/// The text's three parts: the kinds, then each one's report, then the totals.
std::string model_text(const Job& job);
std::string kind_text(const Job& job, std::size_t kind, const Report& report);
std::string totals_text(const Job& job, Reports reports);

/// The lines that make the whole model's `ModelCache`, and any caches that must lie beside it. Each
/// report must have its `paged` one.
std::string model_cache_code(const Job& job, Reports reports);

std::string to_json(const Job& job, Reports reports, const SetComparison& sets = {});
std::string to_svg(const Job& job, Reports reports);

}  // namespace kvattn::bench
