#include "tune/config/model_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>

#include "common/machine.hpp"
#include "tune/config/file.hpp"
#include "tune/config/layer_types.hpp"
#include "tune/config/state_size.hpp"
#include "tune/config/unknown_fields.hpp"

namespace kvattn::bench {
namespace {

constexpr Names kv_head_names = {"num_key_value_heads_per_layer",
                                 "decoder_num_key_value_heads",
                                 "num_key_value_heads",
                                 "num_kv_heads",
                                 "n_kv_heads",
                                 "n_head_kv",
                                 "kv_n_heads",
                                 "multi_query_group_num",
                                 "num_attention_groups",
                                 "num_query_groups"};

Index query_heads(const Fields& fields) {
  return fields
      .require({"num_attention_heads_per_layer", "decoder_attention_heads",
                "decoder_num_attention_heads", "num_decoder_attention_heads", "num_attention_heads",
                "n_head", "n_heads", "num_heads", "attention_heads"})
      .count();
}

Index kv_heads(const Fields& fields, Index query_heads) {
  // Falcon's older decoder has one KV head if it is multi-query, whatever num_kv_heads says.
  const bool counted = fields.find({"new_decoder_architecture"}).flag_or(false) ||
                       fields.find({"n_head_kv", "num_key_value_heads"});
  if (fields.find({"multi_query"}).flag_or(false) && !counted) return 1;
  if (!fields.find({"multi_query_attention"}).flag_or(true)) return query_heads;
  return fields.find(kv_head_names).count_or(query_heads);
}

Index head_dim(const Fields& fields, Index query_heads) {
  // Zamba attends over the hidden state joined to the embedding, which its kv_channels ignores.
  const bool doubled = fields.is_type({"zamba", "zamba2"});
  const Field dim =
      fields.find({"attention_head_dim", "head_dim", "kv_channels", "d_kv", "d_head", "dim_head"});
  const bool ignored =
      (doubled && dim.name() == "kv_channels") || fields.is_type({"deepseek_ocr2_text"});
  if (dim && !ignored) return dim.count();
  const Field own = fields.find({"attention_hidden_size"});
  const Field field =
      own ? own : fields.require({"hidden_size", "n_embd", "n_embed", "d_model", "embed_dim"});
  const Index width = field.count() * (doubled && !own ? 2 : 1);
  if (width % query_heads != 0) {
    field.refuse(
        fmt::format("that is no multiple of its {} heads, and there is no head_dim", query_heads));
  }
  return width / query_heads;
}

/// What the fields say of every layer, apart from its window.
Attention common_attention(const Fields& fields) {
  const Index heads = query_heads(fields);
  const Field use_mla = fields.find({"use_mla"});
  if (use_mla.flag_or(static_cast<bool>(fields.find({"kv_lora_rank"})))) {
    const Index rank = fields.require({"kv_lora_rank"}).count();
    const Index rope = fields.require({"qk_rope_head_dim"}).count(0);
    return {.query_heads = heads, .shape = {1, rank + rope, rank}, .latent = true};
  }
  const Field split = fields.find_given({"qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim"});
  if (split && !use_mla && split.value() != 0) split.refuse("that needs a kv_lora_rank");
  const Index dim = head_dim(fields, heads);
  return {heads, {kv_heads(fields, heads), dim, fields.find({"v_head_dim"}).count_or(dim)}};
}

void set_head_dim(Shape& shape, const Field& dim, const Fields& fields) {
  shape.key_dim = dim.count_or(shape.key_dim);
  if (dim && !fields.find({"v_head_dim"})) shape.value_dim = shape.key_dim;
}

void apply_sliding_fields(Attention& attention, const Fields& fields) {
  if (!fields.find({"use_sliding_window"}).flag_or(true)) return;
  if (!fields.mentions(window_names)) fields.require(window_names);
  attention.window = fields.find(window_names).limit();
  attention.query_heads = fields.find({"swa_num_attention_heads", "num_sliding_attention_heads"})
                              .count_or(attention.query_heads);
  if (attention.latent) return;
  Shape& shape = attention.shape;
  const Index factor = fields.is_type({"mimo_v2_flash"}) ? 2 : 1;
  shape.heads = fields.find({"swa_num_key_value_heads"}).count_or(factor * shape.heads);
  set_head_dim(shape, fields.find({"swa_head_dim"}), fields);
  shape.value_dim = fields.find({"swa_v_head_dim"}).count_or(shape.value_dim);
}

/// Gemma 4's fields, which a `per_layer_config` replaces. With `attention_k_eq_v`, keys and values
/// come from one projection, but are normalized apart, so both are stored.
void apply_global_fields(Shape& shape, const Fields& fields) {
  if (fields.find({"per_layer_config"})) return;
  set_head_dim(shape, fields.find({"global_head_dim"}), fields);
  if (fields.find({"attention_k_eq_v"}).flag_or(true)) {
    shape.heads = fields.find({"num_global_key_value_heads"}).count_or(shape.heads);
  }
}

/// `own` is the attention of a layer's entry in `block_configs`.
void apply_block_fields(Attention& attention, const Field& own) {
  attention.shape.heads = own.member("num_key_value_heads").count_or(attention.shape.heads);
  if (const Field group = own.member("n_heads_in_group")) {
    if (attention.query_heads % group.count() != 0) {
      group.refuse(fmt::format("it must divide the {} query heads", attention.query_heads));
    }
    attention.shape.heads = attention.query_heads / group.count();
  }
  if (const Field window = own.member("window_length")) attention.window = window.limit();
}

/// `fields` are those of one layer.
Attention layer_attention(const Fields& fields, LayerType type) {
  Attention attention = common_attention(fields);
  if (type == LayerType::full || type == LayerType::hybrid) {
    apply_global_fields(attention.shape, fields);
  }
  if (type == LayerType::sliding || type == LayerType::hybrid_sliding) {
    apply_sliding_fields(attention, fields);
  }
  if (type == LayerType::chunked) {
    attention.window = fields.require({"attention_chunk_size"}).limit();
    attention.chunked = attention.window > 0;
  }
  apply_block_fields(attention, fields.find({"block_configs"}).member("attention"));
  return attention;
}

void check_layer_keys(const Field& overrides, Index layers) {
  for (const std::string& key : overrides.keys()) {
    Index layer = -1;
    const char* const end = key.data() + key.size();
    if (std::from_chars(key.data(), end, layer).ptr != end || layer < 0 || layer >= layers) {
      overrides.refuse(fmt::format("'{}' is none of the {}", key, plural(layers, "layer")));
    }
  }
}

void add_layers(Model& model, const Fields& fields, const std::vector<LayerType>& types) {
  const Index layers = std::ssize(types);
  const Field shared = fields.find({"num_kv_shared_layers"});
  const Index first_sharing = layers - (shared ? shared.count(0, layers) : 0);
  std::map<Index, Index> owners;  // by kind: the last layer with keys of its own
  for (Index i = 0; i < layers; ++i) {
    const LayerType type = types[detail::to_size(i)];
    if (type == LayerType::none || type == LayerType::cross) continue;
    Layer& layer = model.layers.emplace_back();
    layer.has_state = type == LayerType::recurrent || type == LayerType::hybrid ||
                      type == LayerType::hybrid_sliding;
    if (type == LayerType::recurrent) continue;
    const Index own = i < first_sharing ? 1 : 0;
    layer.kind = model.add({layer_attention(fields.of_layer(i, layers), type), own, 1 - own});
    if (own > 0) {
      owners[layer.kind] = std::ssize(model.layers) - 1;
    } else {
      layer.owner = owners[layer.kind];
    }
  }
  model.omitted_layers = layers - std::ssize(model.layers);
  model.state_values = recurrent_state_values(fields);
  if (model.kinds.empty()) throw UnknownModel("none of its layers attends, so it has no KV cache");
  if (std::ranges::count(model.kinds, 0, &LayerKind::layers) > 0) {
    shared.refuse("some of those layers have no earlier one of their kind to share with");
  }
  const Index without =
      std::ranges::count(types, LayerType::none) + std::ranges::count(types, LayerType::recurrent);
  if (without > 0) {
    model.notes.push_back(
        fmt::format("No attention, and so no KV cache, in {} of the {} layers.", without, layers));
  }
}

}  // namespace

Model parse_model_config(const std::string& text) {
  const nlohmann::json root = parse_config_text(text);
  const Fields fields(root);
  refuse_unknown_fields(fields);
  const std::vector<LayerType> types = read_layer_types(fields);
  check_layer_keys(fields.find({"per_layer_config"}), std::ssize(types));

  Model model{.name = fields.type().empty() ? "config.json" : fields.type()};
  model.layers_known = !types.empty();
  if (model.layers_known) {
    add_layers(model, fields, types);
  } else {
    model.add({layer_attention(fields, default_layer_type(fields))});
  }
  if (Field("", root).member("is_encoder_decoder").flag_or(false) ||
      fields.find({"is_encoder_decoder"}).flag_or(false) ||
      fields.find({"add_cross_attention"}).flag_or(false) ||
      fields.find({"cross_attention_layers", "cross_layer_interval"})) {
    model.notes.emplace_back("Cross-attention is left out, as its input sets its length.");
  }
  if (!fields.has_defaults() && !fields.mentions(kv_head_names) &&
      !fields.mentions({"multi_query", "multi_query_attention", "kv_lora_rank", "block_configs"})) {
    model.notes.emplace_back(
        "The config names no KV heads and no known family, so each query head has its own.");
  }
  const Index limit =
      fields.find({"max_target_positions", "max_position_embeddings", "n_positions"}).limit();
  if (limit > 0) model.context = std::min(model.context, limit);
  return model;
}

Model read_model_config(const std::string& path) {
  std::error_code ignored;
  const std::string name = std::filesystem::is_directory(path_of(path), ignored)
                               ? path + (path.ends_with('/') ? "" : "/") + "config.json"
                               : path;
  try {
    return parse_model_config(read_config_text(name));
  } catch (const UnknownModel& error) {
    throw UnknownModel(fmt::format("{}: {}", name, error.what()));
  } catch (const ArgumentError& error) {
    throw ArgumentError(fmt::format("{}: {}", name, error.what()));
  }
}

}  // namespace kvattn::bench
