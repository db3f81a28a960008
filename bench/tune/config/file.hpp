// Reads a config.json as editors and Python write it.
#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace kvattn::bench {

/// Throws ArgumentError if the file cannot be read, or is far too large for a config.
std::string read_config_text(const std::string& path);

/// Takes UTF-8, UTF-16 and UTF-32, comments, trailing commas, and Python's Infinity and NaN. Throws
/// ArgumentError unless the text is a JSON object.
nlohmann::json parse_config_text(const std::string& text);

}  // namespace kvattn::bench
