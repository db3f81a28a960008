// Takes settings from JSON files, with errors that name them.
#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <initializer_list>
#include <type_traits>

#include "files.hpp"

namespace engine {

/// Returns `use(the file's object)`, and puts the file's name before any error.
template <class Use>
auto read_json(const Path& path, Use use) {
  const std::string text = read_file(path);
  return reading(path, [&] { return use(Json::parse(text)); });
}

/// A setting may be left out, or be null.
template <class T>
T setting(const Json& object, const char* name, T usual) {
  const auto found = object.find(name);
  if (found == object.end() || found->is_null()) return usual;
  return reading(name, [&] {
    T value = found->get<T>();
    if (!std::is_floating_point_v<T> && Json(value) != *found) {
      fail("{} is not a whole number in range", found->dump());
    }
    return value;
  });
}

/// Refuses a setting with any other value. The first one is the default.
inline void require(const Json& object, const char* name, std::initializer_list<Json> supported) {
  const Json value = setting(object, name, *supported.begin());
  if (std::ranges::count(supported, value) > 0) return;
  fail("{} is {}; this engine has only {}", name, value.dump(), supported.begin()->dump());
}

/// Refuses each of these settings, unless it is null or empty.
inline void require_unset(const Json& object, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const Json value = setting(object, name, Json());
    if (value.empty() || value == Json("")) continue;
    fail("{} is {}; this engine lacks that setting", name, value.dump());
  }
}

}  // namespace engine
