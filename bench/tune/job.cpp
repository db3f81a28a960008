#include "tune/job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "common/machine.hpp"
#include "tune/choices.hpp"
#include "tune/config/model_config.hpp"

namespace kvattn::bench {
namespace {

Index given_or(Index given, Index fallback) { return given == 0 ? fallback : given; }

/// The named workload that the flags start from, if any.
std::optional<Workload> preset(const Flags& flags) {
  if (flags.model) return find_workload(*flags.model);
  const bool has_shape = flags.heads + flags.kv_heads + flags.head_dim + flags.value_dim > 0;
  if (flags.config || has_shape || flags.mla) return std::nullopt;
  return find_workload("llama3-8b");
}

/// One kind, whose shape the flags then fill in.
Model custom_model(const Flags& flags) {
  if (flags.heads == 0 || flags.head_dim == 0) {
    throw ArgumentError(fmt::format("{} is missing; a shape without --model or --config needs it",
                                    flags.heads == 0 ? "--heads" : "--head-dim"));
  }
  return {.name = "custom", .kinds = {{{flags.heads, {flags.heads}}}}, .layers_known = false};
}

Model configured_model(const std::string& path, const Flags& flags) {
  try {
    return read_model_config(path);
  } catch (const UnknownModel& error) {
    if (flags.heads == 0 || flags.head_dim == 0 || (flags.kv_heads == 0 && !flags.mla)) {
      throw ArgumentError(fmt::format(
          "{}.\nCorrect the config if it is wrong. Or describe one kind of layer at a time, with "
          "--layers N --heads N --kv-heads N --head-dim N, and with --value-dim N, --window N or "
          "--mla where they apply",
          error.what()));
    }
    Model model = custom_model(flags);
    model.notes.push_back(fmt::format("The flags replace {}.", error.what()));
    return model;
  }
}

/// An indexer keeps its shape, but for a head that each KV head has.
Attention overridden_indexer(Attention indexer, const Flags& flags) {
  Index& lists = indexer.sparsity.lists;
  if (lists > 1) indexer.query_heads = lists = given_or(flags.kv_heads, flags.mla ? 1 : lists);
  return indexer;
}

Attention overridden(Attention attention, const Flags& flags) {
  if (attention.is_indexer()) return overridden_indexer(attention, flags);
  Shape& shape = attention.shape;
  attention.query_heads = given_or(flags.heads, attention.query_heads);
  attention.latent = attention.latent || flags.mla;
  shape.heads = given_or(flags.kv_heads, flags.mla ? 1 : shape.heads);
  shape.key_dim = given_or(flags.head_dim, shape.key_dim);
  shape.value_dim = given_or(flags.value_dim, given_or(flags.head_dim, shape.value_dim));
  if (attention.is_main()) attention.window = flags.window.value_or(attention.window);
  attention.chunked = attention.chunked && !flags.window;
  if (attention.sparsity.lists > 1) attention.sparsity.lists = shape.heads;

  if (attention.window > 0 && attention.sparsity.is_selected()) {
    throw ArgumentError("--window does not apply to layers whose keys an indexer chooses");
  }
  if (attention.query_heads % shape.heads != 0) {
    throw ArgumentError(fmt::format("the {} query heads are no multiple of the {} KV heads",
                                    attention.query_heads, shape.heads));
  }
  if (attention.latent && shape.value_dim > shape.key_dim) {
    throw ArgumentError(fmt::format("--value-dim is {}; with MLA it must be at most the keys' {}",
                                    shape.value_dim, shape.key_dim));
  }
  return attention;
}

Model base_model(const Flags& flags, const std::optional<Workload>& named) {
  if (flags.config) return configured_model(*flags.config, flags);
  if (!named) return custom_model(flags);
  return {named->name, named->tokens, {{{named->query_heads, named->shape}, named->layers}}};
}

/// Kinds that the flags make alike become one.
Model make_model(const Flags& flags, const std::optional<Workload>& named) {
  Model model = base_model(flags, named);
  std::vector<Index> places;
  for (LayerKind kind : std::exchange(model.kinds, {})) {
    kind.attention = overridden(kind.attention, flags);
    places.push_back(model.add(kind));
  }
  for (Layer& layer : model.layers) {
    if (layer.kind >= 0) layer.kind = places[detail::to_size(layer.kind)];
    if (layer.index >= 0) layer.index = places[detail::to_size(layer.index)];
  }
  if (flags.layers > 0) {
    for (LayerKind& kind : model.kinds) kind = {kind.attention, flags.layers};
    model.layers_known = true;
    model.layers.clear();
    model.omitted_layers = 0;
  }
  model.context = given_or(flags.tokens, model.context);
  if (flags.capacity != 0 && flags.capacity < model.context) {
    throw ArgumentError(fmt::format("--capacity is {}; it must be at least the {} tokens",
                                    flags.capacity, model.context));
  }
  return model;
}

/// One layer of a kind, with the tokens that it holds at the model's context.
Workload layer_workload(const Model& model, const Attention& attention, const Flags& flags,
                        Workload workload) {
  const auto held = [&](Index tokens) {
    if (attention.window > 0) return std::min(tokens, attention.window);
    return tokens == 0 ? 0 : std::max<Index>(1, tokens / attention.sparsity.pool);
  };
  workload.name = model.name;
  workload.query_heads = attention.query_heads;
  workload.shape = attention.shape;
  workload.latent = attention.latent;
  workload.window = attention.window;
  workload.sparsity = attention.sparsity;
  workload.tokens = held(model.context);
  workload.capacity = held(given_or(flags.capacity, workload.capacity));
  workload.batch = given_or(flags.batch, workload.batch);
  workload.averages_appends = true;
  workload.cold = flags.cold || (workload.cold && !flags.hot);
  if (workload.queries > 1) {
    if (workload.tokens < model.context) {
      throw ArgumentError("--window is for decoding; the prefill workload holds all its tokens");
    }
    workload.queries = workload.tokens;
  }
  return workload;
}

/// These are hints, so integer keys are by channel, except with MLA and in an indexer. Keys with a
/// scale for each token fail on a model whose keys are biased, which random inputs cannot show.
std::vector<std::string> default_formats(const Model& model) {
  std::vector<std::string> formats = {"f16", "u8", "u4"};
  for (const LayerKind& kind : model.kinds) {
    if (kind.attention.latent) std::erase(formats, "u4");  // its keys would have 4 bits too
    const Shape& shape = kind.attention.shape;
    const Index dim = kind.attention.is_indexer() ? shape.key_dim : shape.value_dim;
    if (dim % 2 != 0) std::erase(formats, "u4");
  }
  return formats;
}

/// Parses each item of --formats for each kind of layer, and skips an item that repeats another.
void add_formats(Job& job, const std::vector<std::string>& items) {
  std::set<std::string> seen;
  for (const std::string& item : items) {
    std::vector<FormatPair> pairs;
    std::string names;
    for (const LayerKind& kind : job.model.kinds) {
      names += format_name(pairs.emplace_back(parse_format_pair(item, kind.attention))) + " ";
    }
    if (!seen.insert(names).second) continue;
    for (std::size_t i = 0; i < pairs.size(); ++i) job.searches[i].formats.push_back(pairs[i]);
  }
}

}  // namespace

Job make_job(const Flags& flags) {
  const std::optional<Workload> named = preset(flags);
  Job job{make_model(flags, named), {}, flags.describe, flags.json_path, flags.svg_path};
  job.capacity = flags.capacity;
  job.report_only = flags.report;
  job.skips_sets = flags.skip_sets;
  for (const LayerKind& kind : job.model.kinds) {
    job.searches.push_back(
        {.workload = layer_workload(job.model, kind.attention, flags, named.value_or(Workload())),
         .threads = flags.threads == 0 ? default_threads() : static_cast<int>(flags.threads),
         .formats = {},
         .layouts = parse_layouts(flags.layouts, kind.attention),
         .max_error = flags.max_error,
         .show_screening = flags.show_screening});
  }
  add_formats(job, flags.formats.empty() ? default_formats(job.model) : flags.formats);
  return job;
}

}  // namespace kvattn::bench
