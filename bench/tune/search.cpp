#include "tune/search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/read_limit.hpp"
#include "tune/advice.hpp"
#include "tune/choices.hpp"
#include "tune/smaller_searches.hpp"

namespace kvattn::bench {
namespace {

using detail::Side;

constexpr int rounds_before_dropping = 2;
constexpr int screening_rounds = 9;
constexpr int prefetch_rounds = 12;
constexpr int sampling_rounds = 12;
constexpr double hopeless = 1.5;  // times the best plain order

/// Groups the layouts that come to the same memory, because they differ only in axes of length 1.
std::vector<std::vector<Layout>> distinct_layouts(const Settings& settings) {
  std::vector<std::vector<Layout>> groups;
  std::map<std::string, std::size_t> group_of;
  for (const Layout& layout : settings.layouts) {
    std::string axes = detail::to_text(layout);
    std::erase_if(axes, [&](char axis) {
      return axis == ',' || (axis == '0' && settings.workload.batch == 1) ||
             (axis == '2' && settings.workload.shape.heads == 1);
    });
    if (group_of.emplace(axes, groups.size()).second) groups.emplace_back();
    groups[group_of[axes]].push_back(layout);
  }
  return groups;
}

Index largest_cache(const Settings& settings) {
  Index largest = 0;
  for (const FormatPair& formats : settings.formats) {
    for (const Layout& layout : settings.layouts) {
      for (const FormatPair& each : {formats, layout.tiled ? formats : in_packed_arrays(formats)}) {
        largest = std::max(largest, settings.choice(each, layout, layout).bytes(settings.workload));
      }
    }
  }
  return largest;
}

/// The memory that is left for the caches of a heat: the candidates that are timed by turns.
Index room_for_caches(const Settings& settings, Index memory) {
  const Index largest = largest_cache(settings);
  const Index fixed = Inputs::memory_for(settings.workload) +
                      ReadLimit::memory_for(largest, settings.workload.cold);
  const Index room = (memory - fixed) / 10 * 9;
  if (room >= largest) return room;
  const auto gib = [](Index bytes) { return static_cast<double>(bytes) / (1 << 30); };
  throw CapacityError(fmt::format(
      "this shape needs {:.1f} GiB of memory ({:.1f} GiB for one cache), and {:.1f} GiB are "
      "available; lower --tokens or --batch, or choose smaller --formats",
      gib(fixed + largest / 9 * 10), gib(largest), gib(memory)));
}

class Search {
 public:
  Search(const Settings& settings, Index room, Index largest, const ShowProgress& show)
      : settings_(settings),
        show_(show),
        room_(room),
        limit_(largest, settings.workload.cold, settings.threads) {}

  Results run() {
    results_.screening_workload = shrink(settings_.workload);
    std::vector<CacheChoice> finalists;
    const auto add = [&](const CacheChoice& choice) {
      const auto same = [&](const CacheChoice& other) { return other.name() == choice.name(); };
      if (std::ranges::none_of(finalists, same)) finalists.push_back(choice);
    };
    {
      Inputs inputs(results_.screening_workload);
      for (const FormatPair& formats : settings_.formats) {
        std::ranges::for_each(choose_finalists(formats, inputs), add);
      }
    }
    for (CacheChoice choice : std::vector(finalists)) {
      choice.packed = !choice.keys.layout.tiled && !choice.values.layout.tiled;
      choice.keys.format = in_packed_arrays(formats_of(choice)).keys;
      if (choice.packed && choice.page_size == 0) add(choice);
    }
    run_finals(finalists);
    try_sampling();
    return results_;
  }

 private:
  /// Fills the choices from `first` on, as many as fit in memory together.
  std::vector<Candidate> fill_heat(const std::vector<CacheChoice>& choices, std::size_t first,
                                   Inputs& inputs, const std::string& stage) const {
    const Workload& workload = inputs.workload();
    // Beside its cache, a candidate has a step's rows, and each of its arrays may end a huge page.
    const Index beside = 16 * std::ssize(inputs.queries().data) + (Index{2} << 20);
    std::vector<Candidate> heat;
    Index bytes = 0;
    for (std::size_t i = first; i < choices.size(); ++i) {
      bytes += choices[i].bytes(workload) + beside;
      if (bytes > room_ && !heat.empty()) break;
      show_(fmt::format("{}: filling and checking {} of {}", stage, i + 1, choices.size()));
      heat.emplace_back(choices[i], inputs, settings_.threads);
    }
    return heat;
  }

