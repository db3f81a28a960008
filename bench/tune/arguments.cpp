#include "tune/arguments.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>

#include "common/machine.hpp"
#include "tune/choices.hpp"
#include "tune/model_config.hpp"

namespace kvattn::bench {
namespace {

/// What was typed. A count of 0 was not given.
struct Flags {
  std::optional<std::string> model;
  std::optional<std::string> config;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;
  Index value_dim = 0;
  Index tokens = 0;
  Index capacity = 0;
  Index batch = 0;
  Index threads = 0;
  bool hot = false;
  bool cold = false;
  std::vector<std::string> formats;
  std::vector<std::string> layouts = {"all"};
};

/// A positive decimal number, where a final k multiplies by 1,024.
Index parse_count(const std::string& flag, const std::string& text, Index most) {
  const bool thousands = text.ends_with('k') || text.ends_with('K');
  const Index unit = thousands ? 1024 : 1;
  const char* const end = text.data() + text.size() - (thousands ? 1 : 0);
  Index number = 0;
  if (std::from_chars(text.data(), end, number).ptr != end || number < 1 || number > most / unit) {
    throw ArgumentError(
        fmt::format("{} is '{}'; it must be a whole number from 1 to {}", flag, text, most));
  }
  return number * unit;
}

void declare(CLI::App& app, Flags& flags, Settings& settings) {
  const auto count = [&](const std::string& flag, Index& value, const std::string& help,
                         Index most = Index{1} << 40) {
    const auto set = [flag, most, &value](const std::string& text) {
      value = parse_count(flag, text, most);
    };
    app.add_option_function<std::string>(flag, set, help)->type_name("N");
  };
  std::vector<std::string> names;
  for (const Workload& workload : workloads()) names.push_back(workload.name);

  CLI::Option* const model = app.add_option(
      "--model", flags.model, fmt::format("One of {}. Default: llama3-8b", fmt::join(names, ", ")));
  model->type_name("NAME");
  app.add_option("--config", flags.config, "A Hugging Face config.json, or its folder")
      ->type_name("FILE")
      ->excludes(model);
  count("--heads", flags.heads, "Query heads. Shape flags stand alone, or override the model");
  count("--kv-heads", flags.kv_heads, "KV heads. Default: as many as query heads");
  count("--head-dim", flags.head_dim, "The size of a head");
  count("--value-dim", flags.value_dim, "That of the values, if it differs");
  count("--tokens", flags.tokens, "The length of each sequence, such as 5000 or 32k");
  count("--capacity", flags.capacity, "The room in each sequence. Default: its length");
  count("--batch", flags.batch, "The number of sequences");
  count("--threads", flags.threads, "Default: one for each core", 1024);
  app.add_option("--formats", flags.formats,
                 "Of f32, f16, bf16, u8, s8, u4 and s4. u8:64 or u8:head sets the group size, "
                 "u4:channel has by-channel keys, and u8/u4 is for keys/values. Default: f16 u8 u4")
      ->type_name("FORMAT")
      ->delimiter(',');
  app.add_option("--layouts", flags.layouts, "Such as: tiled 0,2,3,1 1,2,0,3. Default: all 25")
      ->type_name("LAYOUT");
  CLI::Option* const hot = app.add_flag("--hot", flags.hot, "Leave the cache in the CPU's caches");
  app.add_flag("--cold", flags.cold, "Evict it before each step. Default, except for small models")
      ->excludes(hot);
  app.add_option("--max-error", settings.max_error,
                 "The largest relative error to recommend. Default: 0.02")
      ->type_name("X");
  app.add_flag("--all", settings.show_screening, "Also print how every layout did in screening");
  app.add_option("--json", settings.json_path, "Write all results here")->type_name("FILE");
  app.add_option("--svg", settings.svg_path, "Draw a chart here")->type_name("FILE");
}

Workload base_workload(const Flags& flags) {
  if (flags.config) return read_model_config(*flags.config);
  if (flags.model) return find_workload(*flags.model);
  if (flags.heads + flags.kv_heads + flags.head_dim + flags.value_dim == 0) {
    return find_workload("llama3-8b");
  }
  if (flags.heads == 0 || flags.head_dim == 0) {
    throw ArgumentError(fmt::format("{} is missing; a shape without --model or --config needs it",
                                    flags.heads == 0 ? "--heads" : "--head-dim"));
  }
  return {"custom", 1, flags.heads, {flags.heads, 0, 0}, 8192};
}

Workload make_workload(const Flags& flags) {
  Workload workload = base_workload(flags);
  const auto set = [](Index& field, Index given) { field = given == 0 ? field : given; };
  const bool is_prefill = workload.queries > 1;
  set(workload.query_heads, flags.heads);
  set(workload.shape.heads, flags.kv_heads);
  set(workload.shape.key_dim, flags.head_dim);
  set(workload.shape.value_dim, flags.head_dim);
  set(workload.shape.value_dim, flags.value_dim);
  set(workload.tokens, flags.tokens);
  set(workload.capacity, flags.capacity);
  set(workload.batch, flags.batch);
  if (is_prefill) workload.queries = workload.tokens;
  workload.cold = flags.cold || (workload.cold && !flags.hot);

  if (workload.query_heads % workload.shape.heads != 0) {
    throw ArgumentError(fmt::format("the {} query heads are no multiple of the {} KV heads",
                                    workload.query_heads, workload.shape.heads));
  }
  if (flags.capacity != 0 && flags.capacity < workload.tokens) {
    throw ArgumentError(fmt::format("--capacity is {}; it must be at least the {} tokens",
                                    flags.capacity, workload.tokens));
  }
  return workload;
}

}  // namespace

std::optional<Settings> parse_arguments(std::vector<std::string> arguments) {
  CLI::App app("Finds the fastest KV cache layout and format for a model on this CPU.",
               "kvattn-tune");
  Flags flags;
  Settings settings;
  declare(app, flags, settings);
  try {
    std::reverse(arguments.begin(), arguments.end());  // as CLI11 takes them
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw ArgumentError(fmt::format("{}; see --help", error.what()));
  }
  if (!(settings.max_error >= 0)) {
    throw ArgumentError(fmt::format("--max-error is {}; it must be 0 or more", settings.max_error));
  }

  settings.workload = make_workload(flags);
  const Shape& shape = settings.workload.shape;
  if (flags.formats.empty()) {
    flags.formats = {"f16", "u8"};
    if (shape.key_dim % 2 == 0 && shape.value_dim % 2 == 0) flags.formats.emplace_back("u4");
  }
  settings.formats = parse_formats(flags.formats, shape);
  settings.layouts = parse_layouts(flags.layouts);
  settings.threads = flags.threads == 0 ? default_threads() : static_cast<int>(flags.threads);
  return settings;
}

}  // namespace kvattn::bench
