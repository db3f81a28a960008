#include "tune/config/fields.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "tune/config/defaults.hpp"

namespace kvattn::bench {

Index Field::count(Index least, Index most) const {
  const double number = value_->is_number() ? value_->get<double>() : -1;
  if (number < static_cast<double>(least) || number > static_cast<double>(most) ||
      number != std::floor(number)) {
    refuse(fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return static_cast<Index>(number);
}

Index Field::limit() const {
  if (!*this || *value_ == -1) return 0;
  const nlohmann::json& word = value_->contains("__float__") ? value_->at("__float__") : *value_;
  return word == "Infinity" || word == std::numeric_limits<double>::infinity()
             ? 0
             : count(0, Index{1} << 50);
}

bool Field::flag_or(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

const std::string& Field::text() const {
  if (!value_->is_string()) refuse("it must be a string");
  return value_->get_ref<const std::string&>();
}

std::vector<Field> Field::items() const {
  if (!value_->is_array() || std::ssize(*value_) > most_layers) {
    refuse(fmt::format("it must be a list of at most {} entries", most_layers));
  }
  std::vector<Field> all;
  for (const nlohmann::json& item : *value_) {
    all.emplace_back(fmt::format("{}[{}]", name_, all.size()), item);
  }
  return all;
}

Field Field::member(const std::string& key) const {
  if (!*this) return {};
  if (!value_->is_object()) refuse("it must be an object");
  if (!value_->contains(key)) return {};
  return {name_.empty() ? key : name_ + "." + key, value_->at(key)};
}

std::vector<std::string> Field::keys() const {
  if (!*this) return {};
  if (!value_->is_object()) refuse("it must be an object");
  std::vector<std::string> all;
  for (const auto& item : value_->items()) all.push_back(item.key());
  return all;
}

void Field::refuse(const std::string& reason) const {
  constexpr std::size_t longest = 60;
  std::string shown =
      value_->is_number_float()
          ? fmt::format("{}", value_->get<double>())  // JSON has no NaN
          : value_->dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  if (shown.size() > longest) shown = shown.substr(0, longest) + "...";
  throw UnknownModel(fmt::format("{} is {}; {}", name_, shown, reason));
}

Fields::Fields(const nlohmann::json& root) {
  const nlohmann::json* model = &root;
  const auto enter = [&](const char* name) {
    if (model->contains(name) && model->at(name).is_object()) model = &model->at(name);
    if (model->contains("model_type") && model->at("model_type").is_string()) {
      type_ = model->at("model_type").get<std::string>();
    }
  };
  enter("");
  for (const char* name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    enter(name);
  }
  if (Field("", *model).member("is_encoder_decoder").flag_or(false)) {
    for (const char* name : {"decoder", "decoder_config"}) enter(name);
  }
  const Field object("", *model);
  if (const Field attention = object.member("attn_config")) objects_.push_back(attention);
  objects_.push_back(object);
  // A text model that names no type has the usual one, as do its fields at the top of the config.
  if (model != &root || mentions({"num_attention_heads"})) type_ = text_model_type(type_);
  defaults_ = std::make_shared<nlohmann::json>(config_defaults(type_));
}

bool Fields::is_type(Names types) const { return std::ranges::count(types, type_) > 0; }

Field Fields::find(Names names, bool with_defaults) const {
  std::set<std::string> nulled;
  std::vector<Field> objects = objects_;
  if (with_defaults) objects.emplace_back("", *defaults_);
  for (const Field& object : objects) {
    for (const char* name : names) {
      if (object.value().contains(name) && !nulled.contains(name)) {
        if (const Field field = object.member(name)) return for_this_layer(field);
        nulled.insert(name);
      } else if (std::string_view(name).find("decoder") != std::string_view::npos &&
                 defaults_->contains(name) && !nulled.contains(name)) {
        break;  // in this family, the later spellings are the encoder's
      }
    }
  }
  return {};
}

Field Fields::for_this_layer(const Field& field) const {
  if (layers_ == 0 || !field.value().is_array()) return field;
  if (std::ssize(field.value()) != layers_) {
    field.refuse(fmt::format("a list must have an entry for each of the {} layers", layers_));
  }
  return {fmt::format("{}[{}]", field.name(), layer_), field.value().at(detail::to_size(layer_))};
}

Field Fields::require(Names names, const std::string& why) const {
  if (Field field = find(names)) return field;
  throw UnknownModel(fmt::format("it has {} {}{}{}", names.size() == 1 ? "no" : "none of",
                                 fmt::join(names.begin(), names.end(), ", "),
                                 why.empty() ? "" : "; ", why));
}

bool Fields::mentions(Names names) const {
  for (const Field& object : objects_) {
    for (const char* name : names) {
      if (object.value().contains(name)) return true;
    }
  }
  return false;
}

bool Fields::has(Names names) const {
  Fields whole = *this;
  whole.layers_ = 0;
  return static_cast<bool>(whole.find(names));
}

std::vector<Field> Fields::all_set() const {
  std::vector<Field> all;
  for (const Field& object : objects_) {
    for (const std::string& key : object.keys()) {
      if (const Field field = object.member(key)) all.push_back(field);
    }
  }
  for (const auto& usual : defaults_->items()) {
    if (!mentions({usual.key().c_str()})) all.emplace_back(usual.key(), usual.value());
  }
  return all;
}

Fields Fields::of_layer(Index layer, Index layers) const {
  Fields result = *this;
  result.layer_ = layer;
  result.layers_ = layers;
  const Field overrides = find({"per_layer_config"});
  // Transformers pads the keys with zeros, so that they sort.
  for (int digits = 1; digits <= 5; ++digits) {
    if (const Field own = overrides.member(fmt::format("{:0{}}", layer, digits))) {
      result.objects_.insert(result.objects_.begin(), own);
      break;
    }
  }
  return result;
}

}  // namespace kvattn::bench
