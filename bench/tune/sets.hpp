// Checks and times each instruction set that the CPU runs, and says whether the default is best.
#pragma once

#include <kvattn/simd/cpu.hpp>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "common/machine.hpp"
#include "common/timing.hpp"

namespace kvattn::bench {

struct SetResult {
  std::string name;
  bool runs = false;  // on this CPU
  bool is_built = true;
  std::string fallback = {};        // its `isa_fallback()`
  std::string failure = {};         // a crash, or a wrong result
  std::vector<Samples> times = {};  // for each of `set_tasks()`; none unless all went well
  std::vector<double> waited = {};  // in each turn: its threads' wait for a core, over its time
};

struct SetComparison {
  int threads = 0;
  std::vector<SetResult> sets;  // in the library's order

  /// The one that dispatch takes without KVATTN_ISA, or null if this build has none that runs.
  const SetResult* usual() const;
  /// Whether other programs disturbed over a quarter of the turns. A turn was disturbed if its
  /// threads waited for a core, or if a task took over twice the set's best time for it.
  bool is_noisy() const;
  /// The fastest set that clearly beats the usual one at that task. Null if none does, or if the
  /// timing is noisy. In a tie it is the later set, which loses less at other tasks.
  const SetResult* winner(std::size_t task) const;
};

/// Gives each set that runs its turns, in rounds. `take_turn` gets the set's name, and returns what
/// `take_set_turn` printed.
SetComparison compare_sets(std::span<const detail::simd::InstructionSet> sets,
                           const std::function<ProgramRun(const std::string&)>& take_turn);

/// The same for this CPU, on at most so many threads.
SetComparison time_sets(int threads, const std::function<void(const std::string&)>& show_progress);

/// A row for each set, and the verdict.
std::string sets_text(const SetComparison& comparison);

/// `sets_text` under a description of the build and the machine. Nothing names the user.
std::string machine_report(const SetComparison& comparison);

}  // namespace kvattn::bench
