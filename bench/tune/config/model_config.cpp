#include "tune/config/model_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "common/machine.hpp"
#include "tune/config/file.hpp"
#include "tune/config/layer_attention.hpp"
#include "tune/config/layers.hpp"
#include "tune/config/sparse_types.hpp"
#include "tune/config/unknown_fields.hpp"

namespace kvattn::bench {
namespace {

void check_layer_keys(const Field& overrides, Index layers) {
  for (const std::string& key : overrides.keys()) {
    Index layer = -1;
    const char* const end = key.data() + key.size();
    if (std::from_chars(key.data(), end, layer).ptr != end || layer < 0 || layer >= layers) {
      overrides.refuse(fmt::format("'{}' is none of the {}", key, plural(layers, "layer")));
    }
  }
}

}  // namespace

Model parse_model_config(const std::string& text) {
  const nlohmann::json root = parse_config_text(text);
  const Fields fields(root);
  refuse_unknown_fields(fields);
  const std::vector<LayerType> types = read_sparse_types(fields);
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
