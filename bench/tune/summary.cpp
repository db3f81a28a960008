#include "tune/summary.hpp"

#include <kvattn/simd/simd.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/machine.hpp"
#include "tune/choices.hpp"

namespace kvattn::bench {
namespace {

double attention_seconds(const LayerKind& kind, const Measurement& one) {
  return static_cast<double>(kind.attending_layers()) * one.attention.median();
}

std::string show_bytes(Index bytes) {
  const auto in_units = [&](int shift) { return std::ldexp(static_cast<double>(bytes), -shift); };
  if (bytes >= Index{1} << 30) return fmt::format("{:.2f} GiB", in_units(30));
  if (bytes >= Index{1} << 20) return fmt::format("{:.1f} MiB", in_units(20));
  return fmt::format("{:.1f} KiB", in_units(10));
}

/// The first column is set to the left, and the others to the right.
std::string aligned(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    text += fmt::format("{:<{}}", row[0], widths[0]);
    for (std::size_t i = 1; i < row.size(); ++i) {
      text += fmt::format("   {:>{}}", row[i], widths[i]);
    }
    text += '\n';
  }
  return text;
}

}  // namespace

Index Total::bytes() const { return std::reduce(kind_bytes.begin(), kind_bytes.end()); }

std::vector<Total> totals(const Job& job, Reports reports) {
  std::vector<Total> all(job.searches.front().formats.size());
  for (std::size_t row = 0; row < all.size(); ++row) {
    std::vector<std::string> names;
    for (std::size_t i = 0; i < job.searches.size(); ++i) {
      const LayerKind& kind = job.model.kinds[i];
      const Settings& settings = job.searches[i];
      const FormatPair& formats = settings.formats[row];
      const Layout usual = default_layout(kind.attention);
      CacheChoice choice = settings.choice(formats, usual, usual);
      if (!reports.empty()) {
        const Measurement& best = reports[i].best_in(formats);
        choice = best.choice;
        all[row].seconds += attention_seconds(kind, best);
        if (kind.attention.is_indexer()) all[row].indexer_seconds += attention_seconds(kind, best);
      }
      all[row].kind_bytes.push_back(
          detail::checked_product(kind.layers, choice.bytes(settings.workload)));
      const std::string name = format_name(formats);
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
    all[row].format = fmt::format("{}", fmt::join(names, "+"));
  }
  return all;
}

std::string describe_machine(const Settings& settings) {
  return fmt::format("{}, {} kernels, {}", processor().name, isa(),
                     plural(settings.threads, "thread"));
}

std::string model_text(const Job& job) {
  const Model& model = job.model;
  const Settings& first = job.searches.front();
  std::string text =
      fmt::format("{}: {}", model.name, describe_sequences(first.workload, model.context));
  if (!job.describe_only) {
    text += fmt::format(", {} memory\n{}", first.workload.cold ? "cold" : "hot",
                        describe_machine(first));
    if (!isa_fallback().empty()) {
      text += fmt::format("\nThe matrix unit is not used: {}.", isa_fallback());
    }
  }
  text += "\n\n";
  for (const LayerKind& kind : model.kinds) text += describe(kind) + "\n";
  for (const std::string& note : model.notes) text += note + "\n";
  if (job.describe_only) return text;
  return text +
         "\nA table is for one layer, ranked by append plus attention; = marks a tie. limit: the "
         "share\n"
         "of the speed of just reading the bytes. error: against float64, storage included.\n";
}

std::string kind_text(const Job& job, std::size_t kind, const Report& report) {
  const Attention& attention = job.model.kinds[kind].attention;
  const std::string held = describe_length(report.settings.workload);
  if (job.model.kinds.size() == 1) {
    const bool cut = report.settings.workload.tokens < job.model.context;
    return (cut ? "\nEach sequence holds " + held + ".\n\n" : "\n") +
           to_table(report, attention, "");
  }
  const std::string name = kind_name(job.model, kind);
  return fmt::format("\n== {}: {}, holding {}\n\n{}", name, describe(attention), held,
                     to_table(report, attention, name));
}

std::string totals_text(const Job& job, Reports reports) {
  const Model& model = job.model;
  const Workload& workload = job.searches.front().workload;
  const std::size_t columns = model.kinds.size() > 1 ? model.kinds.size() : 0;
  const bool one_token = workload.batch * workload.queries == 1;
  std::vector<std::vector<std::string>> rows = {{"format"}};
  for (std::size_t i = 0; i < columns; ++i) rows[0].push_back(kind_name(model, i));
  rows[0].emplace_back("memory");
  if (!reports.empty()) rows[0].emplace_back(one_token ? "attention/token" : "attention/step");
  const bool indexers = !reports.empty() && model.has_indexers();
  if (indexers) rows[0].emplace_back("of it, indexers");
  for (const Total& total : totals(job, reports)) {
    std::vector<std::string>& row = rows.emplace_back(1, total.format);
    for (std::size_t i = 0; i < columns; ++i) row.push_back(show_bytes(total.kind_bytes[i]));
    row.push_back(show_bytes(total.bytes()));
    if (!reports.empty()) row.push_back(show_time(total.seconds));
    if (indexers) row.push_back(show_time(total.indexer_seconds));
  }
  const Index room = job.room();
  return fmt::format(
      "\n{}, with {}{}:\n{}",
      model.layers_known ? "The whole model" : "One layer (--layers gives their number)",
      describe_sequences(workload, model.context),
      room > model.context ? fmt::format(" and room for {}", room) : "", aligned(rows));
}

}  // namespace kvattn::bench
