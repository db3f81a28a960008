// What a run of the tuner is asked to do, and what it finds.
#pragma once

#include <string>
#include <vector>

#include "common/candidate.hpp"

namespace kvattn::bench {

struct FormatPair {
  Format keys;
  Format values;
};

struct Settings {
  Workload workload;
  int threads = 1;
  std::vector<FormatPair> formats;
  std::vector<Layout> layouts;
  double max_error = 0.02;  // of what is recommended
  bool show_screening = false;
  std::string json_path;
  std::string svg_path;
};

/// One layout for one side, with the other side held fixed.
struct Screened {
  detail::Side side;
  Measurement measurement;
  std::vector<Layout> same_memory;  // orders that differ from it only in axes of length 1
  bool dropped = false;             // after the first rounds
};

struct Results {
  Workload screening_workload;
  std::vector<Screened> screened;
  std::vector<Measurement> finalists;  // the fastest step first
  std::vector<Measurement> packed;     // the plain ones again as packed arrays, in the same way
  bool interleaved = true;             // false if memory forced the finalists into several heats
};

}  // namespace kvattn::bench
