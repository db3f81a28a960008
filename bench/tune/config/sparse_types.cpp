#include "tune/config/sparse_types.hpp"

#include <algorithm>

#include "tune/config/defaults.hpp"
#include "tune/config/sparse_style.hpp"

namespace kvattn::bench {
namespace {

Index layer_count(const Fields& fields) {
  return fields.require({"num_hidden_layers"}).count(1, most_layers);
}

template <class TypeOf>
LayerTypes each_layer(const Fields& fields, TypeOf type_of) {
  LayerTypes types;
  for (Index i = 0, layers = layer_count(fields); i < layers; ++i) types.push_back(type_of(i));
  return types;
}

/// A list may go on to layers that plain decoding does not run.
LayerTypes first_layers(const Fields& fields, const Field& list, const Vocabulary& words) {
  LayerTypes types = translate(list, words);
  const Index layers = fields.find({"num_hidden_layers"}).count_or(std::ssize(types));
  if (std::ssize(types) < layers) list.refuse("it must have an entry for each layer");
  types.resize(detail::to_size(layers));
  return types;
}

LayerTypes compressed_types(const Fields& fields) {
  constexpr LayerType light = LayerType::compressed_indexed;
  constexpr LayerType heavy = LayerType::compressed;
  if (!fields.find({"sliding_window"}) || !fields.find({"head_dim"})) {
    fields.require({"compress_ratios", "compress_rates"})
        .refuse("that needs sliding_window and head_dim");
  }
  if (const Field list = fields.find({"layer_types"})) {
    return first_layers(fields, list,
                        {{"sliding_attention", LayerType::sliding},
                         {"compressed_sparse_attention", light},
                         {"heavily_compressed_attention", heavy}});
  }
  if (const Field list = fields.find({"compress_ratios"})) {
    return first_layers(fields, list, {{"0", LayerType::sliding}, {"4", light}, {"128", heavy}});
  }
  if (!fields.is_type({"deepseek_v4"})) fields.require({"layer_types", "compress_ratios"});
  return each_layer(fields, [](Index i) { return i > 2 && i % 2 == 1 ? light : heavy; });
}

LayerTypes top_blocks_types(const Fields& fields) {
  if (fields.find({"layer_types"})) return read_layer_types(fields);
  const Field older = fields.find({"sparse_attention_config"});
  if (const Field list = older.member("sparse_attention_freq")) {
    return first_layers(fields, list, {{"0", LayerType::full}, {"1", LayerType::indexed}});
  }
  if (older || !fields.is_type({"minimax_m3_vl_text"})) {
    (older ? older : fields.require({"index_topk_blocks"}))
        .refuse("but neither layer_types nor sparse_attention_freq says which layers are sparse");
  }
  return each_layer(fields, [](Index) { return LayerType::full; });
}

/// The layers of a config without `layer_types`, before the full ones get their indexers.
LayerTypes usual_types(const Fields& fields) {
  const auto last_of = [&](Index period, LayerType others) {
    return each_layer(fields,
                      [&](Index i) { return (i + 1) % period == 0 ? LayerType::full : others; });
  };
  if (fields.is_type({"kolibri1_1"})) return last_of(5, LayerType::sliding);
  if (fields.is_type({"glm5_next_text"})) return last_of(4, LayerType::recurrent);
  if (fields.is_type({"qwen4_text", "qwen4_moe_text", "qwen4_exp_text"})) {
    return last_of(fields.find({"full_attention_interval"}).count_or(4), LayerType::recurrent);
  }
  if (fields.is_type({"dots3_note_text"})) {
    const bool windows = fields.find({"use_sliding_window"}).flag_or(true);
    return each_layer(fields, [&](Index i) {
      return windows && i >= 2 && i % 4 != 1 ? LayerType::sliding : LayerType::full;
    });
  }
  return read_layer_types(fields);
}

/// Older configs call a layer with an indexer full.
LayerTypes indexed_types(const Fields& fields) {
  const bool pools = sparse_style(fields) == SparseStyle::top_pools;
  const Field cause = fields.require({pools ? "indexer_budget" : "index_topk"});
  const bool listed = static_cast<bool>(fields.find({"layer_types"}));
  LayerTypes types = listed ? read_layer_types(fields) : usual_types(fields);
  if (types.empty()) cause.refuse("that needs num_hidden_layers");
  if (fields.is_type({"dots3_note_text"})) {
    const Field use = fields.find({"use_dsa"});
    if (!use && listed && fields.mentions({"per_layer_config", "use_dsa"})) return types;
    if (!use.flag_or(true)) {
      std::ranges::replace(types, LayerType::indexed, LayerType::full);
      return types;
    }
  }
  const bool is_sparse_family =
      fields.type().starts_with("qwen4") || config_defaults(fields.type()).contains("index_topk");
  if (is_sparse_family || std::ranges::count(types, LayerType::indexed) == 0) {
    std::ranges::replace(types, LayerType::full, LayerType::indexed);
  }
  if (std::ranges::count(types, LayerType::indexed) == 0) {
    cause.refuse("but no layer_types says which layers are sparse");
  }
  if (std::ranges::count(types, LayerType::hybrid) > 0) {
    cause.refuse("the tuner does not know whether that holds for hybrid layers");
  }
  return types;
}

}  // namespace

std::vector<LayerType> read_sparse_types(const Fields& fields) {
  const SparseStyle style = sparse_style(fields);
  if (style == SparseStyle::none) return read_layer_types(fields);
  if (style == SparseStyle::compressed) return compressed_types(fields);
  return style == SparseStyle::top_blocks ? top_blocks_types(fields) : indexed_types(fields);
}

}  // namespace kvattn::bench
