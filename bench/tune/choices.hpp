// Formats and layouts as the user types them, and as C++ spells them.
#pragma once

#include <string>
#include <vector>

#include "tune/settings.hpp"

namespace kvattn::bench {

/// The item is "u8", "u8:64" or "u8:head", or two of those with a slash for keys and values. A
/// precision alone is a configuration's hint, but MLA and index keys get just what is named. A
/// group that is left out fits the shape. Throws ArgumentError.
FormatPair parse_format_pair(const std::string& item, const Attention& attention);

/// Each item holds any number of "all", "tiled", "0,2,3,1" or "0231". The result has those that the
/// attention can use, with `default_layout` first. Throws ArgumentError.
std::vector<Layout> parse_layouts(const std::vector<std::string>& items,
                                  const Attention& attention);

/// The caller's own arrays cannot hold by-channel keys, so these give way as a hint's do.
FormatPair in_packed_arrays(FormatPair formats);

/// `Tiled`, or `Order<0, 2, 1, 3>` for MLA and where single keys are selected.
Layout default_layout(const Attention& attention);

/// As `Prefetch` and KVATTN_PREFETCH spell it.
const char* prefetch_name(Prefetch choice);

/// "u8:32", or "u8:32/u4:32" if keys and values differ.
std::string format_name(const FormatPair& formats);
std::string format_name(const CacheChoice& choice);

/// Its type.
std::string to_code(const StoreChoice& store);

/// The `using` lines for an engine, whose names start with `prefix`. Packed values that are shared
/// with the keys have no type, and get a comment.
std::string to_code(const CacheChoice& choice, const std::string& prefix = "");

/// The same for `CacheConfig::parse`.
std::string to_config_text(const CacheChoice& choice);

}  // namespace kvattn::bench