  /// Returns the side's layouts that were not dropped, the fastest first.
  std::vector<Layout> screen(const FormatPair& formats, Side side, Inputs& inputs) {
    if (is_compact(side == Side::keys ? formats.keys : formats.values)) return {Tiled::layout};
    const std::vector<std::vector<Layout>> groups = distinct_layouts(settings_);
    const Layout& base = settings_.layouts.front();
    std::vector<CacheChoice> choices;
    choices.reserve(groups.size());
    for (const std::vector<Layout>& group : groups) {
      choices.push_back(settings_.choice(formats, side == Side::keys ? group.front() : base,
                                         side == Side::values ? group.front() : base));
    }
    const std::string stage = fmt::format("Screening {} {}", format_name(choices.front()),
                                          side == Side::keys ? "keys" : "values");
    std::vector<Screened> screened;
    while (screened.size() < choices.size()) {
      std::vector<Candidate> heat = fill_heat(choices, screened.size(), inputs, stage);
      for (const Measurement& measurement : race(heat, inputs.workload(), side, stage)) {
        const std::vector<Layout>& group = groups[screened.size()];
        screened.push_back({side,
                            measurement,
                            {group.begin() + 1, group.end()},
                            measurement.step.size() < screening_rounds});
      }
    }
    std::ranges::stable_sort(screened, {},
                             [](const Screened& one) { return one.measurement.step.median(); });
    std::vector<Layout> ranked;
    for (const Screened& one : screened) {
      if (!one.dropped) ranked.push_back(one.measurement.choice.of(side).layout);
      results_.screened.push_back(one);
    }
    return ranked;
  }

  /// Times a heat of the screening, and leaves the hopeless behind after the first rounds.
  std::vector<Measurement> race(std::vector<Candidate>& heat, const Workload& workload, Side side,
                                const std::string& stage) {
    double cutoff = 1e300;
    for (int round = 0; round < screening_rounds; ++round) {
      show_(fmt::format("{}: round {} of {}", stage, round + 1, screening_rounds));
      Index bytes = 0;
      for (Candidate& candidate : heat) {
        const Measurement& so_far = candidate.measurement();
        if (round >= rounds_before_dropping && so_far.step.least() > cutoff) continue;
        candidate.sample();
        bytes += so_far.choice.bytes_read(workload);
        if (round < rounds_before_dropping && !so_far.choice.of(side).layout.tiled) {
          cutoff = std::min(cutoff, hopeless * so_far.step.last());
        }
      }
      limit_.finish_round(bytes);
    }
    std::vector<Measurement> measurements;
    measurements.reserve(heat.size());
    for (const Candidate& candidate : heat) measurements.push_back(candidate.measurement());
    return measurements;
  }

  /// The best of each side together, and the best plain orders with each runner-up.
  std::vector<CacheChoice> choose_finalists(const FormatPair& formats, Inputs& inputs) {
    std::vector<CacheChoice> choices;
    const auto add = [&](const Layout& keys, const Layout& values) {
      choices.push_back(settings_.choice(formats, keys, values));
    };
    // The base always runs, and so does each layout of a list short enough to be a comparison.
    for (const Layout& layout : settings_.layouts) {
      if (choices.empty() || settings_.layouts.size() <= 4) add(layout, layout);
    }
    const bool alone = !settings_.workload.has_values();
    if ((alone ? distinct_layouts(settings_).size() : settings_.layouts.size()) == 1) {
      return choices;
    }

    std::vector<Layout> keys = screen(formats, Side::keys, inputs);
    std::vector<Layout> values = alone ? keys : screen(formats, Side::values, inputs);
    add(keys.front(), values.front());
    std::erase_if(keys, [](const Layout& layout) { return layout.tiled; });
    std::erase_if(values, [](const Layout& layout) { return layout.tiled; });
    if (keys.empty() || values.empty()) return choices;
    add(keys[0], values[0]);
    if (keys.size() > 1) add(keys[1], values[0]);
    if (values.size() > 1) add(keys[0], values[1]);
    return choices;
  }

