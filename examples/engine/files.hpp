// Reads whole files, with errors that name them.
#pragma once

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>

namespace engine {

using Path = std::filesystem::path;
using Json = nlohmann::json;

template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw std::runtime_error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

inline std::string read_file(const Path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || is_directory(path)) fail("cannot read {}", path.string());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

/// Returns `read()`, and puts the name of the file, or of the setting, before any error.
template <class Read>
auto reading(const std::string& name, Read read) {
  try {
    return read();
  } catch (const std::exception& error) {
    fail("{}: {}", name, error.what());
  }
}

}  // namespace engine
