#include "tune/advice.hpp"

#include <algorithm>

#include "tune/choices.hpp"

namespace kvattn::bench {
namespace {

int tiled_sides(const Measurement& one) {
  return (one.choice.keys.layout.tiled ? 1 : 0) + (one.choice.values.layout.tiled ? 1 : 0);
}

/// Between equally fast choices: a clearly smaller error, then the default layout. Noise would
/// otherwise change the advice from run to run.
bool is_preferable(const Measurement& one, const Measurement& other) {
  if (format_name(one.choice) == format_name(other.choice)) {
    return tiled_sides(one) > tiled_sides(other);
  }
  return one.errors.total < other.errors.total / 2;
}

}  // namespace

bool Advice::tied(std::size_t finalist) const {
  return std::ranges::count(ranks, ranks[finalist]) > 1;
}

Advice advise(const Results& results, double max_error) {
  const std::vector<Measurement>& finalists = results.finalists;
  Advice advice;
  std::size_t leader = 0;
  double least_error = finalists.front().errors.total;
  for (std::size_t i = 0; i < finalists.size(); ++i) {
    if (finalists[i].step.slower_than(finalists[leader].step)) leader = i;
    advice.ranks.push_back(static_cast<int>(leader) + 1);
    least_error = std::min(least_error, finalists[i].errors.total);
  }

  advice.within_limit = least_error <= max_error;
  const double limit = advice.within_limit ? max_error : 1.1 * least_error;
  const auto allowed = [&](const Measurement& one) { return one.errors.total <= limit; };
  const auto fastest = std::ranges::find_if(finalists, allowed);
  auto best = fastest;
  for (auto other = fastest; other != finalists.end(); ++other) {
    if (allowed(*other) && !other->step.slower_than(fastest->step) &&
        is_preferable(*other, *best)) {
      best = other;
    }
  }
  advice.best = static_cast<std::size_t>(best - finalists.begin());

  const auto plain = std::ranges::find_if(results.packed, [&](const Measurement& one) {
    return format_name(one.choice) == format_name(in_packed_arrays(formats_of(best->choice)));
  });
  if (plain != results.packed.end()) advice.best_plain = plain - results.packed.begin();
  return advice;
}

Prefetch advise_prefetch(const std::vector<PrefetchTrial>& trials, Prefetch usual) {
  const auto base = std::ranges::find(trials, usual, &PrefetchTrial::choice);
  if (base == trials.end()) return usual;
  const PrefetchTrial* best = &*base;
  for (const PrefetchTrial& trial : trials) {
    if (base->attention.slower_than(trial.attention) &&
        trial.attention.median() < best->attention.median()) {
      best = &trial;
    }
  }
  return best->choice;
}

}  // namespace kvattn::bench
