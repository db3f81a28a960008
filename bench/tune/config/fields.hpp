// Looks up the fields of a config's text model by any of their spellings, and checks their values.
#pragma once

#include <nlohmann/json.hpp>

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tune/config/model_config.hpp"

namespace kvattn::bench {

/// The spellings of one field. The first that is set wins.
using Names = std::initializer_list<const char*>;

/// A value in a config, with the name that errors give it. Each accessor throws UnknownModel if the
/// value is not of its type.
class Field {
 public:
  Field() = default;
  Field(std::string name, const nlohmann::json& value) : name_(std::move(name)), value_(&value) {}

  /// False if it is missing or null.
  explicit operator bool() const { return value_ != nullptr && !value_->is_null(); }
  const std::string& name() const { return name_; }
  const nlohmann::json& value() const { return *value_; }

  Index count(Index least = 1, Index most = Index{1} << 20) const;
  Index count_or(Index fallback, Index least = 1) const { return *this ? count(least) : fallback; }
  /// A number of tokens, or 0 for no limit, which configs spell as null, 0, -1 or Infinity.
  Index limit() const;
  bool flag_or(bool fallback) const;
  const std::string& text() const;
  /// The entries of a list, which has at most `most_layers`.
  std::vector<Field> items() const;
  /// A member of an object. It is unset if the object is.
  Field member(const std::string& key) const;
  std::vector<std::string> keys() const;

  /// Throws UnknownModel: "<name> is <value>; <reason>".
  [[noreturn]] void refuse(const std::string& reason) const;

 private:
  std::string name_;
  const nlohmann::json* value_ = nullptr;
};

/// The fields of the text model, and behind them the defaults of its type. It refers to the config,
/// which must outlive it.
class Fields {
 public:
  explicit Fields(const nlohmann::json& root);

  /// The `model_type`, or "".
  const std::string& type() const { return type_; }
  bool is_type(Names types) const;

  /// A field that is given as null is unset, and does not take its default.
  Field find(Names names) const { return find(names, true); }
  Field find_given(Names names) const { return find(names, false); }
  /// Throws UnknownModel if it is unset. `why` ends that message, and says what needs the field.
  Field require(Names names, const std::string& why = "") const;
  /// Whether the config has the field, if only as null.
  bool mentions(Names names) const;
  /// Whether `find` finds it among the whole model's fields.
  bool has(Names names) const;
  /// All that the config or its defaults set.
  std::vector<Field> all_set() const;
  bool has_defaults() const { return !defaults_->empty(); }

  /// The fields as one layer has them: under its entry in `per_layer_config`, and with its entry of
  /// any list that has one for each layer.
  Fields of_layer(Index layer, Index layers) const;
  Index layer() const { return layer_; }

 private:
  Field find(Names names, bool with_defaults) const;
  Field for_this_layer(const Field& field) const;

  std::vector<Field> objects_;  // earlier ones override later ones
  std::shared_ptr<const nlohmann::json> defaults_;
  std::string type_;
  Index layer_ = 0;
  Index layers_ = 0;  // 0 unless these are the fields of one layer
};

}  // namespace kvattn::bench
