// Writes the functions that make a whole model's ModelCache, and the caches that it cannot hold.
#include <kvattn/model/layer_spec.hpp>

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

/// Breaks a statement of the function after commas, to fit in 100 columns. Later lines start with
/// `lead`.
std::string statement(const std::string& text, std::size_t indent = 2, const char* lead = "    ") {
  std::string lines;
  std::string line = std::string(indent, ' ') + text;
  while (line.size() > 100) {
    const std::size_t comma = line.rfind(", ", 99);
    if (comma == std::string::npos) break;
    lines += line.substr(0, comma + 1) + "\n";
    line = std::string(indent, ' ') + lead + line.substr(comma + 2);
  }
  return lines + line + "\n";
}

std::vector<Layer> layers_in_order(const Model& model) {
  if (!model.layers.empty()) return model.layers;
  std::vector<Layer> layers;
  for (Index place = 0; const LayerKind& kind : model.kinds) {
    const Index count = kind.attention.is_main() ? kind.layers : 0;
    layers.insert(layers.end(), detail::to_size(count), {.kind = place++});
  }
  return layers;
}

/// A `ModelCache` has index keys only in a layer that has keys of its own, and one set of them.
bool is_in_model_cache(const Model& model, Index kind) {
  const LayerKind& own = model.kinds[detail::to_size(kind)];
  const auto holds = [&](const Layer& layer) { return layer.index == kind && layer.owner < 0; };
  return own.attention.is_main() || std::ranges::count_if(model.layers, holds) == own.layers;
}

std::string index_spec(const std::string& name, const std::string& base, const Attention& indexer,
                       const CacheChoice& choice) {
  const Index pool = indexer.sparsity.pool;
  return fmt::format("  const auto {} = {}.with_index<\n      {}>({}{});\n", name, base,
                     to_code(choice.keys), indexer.shape.key_dim,
                     pool > 1 ? fmt::format(", /*pool=*/{}", pool) : "");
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

/// The name of a layer's spec. Adds that spec to `text` at its first use, unless it is a kind's
/// own.
std::string spec_name(const Model& model, const Layer& layer, Reports reports, std::string& text) {
  if (layer.kind < 0) return "state";
  std::string name = kind_name(model, detail::to_size(layer.kind), "layer");
  std::string code;
  if (layer.owner >= 0) {
    name = fmt::format("reader_of_{}", layer.owner);
    code = fmt::format("  const auto {} = kvattn::reader_spec({});\n", name, layer.owner);
  } else if (layer.index >= 0 && is_in_model_cache(model, layer.index)) {
    const std::size_t index = detail::to_size(layer.index);
    const std::string base = std::exchange(name, name + "_with_" + kind_name(model, index, "keys"));
    code =
        index_spec(name, base, model.kinds[index].attention, reports[index].paged->best().choice);
  }
  if (text.find(code) == std::string::npos) text += code;
  return name;
}

/// The specs of readers, of states and of layers with index keys, and the list of all layers.
std::string layer_list(const Model& model, Reports reports) {
  std::string text;
  std::vector<std::string> names;
  std::size_t hybrids = 0;
  const std::vector<Layer> layers = layers_in_order(model);
  for (const Layer& layer : layers) {
    if (layer.kind >= 0 && layer.has_state) ++hybrids;
    names.push_back(spec_name(model, layer, reports, text));
  }
  if (std::ranges::any_of(layers, &Layer::has_state)) text += state_spec_code(model.state_values);
  if (!model.layers_known) text += "  // One layer stands for all; --layers gives their number.\n";
  if (model.layers.empty() &&
      std::ranges::count_if(model.kinds, &Attention::is_main, &LayerKind::attention) > 1) {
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

/// A function that makes a `PagedCache` for each layer of a kind.
std::string paged_caches(const Job& job, std::size_t place, const CacheChoice& choice) {
  const LayerKind& kind = job.model.kinds[place];
  const Workload& workload = job.searches[place].workload;
  const Shape& shape = workload.shape;
  const Index pool = workload.sparsity.pool;
  std::string text = fmt::format(
      "\n// {} keys, so each layer has a PagedCache{}.\n"
      "// Create, cut and release their sequences with the ModelCache's. A prefix that it reuses "
      "is not in\n// them, unless you fork it there too.\n",
      kind.attention.is_indexer() ? "That ModelCache lacks these index"
                                  : "A ModelCache cannot hold compressed",
      pool > 1 ? fmt::format(", whose\n// every token stands for {} of the model's", pool) : "");
  text += fmt::format("inline auto make_{}() {{\n", kind_name(job.model, place, "caches"));
  if (!kind.numbers.empty()) {
    text += statement(fmt::format("// For the model's layers {}.", fmt::join(kind.numbers, ", ")),
                      2, "// ");
  }
  return text + fmt::format(
                    "  std::vector<kvattn::PagedCache<\n      {},\n      {}>> caches;\n"
                    "  const kvattn::Shape shape{{.heads = {}, .key_dim = {}, .value_dim = {}}};\n"
                    "  const kvattn::PagedSize size{{.pages = {} * {}, .sequences = {}}};\n"
                    "  for (int i = 0; i < {}; ++i) caches.emplace_back(shape, size);\n"
                    "  return caches;\n}}\n",
                    to_code(choice.keys), to_code(choice.values), shape.heads, shape.key_dim,
                    shape.value_dim, workload.batch,
                    detail::ceil_div(workload.room(), detail::model_page_size), workload.batch,
                    kind.layers);
}

}  // namespace

std::string model_cache_code(const Job& job, Reports reports) {
  std::string text =
      "// The whole model's cache: the recommended formats, in the layouts that were best in "
      "pages.\n"
      "inline kvattn::ModelCache make_model_cache() {\n";
  std::string others;
  for (std::size_t kind = 0; kind < reports.size(); ++kind) {
    const Attention& attention = job.model.kinds[kind].attention;
    const CacheChoice& choice = reports[kind].paged->best().choice;
    if (attention.is_main()) {
      text += attention_spec(kind_name(job.model, kind, "layer"), attention, choice);
    } else if (!is_in_model_cache(job.model, static_cast<Index>(kind))) {
      others += paged_caches(job, kind, choice);
    }
  }
  const Workload& workload = job.searches.front().workload;
  return text + layer_list(job.model, reports) +
         fmt::format(
             "  // Room for {} of {}. Any more keeps prefixes for later prompts.\n"
             "  const kvattn::Index bytes = {} * kvattn::ModelCache::bytes_for(layers, {}{});\n"
             "  return kvattn::ModelCache(layers, {{.bytes = bytes}});\n}}\n",
             plural(workload.batch, "sequence"), plural(job.room(), "token"), workload.batch,
             job.room(), workload.queries > 1 ? fmt::format(", {}", workload.queries) : "") +
         others;
}

}  // namespace kvattn::bench
