// The comparison of the instruction sets, and the report to send in, as text.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/set_trial.hpp"
#include "tune/report.hpp"
#include "tune/sets.hpp"

namespace kvattn::bench {
namespace {

std::string set_row(const SetResult& set) {
  if (!set.runs) return "not for this CPU or system";
  if (!set.is_built) return "runs here, but is not in this build";
  if (set.times.empty()) return "FAILED " + set.failure;
  std::string row = "ok   ";
  for (std::size_t task = 0; task < set.times.size(); ++task) {
    row += fmt::format("  {:>{}}", show_time(set.times[task].median()),
                       set_tasks()[task].workload.name.size());
  }
  return row;
}

std::string unit_line(const SetResult& set) {
  if (!set.fallback.empty()) {
    return fmt::format("{} runs without its matrix unit: {}.\n", set.name, set.fallback);
  }
  const bool has_unit = set.name == "amx" || set.name == "neon_mmla";
  if (!has_unit || set.times.empty()) return "";
  return fmt::format("The matrix unit of {} passed its own check.\n", set.name);
}

std::string how_to_choose(const std::string& name) {
  return fmt::format(
      "To choose a set, put KVATTN_ISA={} in the environment; or, for a program without\n"
      "dispatch, compile with the set's flags, which docs/building.md lists.\n",
      name);
}

/// What choosing `set` would cost most, if it costs anything.
std::string price_of(const SetResult& set, const SetResult& usual) {
  std::string text;
  double worst = 1;
  for (std::size_t task = 0; task < set.times.size(); ++task) {
    const double ratio = set.times[task].over(usual.times[task]);
    if (ratio <= worst || !set.times[task].slower_than(usual.times[task])) continue;
    worst = ratio;
    text =
        fmt::format(", but takes {:.2f}x the time at {}", ratio, set_tasks()[task].workload.name);
  }
  return text;
}

std::string sets_verdict(const SetComparison& comparison) {
  const SetResult* const usual = comparison.usual();
  if (usual == nullptr) return "";
  const auto works = [](const SetResult& set) { return !set.times.empty(); };
  if (!works(*usual)) {
    const auto next = std::find_if(comparison.sets.rbegin(), comparison.sets.rend(), works);
    if (next == comparison.sets.rend()) return "No set could be timed.\n";
    return fmt::format("The default, {}, failed.\n{}", usual->name, how_to_choose(next->name));
  }
  if (comparison.is_noisy()) {
    return fmt::format(
        "The timing was too noisy to say whether a set beats the default, {}.\n"
        "The checks hold, but ignore the times. Run again on an idle machine, or with fewer "
        "--threads.\n",
        usual->name);
  }
  std::vector<std::string> wins;
  std::vector<std::string> winners;
  for (std::size_t task = 0; task < usual->times.size(); ++task) {
    const SetResult* const winner = comparison.winner(task);
    if (winner == nullptr) continue;
    wins.push_back(fmt::format("  {}: {} is {:.2f}x as fast{}\n", set_tasks()[task].workload.name,
                               winner->name, usual->times[task].over(winner->times[task]),
                               price_of(*winner, *usual)));
    if (std::ranges::count(winners, winner->name) == 0) winners.push_back(winner->name);
  }
  if (wins.empty()) return fmt::format("No set clearly beats the default, {}.\n", usual->name);
  return fmt::format("The default, {}, is not the fastest at everything on this CPU:\n{}{}",
                     usual->name, fmt::join(wins, ""),
                     how_to_choose(fmt::format("{}", fmt::join(winners, " or "))));
}

}  // namespace

std::string sets_text(const SetComparison& comparison) {
  std::string text = fmt::format(
      "Instruction sets, on {} with a sequence each, hot memory. check: against float64.\n"
      "{:<12}  check",
      plural(comparison.threads, "thread"), "set");
  for (const SetTask& task : set_tasks()) text += "  " + task.workload.name;
  text += "\n";
  for (const SetResult& set : comparison.sets) {
    text += fmt::format("{:<12}  {}\n", set.name, set_row(set));
  }
  for (const SetResult& set : comparison.sets) text += unit_line(set);
  return text + sets_verdict(comparison);
}

std::string machine_report(const SetComparison& comparison) {
  const Processor cpu = processor();
  return fmt::format("kvattn {}, built with {}\n{}\n{}{}: {}, {}\n\n{}", KVATTN_VERSION,
                     KVATTN_COMPILER, system_name(), cpu.name,
                     cpu.model.empty() ? "" : " (" + cpu.model + ")", plural(cpu.threads, "thread"),
                     plural(cpu.fast_cores, "fast core"), sets_text(comparison));
}

}  // namespace kvattn::bench
