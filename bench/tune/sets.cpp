#include "tune/sets.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "common/set_trial.hpp"

namespace kvattn::bench {
namespace {

constexpr int set_rounds = 8;  // a set can then lose one of them, and still clearly win
constexpr int rounds_for_every_set = 3;
constexpr double far_behind = 1.5;
/// Many pairs are compared, some with the very same kernels, so a small lead may well be chance.
constexpr double clear_lead = 1.1;
/// Each thread has a sequence of its own to fill, in every turn.
constexpr int most_set_threads = 8;
constexpr double most_waiting = 0.1;  // of a turn's time

void record_turn(SetResult& set, const ProgramRun& turn) {
  std::vector<double> seconds;
  double waited = 0;
  std::string failure = turn.failure;
  std::istringstream lines(turn.output);
  for (std::string word, rest; lines >> word && std::getline(lines, rest);) {
    rest.erase(0, 1);
    rest.erase(rest.find_last_not_of('\r') + 1);
    if (word == "absent") set.is_built = false;
    if (word == "fallback") set.fallback = rest;
    if (word == "time") seconds.push_back(std::stod(rest));
    if (word == "waited") waited = std::stod(rest);
    if (word == "failed") failure = rest;
  }
  if (!set.is_built) return;
  const std::span<const SetTask> tasks = set_tasks();
  if (failure.empty() && seconds.size() == tasks.size()) {
    set.times.resize(tasks.size());
    for (std::size_t task = 0; task < tasks.size(); ++task) set.times[task].add(seconds[task]);
    set.waited.push_back(waited);
    return;
  }
  set.times.clear();
  set.waited.clear();
  set.failure = failure.empty() ? "ended early" : failure;
  if (!turn.output.empty() && seconds.size() < tasks.size()) {
    set.failure = fmt::format("at {}: {}", tasks[seconds.size()].workload.name, set.failure);
  } else if (turn.output.empty() && turn.started) {
    set.failure = "at its start, where a matrix unit is checked: " + set.failure;
  }
}

bool is_disturbed(const SetResult& set, std::size_t turn) {
  const auto is_slow = [turn](const Samples& task) { return task.at(turn) > 2 * task.least(); };
  return set.waited[turn] > most_waiting || std::ranges::any_of(set.times, is_slow);
}

/// Whether more rounds could change the verdict. The usual set needs them while another does.
bool is_contender(const SetResult& set, const SetResult* usual) {
  if (usual == nullptr || &set == usual || usual->times.empty()) return false;
  for (std::size_t task = 0; task < set.times.size(); ++task) {
    if (set.times[task].over(usual->times[task]) < far_behind) return true;
  }
  return false;
}

/// A program with the kernels of several sets: the tuner itself, or else one built beside it.
std::filesystem::path program_for_turns() {
  std::filesystem::path program = own_program();
#ifndef KVATTN_DISPATCH
  program.replace_filename(KVATTN_SETS_PROGRAM);
#endif
  return program;
}

}  // namespace

const SetResult* SetComparison::usual() const {
  const auto last = std::find_if(sets.rbegin(), sets.rend(),
                                 [](const SetResult& set) { return set.runs && set.is_built; });
  return last == sets.rend() ? nullptr : &*last;
}

bool SetComparison::is_noisy() const {
  int turns = 0;
  int disturbed = 0;
  for (const SetResult& set : sets) {
    for (std::size_t turn = 0; turn < set.waited.size(); ++turn) {
      ++turns;
      if (is_disturbed(set, turn)) ++disturbed;
    }
  }
  return 4 * disturbed > turns;
}

const SetResult* SetComparison::winner(std::size_t task) const {
  const SetResult* const base = usual();
  if (base == nullptr || base->times.empty() || is_noisy()) return nullptr;
  const SetResult* best = nullptr;
  const auto beats = [task](const SetResult& one, const SetResult& other) {
    return other.times[task].slower_than(one.times[task]) &&
           other.times[task].over(one.times[task]) > clear_lead;
  };
  for (const SetResult& set : sets) {
    if (set.times.empty() || !beats(set, *base)) continue;
    if (best == nullptr || !beats(*best, set)) best = &set;
  }
  return best;
}

SetComparison compare_sets(std::span<const detail::simd::InstructionSet> sets,
                           const std::function<ProgramRun(const std::string&)>& take_turn) {
  SetComparison all;
  std::vector<SetResult*> playing;
  for (const auto& [name, runs] : sets) all.sets.push_back({name, runs});
  for (SetResult& set : all.sets) {
    if (set.runs) playing.push_back(&set);
  }
  for (int round = 1; round <= set_rounds; ++round) {
    for (SetResult* const set : playing) record_turn(*set, take_turn(set->name));
    std::ranges::reverse(playing);  // so that drift favours none
    std::erase_if(playing, [](const SetResult* set) { return set->times.empty(); });
    if (round < rounds_for_every_set) continue;
    std::erase_if(playing, [usual = all.usual()](const SetResult* set) {
      return set != usual && !is_contender(*set, usual);
    });
    if (playing.size() < 2) break;
  }
  return all;
}

SetComparison time_sets(int threads, const std::function<void(const std::string&)>& show_progress) {
  threads = std::min(threads, most_set_threads);
  SetComparison all = compare_sets(detail::simd::instruction_sets(), [&](const std::string& name) {
    show_progress("timing " + name);
    return run_program(program_for_turns(),
                       {std::string(set_turn_flag), name, std::to_string(threads)});
  });
  show_progress("");
  all.threads = threads;
  return all;
}

}  // namespace kvattn::bench
