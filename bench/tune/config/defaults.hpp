// What Transformers assumes for the fields that a config leaves out, as nested ones often do.
#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace kvattn::bench {

/// An object, which is empty for an unknown `model_type`. Where a class has a pattern of layers in
/// its code, the object has the fields that spell that pattern.
nlohmann::json config_defaults(const std::string& type);

/// The type of the text model within a model of this type, or else the type itself.
std::string text_model_type(const std::string& type);

}  // namespace kvattn::bench
