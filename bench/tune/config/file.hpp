// Reads a config.json as editors and Python write it.
#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace kvattn::bench {

/// Throws ArgumentError if the file cannot be read, or is far too large for a config.
std::string read_config_text(const std::string& path);

/// Takes a byte order mark and comments. Python's bare Infinity and NaN become strings. Throws
/// ArgumentError unless the text is a JSON object.
nlohmann::json parse_config_text(const std::string& text);

}  // namespace kvattn::bench
