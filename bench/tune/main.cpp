// kvattn-tune: finds the fastest cache layout and format for a model on this CPU.
#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "common/machine.hpp"
#include "common/set_trial.hpp"
#include "tune/arguments.hpp"
#include "tune/search.hpp"
#include "tune/smaller_searches.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

void write_file(const std::string& path, const std::string& text, std::ios::openmode mode) {
  std::ofstream file(path_of(path), mode | std::ios::binary);
  if (!(file << text << std::flush)) {
    throw ArgumentError(fmt::format("cannot write {}: {}", path, std::strerror(errno)));
  }
}

/// So that a wrong path costs no run. It leaves the file as it was.
void check_writable(const std::string& path) {
  if (path.empty()) return;
  if (path == "-") throw ArgumentError("--json and --svg take a file's name, not '-'");
  std::error_code ignored;
  const bool existed =
      std::filesystem::exists(std::filesystem::symlink_status(path_of(path), ignored));
  write_file(path, "", std::ios::app);
  if (!existed) std::filesystem::remove(path_of(path), ignored);
}

void show_progress(const std::string& line) {
  if (errors_go_to_a_terminal()) fmt::print(stderr, "\r\033[K{}", line);
}

void warn_about_the_build() {
  if (const std::string unused = unused_instructions(); !unused.empty()) {
    fmt::print(stderr,
               "kvattn-tune: warning: this CPU has {}, but the tuner runs {} kernels; rebuild with "
               "-march=native and unset KVATTN_ISA, unless your engine runs this way too\n",
               unused, isa());
  }
#ifndef __OPTIMIZE__
  fmt::print(stderr, "kvattn-tune: warning: the tuner was built without optimization\n");
#endif
}

Report run(const Settings& settings) {
  const Results results = search(settings, available_memory(), show_progress);
  show_progress("");
  return {settings, results, advise(results, settings.max_error)};
}

void print_now(const std::string& text) {
  fmt::print("{}", text);
  std::fflush(stdout);
}

/// Prints each kind's report as soon as it has it.
std::vector<Report> tune_kinds(const Job& job) {
  std::vector<Report> reports;
  for (const Settings& settings : job.searches) {
    Report report = run(settings);
    if (settings.workload.queries == 1 && settings.workload.sparsity.is_dense()) {
      report.prefill =
          std::make_shared<Report>(run(prefill_settings(settings, report.best().choice)));
    }
    report.paged = std::make_shared<Report>(run(paged_settings(settings, report.best().choice)));
    print_now(kind_text(job, reports.size(), report));
    reports.push_back(std::move(report));
  }
  return reports;
}

void tune(const Job& job) {
  const int threads = job.searches.front().threads;
  if (job.report_only) return print_now(machine_report(time_sets(threads, show_progress)));
  if (!job.json_path.empty() && job.json_path == job.svg_path) {
    throw ArgumentError("--json and --svg name the same file");
  }
  check_writable(job.json_path);
  check_writable(job.svg_path);
  std::vector<Report> reports;
  SetComparison sets;
  if (job.describe_only) {
    print_now(model_text(job) + totals_text(job, reports));
  } else {
    for (const Settings& settings : job.searches) check_memory(settings, available_memory());
    warn_about_the_build();
    print_now(model_text(job));
    reports = tune_kinds(job);
    print_now(totals_text(job, reports) + "\n");
    if (!job.skips_sets) {
      sets = time_sets(threads, show_progress);
      print_now(sets_text(sets) + "\n");
    }
    print_now(model_cache_code(job, reports));
  }
  if (!job.json_path.empty()) write_file(job.json_path, to_json(job, reports, sets), std::ios::out);
  if (!job.svg_path.empty()) write_file(job.svg_path, to_svg(job, reports), std::ios::out);
}

}  // namespace
}  // namespace kvattn::bench

int main(int argc, char** argv) try {
  const auto arguments = kvattn::bench::program_arguments(argc, argv);
  if (!arguments.empty() && arguments.front() == kvattn::bench::set_turn_flag) {
    kvattn::bench::take_set_turn(arguments);
  } else if (const auto job = kvattn::bench::parse_arguments(arguments)) {
    kvattn::bench::tune(*job);
  }
  return 0;
} catch (const std::exception& error) {
  constexpr std::string_view prefix = "kvattn: ";
  const char* const cause = error.what();
  const std::size_t skipped = std::string_view(cause).starts_with(prefix) ? prefix.size() : 0;
  std::fprintf(stderr, "%skvattn-tune: %s\n",
               kvattn::bench::errors_go_to_a_terminal() ? "\r\033[K" : "", cause + skipped);
  return 1;
}
