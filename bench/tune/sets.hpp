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
};

struct SetComparison {
  int threads = 0;
  std::vector<SetResult> sets;  // in the library's order

  /// The one that dispatch takes without KVATTN_ISA, or null if this build has none that runs.
  const SetResult* usual() const;
  /// The fastest of those that clearly beat the usual one at that task, or null. In a tie it is
  /// the later set, which loses less at other tasks.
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

/// That under a description of the build and the machine, with nothing that names the user.
std::string machine_report(const SetComparison& comparison);

}  // namespace kvattn::bench
