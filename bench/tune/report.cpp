#include "tune/report.hpp"

#include <kvattn/attention/prefetch_choice.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "tune/choices.hpp"
#include "tune/sparse_code.hpp"

namespace kvattn::bench {
namespace {

std::string finalist_rows(const Report& report) {
  const Workload& workload = report.settings.workload;
  std::size_t width = 6;
  for (const Measurement& one : report.results.finalists) {
    width = std::max(width, format_name(one.choice).size());
  }
  constexpr auto columns = "{:>4}  {:<{}}  {:<7}  {:<7} {:>9} {:>10} {:>6} {:>6} {:>8} {:>8}\n";
  std::string text =
      fmt::format(columns, "rank", "format", width, "keys", "values", "append",
                  workload.sparsity.is_indexer ? "select" : "attention", "GB/s", "limit",
                  workload.sparsity.pool > 1 ? "B/key" : "B/token", "error");
  for (std::size_t i = 0; i < report.results.finalists.size(); ++i) {
    const Measurement& one = report.results.finalists[i];
    text += fmt::format(
        columns, fmt::format("{}{}", report.advice.ranks[i], report.advice.tied(i) ? '=' : ' '),
        format_name(one.choice), width, detail::to_text(one.choice.keys.layout),
        one.choice.values.is_absent ? "none" : detail::to_text(one.choice.values.layout),
        show_time(one.append.median()), show_time(one.attention.median()),
        fmt::format("{:.1f}", one.gigabytes_per_second(workload)),
        fmt::format("{:.0f}%", 100 * one.share_of_read_limit()),
        one.choice.bytes_per_token(workload.shape), fmt::format("{:.1e}", one.errors.total));
  }
  const auto has_compact = [](const FormatPair& pair) {
    return is_compact(pair.keys) || is_compact(pair.values);
  };
  if (std::ranges::any_of(report.settings.formats, has_compact)) {
    text +=
        "The error is for random inputs, and says little of the compact formats. docs/formats.md\n"
        "shows what they do to a real model.\n";
  }
  const auto has_keys_by_token = [](const FormatPair& pair) {
    return detail::format_info(pair.keys).coding == detail::Coding::by_token;
  };
  if (std::ranges::any_of(report.settings.formats, has_keys_by_token)) {
    text +=
        "The error is for random inputs. Integer keys that are not by channel have far more on a "
        "model\nwhose keys are biased, such as Qwen2.5.\n";
  }
  if (!report.results.interleaved) {
    text += "The finalists did not fit in memory together, so drift may have skewed the ranks.\n";
  }
  return text;
}

std::string screening_rows(const Results& results) {
  const Workload& workload = results.screening_workload;
  std::string text = fmt::format("Screening, with {} of {}:\n", plural(workload.batch, "sequence"),
                                 describe_length(workload));
  for (const Screened& one : results.screened) {
    const Measurement& measurement = one.measurement;
    const StoreChoice& store = measurement.choice.of(one.side);
    std::vector<std::string> notes;
    if (one.dropped) notes.emplace_back("dropped");
    for (const Layout& same : one.same_memory) notes.push_back("= " + detail::to_text(same));
    text += fmt::format("  {:<6} {:<16} {:>9} {:>10}  {}\n",
                        one.side == detail::Side::keys ? "keys" : "values", store.name(),
                        show_time(measurement.append.median()),
                        show_time(measurement.attention.median()), fmt::join(notes, "  "));
  }
  return text + "\n";
}

std::string spell(const CacheChoice& choice, const std::string& prefix = "") {
  return fmt::format("{}// Or, for CacheConfig::parse:\n// {}\n", to_code(choice, prefix),
                     to_config_text(choice));
}

std::string prefill_recommendation(const Report& prefill) {
  const Measurement& best = prefill.results.finalists[prefill.advice.best];
  const Workload& workload = prefill.settings.workload;
  return fmt::format(
      "\n// For a separate prefill cache: the last {} of {} take {}, and {} to append.\n{}",
      workload.queries, plural(workload.tokens, "token"), show_time(best.attention.median()),
      show_time(best.append.median()), spell(best.choice, "Prefill"));
}

/// The rest of what an engine needs to make the kind's caches.
std::string cache_constants(const Attention& attention) {
  const Shape& shape = attention.shape;
  std::string text = fmt::format(
      "constexpr kvattn::Shape layer_shape{{.heads = {}, .key_dim = {}, .value_dim = {}}};\n",
      shape.heads, shape.key_dim, shape.value_dim);
  if (attention.window > 0) {
    text += fmt::format("constexpr kvattn::Index layer_window = {};  // for PagedSize::window\n",
                        attention.window);
  }
  if (attention.chunked) text += "// Set each Request's first_key to the start of its chunk.\n";
  if (attention.latent) text += "// Append the keys alone, and give attend the model's scale.\n";
  return text + sparse_constants(attention);
}

std::string in_namespace(const std::string& name, const std::string& code) {
  if (name.empty()) return code;
  return fmt::format("namespace {0} {{\n{1}}}  // namespace {0}\n", name, code);
}

std::string recommendation(const Report& report, const Attention& attention,
                           const std::string& scope) {
  const Advice& advice = report.advice;
  const Measurement& best = report.best();
  const double limit = report.settings.max_error;
  std::string text =
      advice.within_limit
          ? fmt::format(
                "// Recommended for {}: nothing with an error under {} is clearly faster.\n",
                report.settings.workload.queries == 1 ? "decoding" : "prefill", limit)
          : fmt::format("// Recommended as the most accurate: no error is under {}.\n", limit);
  text += spell(best.choice) + cache_constants(attention);
  if (report.prefill) text += prefill_recommendation(*report.prefill);
  text = in_namespace(scope, text);

  if (advice.best_plain) {
    const Measurement& plain = report.results.packed[*advice.best_plain];
    const std::string cost =
        plain.step.slower_than(best.step) || best.step.slower_than(plain.step)
            ? fmt::format("{:.2f}x the time", plain.step.median() / best.step.median())
            : "a tie";
    text += fmt::format(
        "\n// The best plain orders, for store_view over your own packed arrays: {}.\n{}{}", cost,
        best.choice.keys.format.group == ByChannel
            ? "// By-channel keys cannot lie there, so these are f16.\n"
            : "",
        in_namespace(scope.empty() ? "" : scope + "::packed", to_code(plain.choice)));
  }
  const Measurement& fastest = report.results.finalists.front();
  if (best.step.slower_than(fastest.step)) {
    text += fmt::format(
        "\n{} is {:.2f}x as fast, with an error of {:.2g}; --max-error raises the limit.\n",
        format_name(fastest.choice), best.step.median() / fastest.step.median(),
        fastest.errors.total);
  }
  return text;
}

std::string prefetch_lines(const std::vector<PrefetchTrial>& trials, const Attention& attention) {
  if (trials.empty()) return "";
  const Prefetch usual = default_prefetch();
  std::vector<std::string> times;
  times.reserve(trials.size());
  for (const PrefetchTrial& trial : trials) {
    times.push_back(fmt::format("{} {}{}", prefetch_name(trial.choice),
                                show_time(trial.attention.median()),
                                trial.choice == usual ? " (the default)" : ""));
  }
  const std::string text = fmt::format("\nPrefetch: {}.", fmt::join(times, ", "));
  const Prefetch best = advise_prefetch(trials, usual);
  if (best == usual) return text + " No choice clearly beats the default.\n";
  return text + fmt::format(
                    "\nThe default is not the best on this CPU. Set KVATTN_PREFETCH={0} in the "
                    "environment, or\n"
                    "{1}::prefetch = kvattn::Prefetch::{0} for these layers.\n",
                    prefetch_name(best), attention.is_indexer() ? "IndexerOptions" : "Options");
}

std::string sampling_lines(const std::optional<SamplingTrial>& trial) {
  if (!trial) return "";
  return fmt::format(
      "\nSampled values: {} with Options::sample_below = {}, and {} without: {:.2f}x as fast.\n"
      "These inputs are made up. The gain depends on how peaked your model's scores are, and it\n"
      "costs accuracy: see docs/sampling.md.\n",
      show_time(trial->sampled.median()), usual_sample_below, show_time(trial->dense.median()),
      trial->gain());
}

}  // namespace

const Measurement& Report::best_in(const FormatPair& formats) const {
  const auto fits = [&](const Measurement& one) {
    return format_name(one.choice) == format_name(formats);
  };
  return fits(best()) ? best() : *std::ranges::find_if(results.finalists, fits);
}

std::string describe_sequences(const Workload& workload, Index tokens) {
  return fmt::format("{} of {}{}", plural(workload.batch, "sequence"), plural(tokens, "token"),
                     workload.queries == 1 ? "" : ", all queried at once");
}

std::string describe_length(const Workload& workload) {
  return plural(workload.tokens, workload.sparsity.pool > 1 ? "key" : "token");
}

std::string describe_workload(const Workload& workload) {
  const Attention attention{.query_heads = workload.query_heads,
                            .shape = workload.shape,
                            .latent = workload.latent,
                            .sparsity = workload.sparsity};
  return fmt::format("{}: {}, {}, {} memory", workload.name, describe(attention),
                     describe_sequences(workload, workload.tokens * workload.sparsity.pool),
                     workload.cold ? "cold" : "hot");
}

std::string show_time(double seconds) {
  if (seconds >= 1e-3) return fmt::format("{:.2f} ms", seconds * 1e3);
  return fmt::format("{:.1f} us", seconds * 1e6);
}

std::string to_table(const Report& report, const Attention& attention, const std::string& scope) {
  const bool screening = report.settings.show_screening && !report.results.screened.empty();
  return (screening ? screening_rows(report.results) : "") + finalist_rows(report) + "\n" +
         recommendation(report, attention, scope) +
         prefetch_lines(report.results.prefetch, attention) +
         sampling_lines(report.results.sampling);
}

}  // namespace kvattn::bench