  void run_finals(const std::vector<CacheChoice>& choices) {
    const Workload& workload = settings_.workload;
    const int rounds = workload.queries == 1 ? 21 : 7;
    Inputs inputs(workload);
    std::vector<Measurement> finalists;
    std::vector<Candidate> heat;
    while (finalists.size() < choices.size()) {
      heat.clear();
      heat = fill_heat(choices, finalists.size(), inputs, "Finals");
      results_.interleaved = heat.size() == choices.size();
      for (int round = 0; round < rounds; ++round) {
        show_(fmt::format("Finals: round {} of {}", round + 1, rounds));
        std::set<Index> sizes;
        for (Candidate& candidate : heat) {
          candidate.sample();
          const Index bytes = candidate.measurement().choice.bytes_read(workload);
          if (sizes.insert(bytes).second && round % 3 == 0) limit_.sample(bytes);
        }
        limit_.finish_round(*sizes.rbegin());
      }
      for (const Candidate& candidate : heat) finalists.push_back(candidate.measurement());
    }
    for (Measurement& one : finalists) {
      one.read_seconds = limit_.seconds(one.choice.bytes_read(workload));
    }
    std::ranges::stable_sort(finalists, {},
                             [](const Measurement& one) { return one.step.median(); });
    for (const Measurement& one : finalists) {
      (one.choice.packed ? results_.packed : results_.finalists).push_back(one);
    }
    if (workload.queries == 1 && settings_.page_size == 0) {
      try_prefetching(recommended_among(heat, inputs));
    }
  }

  const CacheChoice& recommended() const {
    return results_.finalists[advise(results_, settings_.max_error).best].choice;
  }

  /// The recommended finalist. If it ran in an earlier heat, it replaces this one.
  Candidate& recommended_among(std::vector<Candidate>& heat, Inputs& inputs) const {
    const CacheChoice& best = recommended();
    for (Candidate& candidate : heat) {
      if (candidate.measurement().choice.name() == best.name()) return candidate;
    }
    heat.clear();
    return heat.emplace_back(best, inputs, settings_.threads);
  }

  void try_prefetching(Candidate& candidate) {
    std::vector<PrefetchTrial>& trials = results_.prefetch;
    trials = {{Prefetch::l1}, {Prefetch::l2}, {Prefetch::none}};
    for (int round = 0; round < prefetch_rounds; ++round) {
      show_(fmt::format("Prefetching: round {} of {}", round + 1, prefetch_rounds));
      for (PrefetchTrial& trial : trials) {
        limit_.finish_round(candidate.measurement().choice.bytes_read(settings_.workload));
        candidate.sample_attention(trial.choice, trial.attention);
      }
    }
  }

  void try_sampling() {
    Workload workload = settings_.workload;
    if (workload.queries > 1 || settings_.page_size > 0 || !workload.has_values() ||
        workload.sparsity.is_selected()) {
      return;
    }
    show_("Sampled values: filling and checking");
    workload.scores = Spread::peaked;
    Inputs inputs(workload);
    Candidate candidate(recommended(), inputs, settings_.threads);
    if (!candidate.can_sample()) return;  // it has too few keys, or too many rows
    SamplingTrial& trial = results_.sampling.emplace();
    for (int round = 0; round < sampling_rounds; ++round) {
      show_(fmt::format("Sampled values: round {} of {}", round + 1, sampling_rounds));
      trial.add_round(candidate, limit_);
    }
  }

  const Settings& settings_;
  const ShowProgress& show_;
  Index room_;  // for the caches of a heat
  ReadLimit limit_;
  Results results_;
};

}  // namespace

void check_memory(const Settings& settings, Index memory) { room_for_caches(settings, memory); }

Results search(const Settings& settings, Index memory, const ShowProgress& show) {
  return Search(settings, room_for_caches(settings, memory), largest_cache(settings), show).run();
}

}  // namespace kvattn::bench
