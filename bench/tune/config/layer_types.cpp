#include "tune/config/layer_types.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "tune/config/unknown_fields.hpp"

namespace kvattn::bench {
namespace {

constexpr LayerType full = LayerType::full;
constexpr LayerType sliding = LayerType::sliding;
constexpr LayerType chunked = LayerType::chunked;
constexpr LayerType hybrid = LayerType::hybrid;
constexpr LayerType recurrent = LayerType::recurrent;
constexpr LayerType none = LayerType::none;

/// Gives a layer's type from its index.
using Pattern = std::function<LayerType(Index)>;

constexpr Names count_names = {"decoder_layers",
                               "num_decoder_layers",
                               "decoder_num_hidden_layers",
                               "num_hidden_layers",
                               "n_layer",
                               "n_layers",
                               "num_layers",
                               "layers"};

/// The layers, and the field that lists them one by one.
struct Listed {
  Field field;
  LayerTypes types;
};

Listed listed_layers(const Fields& fields) {
  if (const Field list = fields.find({"layer_types", "layers_block_type", "attention_layers"})) {
    static const Vocabulary words = {{"full_attention", full},
                                     {"attention", full},
                                     {"global", full},
                                     {"hybrid", hybrid},
                                     {"local", sliding},
                                     {"sliding_attention", sliding},
                                     {"hybrid_sliding", LayerType::hybrid_sliding},
                                     {"chunked_attention", chunked},
                                     {"indexed_attention", LayerType::indexed},
                                     {"deepseek_sparse_attention", LayerType::indexed},
                                     {"qwen_sparse_attention", LayerType::indexed},
                                     {"minimax_m3_sparse", LayerType::indexed},
                                     {"linear_attention", recurrent},
                                     {"mamba", recurrent},
                                     {"recurrent", recurrent},
                                     {"conv", recurrent},
                                     {"mlp", none},
                                     {"moe", none}};
    return {list, translate(list, words)};
  }
  if (const Field text = fields.find({"hybrid_override_pattern"})) {
    return {text, translate(text, {{"*", full}, {"M", recurrent}, {"E", none}, {"-", none}})};
  }
  if (const Field list = fields.find({"hybrid_layer_pattern"})) {
    if (!is_mimo(fields)) list.refuse("the tuner knows what that means only in MiMo-V2");
    return {list, translate(list, {{"0", full}, {"1", sliding}})};
  }
  if (const Field list = fields.find({"attn_type_list"})) {
    return {list, translate(list, {{"0", recurrent}, {"1", full}})};
  }
  if (const Field list = fields.find({"block_configs"})) {
    LayerTypes types;
    for (const Field& block : list.items()) {
      const Field attention = block.member("attention");
      if (!attention) block.refuse("it must describe its attention");
      const bool absent = attention.member("no_op").flag_or(false) ||
                          attention.member("replace_with_linear").flag_or(false);
      types.push_back(absent ? none : full);
    }
    return {list, types};
  }
  return {};
}

Pattern repeating(const LayerTypes& types) {
  return [=](Index i) { return types[detail::to_size(i) % types.size()]; };
}

/// The last layer of each period is full.
Pattern full_every(const Field& period, LayerType others) {
  return [=, every = period.count()](Index i) { return (i + 1) % every == 0 ? full : others; };
}

/// The list's indices count from `first`.
Pattern at_indices(const Field& list, Index first, Index layers, LayerType listed,
                   const Pattern& others) {
  std::set<Index> indices;
  for (const Field& item : list.items()) indices.insert(item.count(first, first + layers - 1));
  return [=](Index i) { return indices.contains(first + i) ? listed : others(i); };
}

/// Which layers attend, in a model that also has recurrent ones. Empty if no field says.
Pattern hybrid_pattern(const Fields& fields, Index layers) {
  if (fields.is_type({"falcon_h1"})) return repeating({hybrid});
  const LayerType attending = fields.is_type({"zamba", "zamba2"}) ? hybrid : full;
  if (fields.is_type({"zamba2"}) && layers != 54 && !fields.find_given({"hybrid_layer_ids"})) {
    fields.require({"layers_block_type"});  // the default list is for that many layers
  }
  if (const Field list =
          fields.find({"attn_layer_indices", "full_attn_idxs", "hybrid_layer_ids"})) {
    return at_indices(list, 0, layers, attending, repeating({recurrent}));
  }
  if (const Field list = fields.find({"linear_attn_config"}).member("full_attn_layers")) {
    return at_indices(list, 1, layers, full, repeating({recurrent}));
  }
  if (const Field period = fields.find({"full_attention_interval", "layer_group_size"})) {
    return full_every(period, recurrent);
  }
  if (const Field list = fields.find({"block_types"})) {
    return repeating(translate(list, {{"attention", sliding}, {"recurrent", recurrent}}));
  }
  if (const Field field = fields.find({"attn_layer_period"})) {
    const Index period = field.count();
    const Index offset = fields.require({"attn_layer_offset"}).count(0, period - 1);
    Pattern periodic = [=](Index i) { return i % period == offset ? attending : recurrent; };
    if (!fields.is_type({"zamba"})) return periodic;
    const Pattern start = repeating({recurrent, recurrent, hybrid});
    return [=](Index i) { return i < 3 ? start(i) : periodic(i - 3); };
  }
  return {};
}

/// Layers with rotary embeddings get one type, and the others another.
Pattern by_rope(const Fields& fields, Index layers, LayerType with_rope, LayerType without) {
  const Field list = fields.find({"no_rope_layers"});
  if (list && !list.value().empty()) {
    const LayerTypes types = translate(list, {{"1", with_rope}, {"0", without}});
    if (std::ssize(types) < layers) list.refuse("it must have an entry for each layer");
    return repeating(types);
  }
  const Index every = fields.require({"no_rope_layer_interval"}).count();
  return [=](Index i) { return (i + 1) % every == 0 ? without : with_rope; };
}

/// Which layers have the model's window.
Pattern window_pattern(const Fields& fields, Index layers) {
  if (const Field list = fields.find({"local_layer_ids"})) {
    return at_indices(list, 0, layers, sliding, repeating({full}));
  }
  if (const Field period = fields.find({"sliding_window_pattern", "_sliding_window_pattern",
                                        "global_attention_every_n_layers"})) {
    if (period.value().is_number()) return full_every(period, sliding);
    return repeating(translate(period, {{"L", sliding}, {"G", full}}));
  }
  if (const Field period = fields.find({"global_attn_every_n_layers"})) {
    if (fields.is_type({"afmoe"})) return full_every(period, sliding);
    period.refuse("models differ in which layer of a period is global, so it needs layer_types");
  }
  if (const Field field = fields.find({"attention_types"})) {
    field.refuse("it needs attention_layers");
  }
  if (fields.is_type({"smollm3"})) return by_rope(fields, layers, full, sliding);
  const Field field = fields.find({"max_window_layers"});
  if (const Field cache = fields.find({"cache_implementation"});
      !field && cache && cache.value() == "hybrid") {
    cache.refuse("so only some layers have the window, but no layer_types says which");
  }
  if (!field || fields.is_type({"qwen3_moe"})) return repeating({sliding});
  const Index bound = field.count(0);
  if (fields.is_type({"qwen2_moe"})) {
    return [=](Index i) { return i < bound && i % 2 == 0 ? sliding : full; };
  }
  return [=](Index i) { return i >= bound ? sliding : full; };
}

Pattern find_pattern(const Fields& fields, Index layers) {
  const std::string unknown_pattern =
      "the layers of " + fields.type() + " differ, in a pattern that the tuner does not know";
  // transformers works out the layers of these in code, and not from a field.
  if (fields.is_type({"beam", "cohere2_moe", "cwm", "flint", "granite_swa", "granitemoe_swa",
                      "inkling2_text", "kolibri1", "laguna", "lfm3", "mellum", "mimo_v2_flash",
                      "minimax", "muse_glimmer_text", "muse_spark_text", "step3p5",
                      "unlimited_ocr_text"}) ||
      (fields.is_type({"inkling_text"}) && !fields.find({"local_layer_ids"}))) {
    fields.require({"layer_types"}, unknown_pattern);
  }
  if (Pattern mixed = hybrid_pattern(fields, layers)) return mixed;
  // It does for these too, unless `hybrid_pattern` found a field.
  if (fields.is_type({"cohere_compass_text", "granitemoehybrid", "kimi_linear", "lara_mini",
                      "modernbert-decoder", "nemotron_h", "olmo_hybrid"})) {
    fields.require({"layer_types"}, unknown_pattern);
  }
  if (fields.is_type({"gpt_neo"})) fields.require({"attention_layers"});
  refuse_recurrent_fields(fields);
  const LayerType usual = default_layer_type(fields);
  if (usual == sliding) return window_pattern(fields, layers);
  if (usual == chunked && fields.find({"no_rope_layers", "no_rope_layer_interval"})) {
    return by_rope(fields, layers, chunked, full);
  }
  return [=](Index i) { return default_layer_type(fields.of_layer(i, layers)); };
}

LayerTypes checked_list(const Fields& fields, Listed listed) {
  const Field count = fields.find_given(count_names);
  if (!count) return listed.types;
  const Index layers = count.count(1, most_layers);
  // A list may go on to the layers that predict further tokens, which plain decoding does not run.
  const Index draft_layers = fields.find({"num_nextn_predict_layers"}).count_or(0, 0);
  const Index size = std::ssize(listed.types);
  if (size != layers && size != layers + draft_layers) {
    count.refuse(fmt::format("but {} has {}", listed.field.name(), plural(size, "layer")));
  }
  listed.types.resize(detail::to_size(layers));
  return listed.types;
}

LayerTypes patterned_layers(const Fields& fields) {
  const Field count = fields.find(count_names);
  if (!count) {
    // Without a count, only a model whose layers are all alike can be described.
    const Pattern pattern = find_pattern(fields, most_layers);
    for (Index i = 0; i < 1000; ++i) {
      if (pattern(i) != default_layer_type(fields)) {
        fields.require({"num_hidden_layers"}, "its layers differ, so their number is needed");
      }
    }
    return {};
  }
  Index layers = count.count(1, most_layers);
  if (fields.is_type({"longcat_flash"}) && count.name() == "num_layers") layers *= 2;
  const Pattern pattern = find_pattern(fields, layers);
  LayerTypes types;
  for (Index i = 0; i < layers; ++i) types.push_back(pattern(i));
  return types;
}

}  // namespace

LayerTypes translate(const Field& field, const Vocabulary& vocabulary) {
  LayerTypes types;
  const auto add = [&](const Field& source, const std::string& word) {
    if (!vocabulary.contains(word)) source.refuse("the tuner does not know that type of layer");
    types.push_back(vocabulary.at(word));
  };
  if (field.value().is_string() && std::ssize(field.text()) <= most_layers) {
    for (const char letter : field.text()) add(field, {letter});
  } else {
    for (const Field& item : field.items()) {
      add(item, item.value().is_string() ? item.text() : item.value().dump());
    }
  }
  if (types.empty()) field.refuse("it must name at least one layer");
  return types;
}

LayerType default_layer_type(const Fields& fields) {
  const Field window = fields.find(window_names);
  if (fields.find({"use_sliding_window"}).flag_or(true) && window &&
      (window.value().is_array() || window.limit() > 0)) {
    return sliding;
  }
  return fields.find({"attention_chunk_size"}).limit() > 0 ? chunked : full;
}

std::vector<LayerType> read_layer_types(const Fields& fields) {
  const Listed listed = listed_layers(fields);
  LayerTypes types = listed.field ? checked_list(fields, listed) : patterned_layers(fields);
  if (types.empty()) return types;
  if (fields.type().starts_with("gemma4") || fields.type().starts_with("diffusion_gemma")) {
    types.back() = full;  // whatever the config says
  }
  if (fields.is_type({"inkling_text"}) && !listed.field) {
    std::ranges::replace(types, full, hybrid);
    std::ranges::replace(types, sliding, LayerType::hybrid_sliding);
  }
  if (const Field list = fields.find({"cross_attention_layers"})) {
    for (const Field& item : list.items()) {
      types[detail::to_size(item.count(0, std::ssize(types) - 1))] = LayerType::cross;
    }
  }
  return types;
}

}  // namespace kvattn::bench
