#include "tune/arguments.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <cmath>
#include <regex>

#include "tune/job.hpp"

namespace kvattn::bench {
namespace {

/// A positive number, such as 32768, 32,768, 32k or 0.5M. The k is 1,024, and the M its square.
Index parse_count(const std::string& flag, const std::string& text, Index most) {
  static const std::regex form(
      R"(\+?([1-9]\d{0,2}(?:[,_]\d{3})+|\d+)(?:(\.\d+)?([km])i?|\.0{1,2})?)");
  constexpr std::size_t longest = 30;
  const std::string plain = detail::lower_without(text, " \t\r\n");
  double number = 0;
  if (std::smatch parts; plain.size() <= longest && std::regex_match(plain, parts, form)) {
    const double unit = parts[3] == "m" ? 1 << 20 : parts[3] == "k" ? 1 << 10 : 1;
    number = unit * std::stod(detail::lower_without(parts.str(1), ",_") + parts.str(2));
  }
  if (number < 1 || number > static_cast<double>(most) || number != std::floor(number)) {
    throw ArgumentError(
        fmt::format("{} is '{}'; it must be a whole number from 1 to {}", flag, text, most));
  }
  return static_cast<Index>(number);
}

constexpr const char* tuner_notes = R"(Formats:
  f32 f16 bf16 compact4 compact3  keys and values in that format; compact ones are always tiled
  u8 s8 u4 s4                     a hint: u8:channel keys, and values in that format
  u8:channel u4:channel           keys by channel, and values in that precision
  u8:64 u8:head                   keys and values by token, in groups of that size
  f16/u8 u8:channel/u4:head       the keys' format, and the values'
With --mla, keys and values share one format, which is neither by channel nor compact, and only
orders that end in axis 3 are timed. Index keys take the keys' part of an item, by token, or f16 in
place of a by-channel or compact format. Their error is relative to the spread of the scores.

Times are medians, for one layer and one step. A row starts a new rank if it is over 3% slower than
the first row of the last rank, in too many rounds for chance. Where one append in 64 quantizes a
tile and --tokens is a multiple of 64, the append's time is the mean of the 64.

The whole model's totals include each sequence's f16 tokens. A window counts as exactly its size,
and a layer that shares a cache counts for time alone. Cross-attention and layers that predict
further tokens (MTP) are left out. --layers replaces the model's order of layers: the kinds then
follow one another, with no shared caches or recurrent states.

Instruction sets are timed on attention alone, with a hot cache and at most 8 threads. Decoding and
prompts have 8 query / 2 KV heads of 128 and 1,024 tokens, of which a prompt queries the last 128.
MLA decodes 64 heads of 576 at 512 tokens. A set wins if it is over 10% faster than the default, in
seven of eight rounds. A tuner that is built for one CPU needs kvattn-tune-sets beside it.

In the JSON, "kinds" has a report for each kind of layer, with its "prefill", "paged", "prefetch"
and "sampling"; "model" has the totals and the "code"; and "instruction_sets" names the "faster"
sets, unless the timing was "noisy". An indexer's time is its "attention_us".)";

void declare(CLI::App& app, Flags& flags) {
  const auto count = [&](const std::string& flag, Index& value, const std::string& help,
                         Index most = Index{1} << 40) {
    const auto set = [flag, most, &value](const std::string& text) {
      value = parse_count(flag, text, most);
    };
    app.add_option_function<std::string>(flag, set, help)->type_name("N");
  };
  constexpr Index most_dims = Index{1} << 20;
  std::vector<std::string> names;
  for (const Workload& workload : workloads()) names.push_back(workload.name);

  CLI::Option* const model = app.add_option(
      "--model", flags.model, fmt::format("One of {}. Default: llama3-8b", fmt::join(names, ", ")));
  model->type_name("NAME");
  app.add_option("--config", flags.config, "A Hugging Face config.json, or its folder")
      ->type_name("FILE")
      ->excludes(model);
  count("--heads", flags.heads,
        "Query heads. Shape flags stand alone, or override every kind of layer", most_dims);
  count("--kv-heads", flags.kv_heads, "KV heads. Default: as many as query heads, or 1 with --mla",
        most_dims);
  count("--head-dim", flags.head_dim, "The size of a head", most_dims);
  count("--value-dim", flags.value_dim, "The size of a head of values, if it differs", most_dims);
  const auto set_window = [&flags](const std::string& text) {
    flags.window = text == "0" ? 0 : parse_count("--window", text, Index{1} << 40);
  };
  app.add_option_function<std::string>("--window", set_window, "A sliding window, or 0 for none")
      ->type_name("N");
  app.add_flag("--mla", flags.mla,
               "Latent attention: the values are the keys' first --value-dim dims");
  count("--layers", flags.layers, "The number of layers of each kind", most_layers);
  count(
      "--tokens", flags.tokens,
      "The length of each sequence, such as 5000, 32k or 1M. Default: the --model's, or up to 8k");
  count("--capacity", flags.capacity, "The room in each sequence. Default: its length");
  count("--batch", flags.batch, "The number of sequences. Default: the --model's, or 1");
  count("--threads", flags.threads, "Default: one for each fast core", 1024);
  app.add_option("--formats", flags.formats, "See below. Default: f16 u8 u4")
      ->type_name("FORMAT")
      ->delimiter(',');
  app.add_option("--layouts", flags.layouts,
                 "Such as: tiled 0,2,3,1. Of four or fewer, each is in the table. Default: all 25")
      ->type_name("LAYOUT");
  CLI::Option* const hot = app.add_flag("--hot", flags.hot, "Leave the cache in the CPU's caches");
  app.add_flag("--cold", flags.cold, "Evict it before each step. Default, except for small models")
      ->excludes(hot);
  app.add_option("--max-error", flags.max_error,
                 "The largest relative error to recommend. Default: 0.02")
      ->type_name("X");
  app.add_flag("--all", flags.show_screening, "Also print how every layout did in screening");
  app.add_option("--json", flags.json_path, "Write all results here")->type_name("FILE");
  CLI::Option* const svg =
      app.add_option("--svg", flags.svg_path, "Draw a chart here")->type_name("FILE");
  app.add_flag("--describe", flags.describe,
               "Print the kinds of layer and their memory; time nothing")
      ->excludes(svg);
  app.add_flag("--skip-sets", flags.skip_sets, "Do not compare the CPU's instruction sets");
  CLI::Option* const report = app.add_flag(
      "--report", flags.report,
      "Print only a short report to send us: the CPU, and each instruction set's checks and speed");
  for (CLI::Option* const other : app.get_options()) {
    const std::string name = other->get_name();
    if (other != report && name != "--threads" && name != "--help") report->excludes(other);
  }
}

}  // namespace

std::optional<Job> parse_arguments(std::vector<std::string> arguments) {
  CLI::App app("Finds the fastest KV cache layout and format for a model on this CPU.",
               "kvattn-tune");
  Flags flags;
  declare(app, flags);
  app.footer(tuner_notes);
  try {
    std::reverse(arguments.begin(), arguments.end());  // as CLI11 takes them
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw ArgumentError(fmt::format("{}; see --help", error.what()));
  }
  if (!(flags.max_error >= 0)) {
    throw ArgumentError(fmt::format("--max-error is {}; it must be 0 or more", flags.max_error));
  }
  return make_job(flags);
}

}  // namespace kvattn::bench
