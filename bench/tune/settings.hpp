// What a run of the tuner is asked to do, and what it finds.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "common/sampling_trial.hpp"
#include "tune/model.hpp"

namespace kvattn::bench {

struct FormatPair {
  Format keys;
  Format values;
};

inline FormatPair formats_of(const CacheChoice& choice) {
  return {choice.keys.format, choice.values.format};
}

/// The search for one kind of layer.
struct Settings {
  Workload workload;
  int threads = 1;
  std::vector<FormatPair> formats;
  std::vector<Layout> layouts;
  double max_error = 0.02;  // of what is recommended
  bool show_screening = false;
  Index page_size = 0;  // of the caches that are timed; 0 for dense ones

  /// With MLA the values lie in the keys, and an indexer has none, whatever `values` says. A
  /// compact format is always tiled.
  CacheChoice choice(const FormatPair& pair, const Layout& keys, const Layout& values) const {
    if (!workload.has_values()) {
      const StoreChoice own{pair.keys, keys, /*shared=*/true, workload.sparsity.is_indexer};
      return {{pair.keys, keys}, own, /*packed=*/false, page_size};
    }
    return {{pair.keys, is_compact(pair.keys) ? Tiled::layout : keys},
            {pair.values, is_compact(pair.values) ? Tiled::layout : values},
            /*packed=*/false,
            page_size};
  }
};

/// All that the command line asks for.
struct Job {
  Model model;
  /// One for each of the model's kinds. Their `formats` correspond, entry by entry, though a
  /// default group may differ with the head size.
  std::vector<Settings> searches;
  bool describe_only = false;
  std::string json_path;
  std::string svg_path;
  Index capacity = 0;        // in tokens, where a workload's may count pooled keys
  bool report_only = false;  // on the machine and its instruction sets
  bool skips_sets = false;

  /// The most tokens that a sequence is to have.
  Index room() const {
    Index most = model.context;
    for (const Settings& settings : searches) {
      const Workload& workload = settings.workload;
      most = std::max(most, workload.sparsity.pool > 1 ? capacity : workload.room());
    }
    return most;
  }
};

/// One layout for one side, with the other side held fixed.
struct Screened {
  detail::Side side;
  Measurement measurement;
  std::vector<Layout> same_memory;  // orders that differ from it only in axes of length 1
  bool dropped = false;             // after the first rounds
};

/// Attention's times with one prefetch choice.
struct PrefetchTrial {
  Prefetch choice;
  Samples attention = {};
};

struct Results {
  Workload screening_workload;
  std::vector<Screened> screened;
  std::vector<Measurement> finalists;  // the fastest step first
  std::vector<Measurement> packed;     // the plain ones again as packed arrays, in the same way
  bool interleaved = true;             // false if memory forced the finalists into several heats
  /// On the recommended finalist. None for a prefill, or in pages.
  std::vector<PrefetchTrial> prefetch;
  /// On that finalist too, but with peaked scores. None where sampling cannot act.
  std::optional<SamplingTrial> sampling;
};

}  // namespace kvattn::bench
