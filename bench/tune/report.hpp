// The tuner's three outputs: text for a terminal, JSON, and a chart.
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
};

/// One line on the workload, and one on the machine.
std::string describe_workload(const Settings& settings);
std::string describe_machine(const Settings& settings);

/// With a unit that suits it.
std::string show_time(double seconds);

std::string to_table(const Report& report);
std::string to_json(const Report& report);
std::string to_svg(const Report& report);

}  // namespace kvattn::bench
