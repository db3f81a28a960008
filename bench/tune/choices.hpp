// Formats and layouts as the user types them, and as C++ spells them.
#pragma once

#include <string>
#include <vector>

#include "tune/settings.hpp"

namespace kvattn::bench {

/// Each item is "u8", "u8:64" or "u8:head", or two of those with a slash for keys and values. A
/// group that is left out fits the shape. Throws ArgumentError.
std::vector<FormatPair> parse_formats(const std::vector<std::string>& items, const Shape& shape);

/// Each item holds any number of "all", "tiled", "0,2,3,1" or "0231". Throws ArgumentError.
std::vector<Layout> parse_layouts(const std::vector<std::string>& items);

/// "u8:32", or "u8:32/u4:32" if keys and values differ.
std::string format_name(const CacheChoice& choice);

/// The `using` lines for an engine, whose names start with `prefix`.
std::string to_code(const CacheChoice& choice, const std::string& prefix = "");

/// The same for `CacheConfig::parse`.
std::string to_config_text(const CacheChoice& choice);

}  // namespace kvattn::bench
