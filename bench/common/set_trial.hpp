// One instruction set's turn at being checked and timed. The library chooses its set once in a
// process, so each turn is a process of its own, which prints what it finds.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/stores.hpp"
#include "common/workload.hpp"

namespace kvattn::bench {

/// What every set is timed on. The workload is one thread's share.
struct SetTask {
  Workload workload;
  Format keys;
  Format values;
};

std::span<const SetTask> set_tasks();

/// The first argument of a turn's process. The set's name and the number of threads follow.
inline constexpr std::string_view set_turn_flag = "--time-one-set";

/// Takes those three arguments, and must come before any use of the kernels. It prints "absent" if
/// the program lacks the set. If not, it prints these lines, each as soon as it can:
///
///   fallback REASON   that of `isa_fallback()`, which may be empty
///   time SECONDS      for each task whose results agree with the reference
///   failed CAUSE      for the first that does not; the later tasks are left out
///   waited SHARE      at the end: the time that threads waited for a core, over the tasks' time
void take_set_turn(std::span<const std::string> arguments);

}  // namespace kvattn::bench
