// Writes the function that makes a whole model's ModelCache.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "tune/choices.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

/// The layers' specs, by the names that the code gives them.
using SpecNames = std::span<const std::string>;

/// Breaks a statement of the function after commas, to fit in 100 columns.
std::string statement(const std::string& text, std::size_t indent = 2) {
  std::string lines;
  std::string line = std::string(indent, ' ') + text;
  while (line.size() > 100) {
    const std::size_t comma = line.rfind(", ", 99);
    if (comma == std::string::npos) break;
    lines += line.substr(0, comma + 1) + "\n";
    line = std::string(indent + 4, ' ') + line.substr(comma + 2);
  }
  return lines + line + "\n";
}

std::vector<Layer> layers_in_order(const Model& model) {
  if (!model.layers.empty()) return model.layers;
  std::vector<Layer> layers;
  for (Index place = 0; const LayerKind& kind : model.kinds) {
    layers.insert(layers.end(), detail::to_size(kind.layers), {.kind = place++});
  }
  return layers;
}

std::string attention_spec(const std::string& name, const Attention& attention,
                           const CacheChoice& choice) {
  const Shape& shape = attention.shape;
  std::string text;
  if (attention.chunked) text += "  // Set each Request's first_key to the start of its chunk.\n";
  if (attention.latent) text += "  // Pass {} for its values, and give attend the model's scale.\n";
  return text +
         fmt::format(
             "  const auto {} = kvattn::layer_spec<\n      {},\n      {}>(\n"
             "      {{.heads = {}, .key_dim = {}, .value_dim = {}}}{});\n",
             name, to_code(choice.keys), to_code(choice.values), shape.heads, shape.key_dim,
             shape.value_dim,
             attention.window > 0 ? fmt::format(", {{.window = {}}}", attention.window) : "");
}

std::string state_spec_code(Index values) {
  const std::string bytes =
      values > 0 ? fmt::format("{} * sizeof(float);  // with the convolution's inputs", values)
                 : "0;  // FILL IN: one recurrent layer's, for one sequence";
  return "  constexpr kvattn::Index state_bytes = " + bytes +
         "\n  const auto state = kvattn::state_spec(state_bytes);\n";
}

/// The first `period` names, so many `times` over.
struct Repeat {
  std::size_t period = 1;
  std::size_t times = 1;

  std::size_t spared() const { return period * (times - 1); }
};

Repeat best_repeat(SpecNames names) {
  constexpr std::size_t longest_period = 32;
  Repeat best;
  for (std::size_t period = 1; period <= std::min(longest_period, names.size() / 2); ++period) {
    const auto same = std::ranges::mismatch(names, names.subspan(period)).in1 - names.begin();
    const Repeat repeat{period, 1 + detail::to_size(same) / period};
    if (repeat.spared() > best.spared()) best = repeat;
  }
  return best;
}

/// Statements that add the specs to `layers`, with a loop for each part that repeats.
std::string insertions(SpecNames names) {
  constexpr std::size_t least_spared = 4;
  std::string text;
  const auto insert = [&](SpecNames some, std::size_t indent) {
    if (some.empty()) return;
    text += statement(fmt::format("layers.insert(layers.end(), {{{}}});", fmt::join(some, ", ")),
                      indent);
  };
  for (std::size_t listed = 0; listed < names.size();) {
    const Repeat repeat = best_repeat(names.subspan(listed));
    if (repeat.spared() < least_spared) {
      ++listed;
      continue;
    }
    insert(names.first(listed), 2);
    names = names.subspan(std::exchange(listed, 0));
    if (repeat.period == 1) {
      text += fmt::format("  layers.insert(layers.end(), {}, {});\n", repeat.times, names[0]);
    } else {
      text += fmt::format("  for (int i = 0; i < {}; ++i) {{\n", repeat.times);
      insert(names.first(repeat.period), 4);
      text += "  }\n";
    }
    names = names.subspan(repeat.period * repeat.times);
  }
  insert(names, 2);
  return text;
}

/// The specs of readers and states, and the list of all layers.
std::string layer_list(const Model& model) {
  std::string text;
  std::vector<std::string> names;
  std::size_t hybrids = 0;
  const std::vector<Layer> layers = layers_in_order(model);
  for (const Layer& layer : layers) {
    if (layer.kind >= 0 && layer.has_state) ++hybrids;
    if (layer.owner < 0) {
      names.push_back(layer.kind < 0 ? "state"
                                     : kind_name(model, detail::to_size(layer.kind), "layer"));
      continue;
    }
    const std::string name = fmt::format("reader_of_{}", layer.owner);
    if (std::ranges::count(names, name) == 0) {
      text += fmt::format("  const auto {} = kvattn::reader_spec({});\n", name, layer.owner);
    }
    names.push_back(name);
  }
  if (std::ranges::any_of(layers, &Layer::has_state)) text += state_spec_code(model.state_values);
  if (!model.layers_known) text += "  // One layer stands for all; --layers gives their number.\n";
  if (model.layers.empty() && model.kinds.size() > 1) {
    text += "  // --layers gives no order, so the kinds follow one another.\n";
  }
  if (model.omitted_layers > 0) {
    text += fmt::format("  // The numbering skips {} with neither self-attention nor a state.\n",
                        plural(model.omitted_layers, "layer"));
  }
  text += "  std::vector<kvattn::LayerSpec> layers;\n" + insertions(names);
  if (hybrids == 0) return text;
  return text +
         fmt::format("  // The states of layers that also attend follow, in order, from {} on.\n",
                     names.size()) +
         insertions(std::vector<std::string>(hybrids, "state"));
}

}  // namespace

std::string model_cache_code(const Job& job, Reports reports) {
  std::string text =
      "// The whole model's cache: the recommended formats, in the layouts that were best in "
      "pages.\n"
      "inline kvattn::ModelCache make_model_cache() {\n";
  for (std::size_t kind = 0; kind < reports.size(); ++kind) {
    text += attention_spec(kind_name(job.model, kind, "layer"), job.model.kinds[kind].attention,
                           reports[kind].paged->best().choice);
  }
  const Workload& workload = job.searches.front().workload;
  return text + layer_list(job.model) +
         fmt::format(
             "  // Room for {} of {}. Any more keeps prefixes for later prompts.\n"
             "  const kvattn::Index bytes = {} * kvattn::ModelCache::bytes_for(layers, {}{});\n"
             "  return kvattn::ModelCache(layers, {{.bytes = bytes}});\n}}\n",
             plural(workload.batch, "sequence"), plural(job.room(), "token"), workload.batch,
             job.room(), workload.queries > 1 ? fmt::format(", {}", workload.queries) : "");
}

}  // namespace kvattn::bench
