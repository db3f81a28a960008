// A `CacheConfig` from and to text.
#pragma once

#include <kvattn/cache/config.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// What may surround a name or a value.
inline constexpr std::string_view padding = " \"'";

inline bool parse_flag(const char* name, std::string_view text) {
  if (text == "true" || text == "yes" || text == "on" || text == "1") return true;
  if (text == "false" || text == "no" || text == "off" || text == "0") return false;
  fail({name, " is ", in_quotes(text), "; it must be true or false"});
}

template <class T>
void parse_value(const char* name, std::string_view text, std::optional<T>& to) {
  if constexpr (std::same_as<T, Precision>) to = parse_precision(text);
  if constexpr (std::same_as<T, Index>) to = parse_group(text);
  if constexpr (std::same_as<T, Layout>) to = parse_layout(text);
  if constexpr (std::same_as<T, bool>) to = parse_flag(name, text);
}

inline std::string value_text(bool flag) { return flag ? "true" : "false"; }
inline std::string value_text(Precision precision) { return format_info({precision}).name; }
inline std::string value_text(Index group) { return group_text(group); }
inline std::string value_text(const Layout& layout) { return to_text(layout); }

/// In lower case, with plain spaces for the spaces and quotes that editors and web pages put in,
/// and for the braces of a JSON object.
inline std::string plain_text(std::string_view text) {
  // A byte order mark, two spaces that do not break, and four curly quotes.
  constexpr std::string_view blanks[] = {"\xef\xbb\xbf",
                                         "\xc2\xa0",
                                         "\xe2\x80\xaf",
                                         "\xe2\x80\x98",
                                         "\xe2\x80\x99",
                                         "\xe2\x80\x9c",
                                         "\xe2\x80\x9d",
                                         "\t",
                                         "{",
                                         "}",
                                         "`"};
  std::string plain;
  while (!text.empty()) {
    std::size_t blank = 0;
    for (const std::string_view each : blanks) blank += text.starts_with(each) ? each.size() : 0;
    plain += blank > 0 ? ' ' : text.front();
    text.remove_prefix(blank > 0 ? blank : 1);
  }
  return lower_without(plain, "");
}

/// Whether a text starts with that name, in which a dash may stand for an underscore.
inline bool starts_with_name(std::string_view text, std::string_view name) {
  if (text.size() < name.size()) return false;
  for (std::size_t i = 0; i < name.size(); ++i) {
    if ((text[i] == '-' ? '_' : text[i]) != name[i]) return false;
  }
  return true;
}

/// Removes and returns the first setting of a list. It ends before the next word that names a
/// setting, or at a comma; but one before a digit belongs to the value, as in the order 0,2,1,3.
inline std::string_view take_setting(std::string_view& list) {
  constexpr std::string_view before_name = " \"'-";  // with the dashes of a flag or a YAML list
  const std::string_view whole = list;
  std::size_t end = whole.find_first_not_of(before_name);
  if (end == std::string_view::npos) return list = {};
  const std::size_t first = end;
  for (std::size_t next = first; end < whole.size(); ++end) {
    const bool is_comma = whole[end] == ',';
    if (!is_comma && (whole[end] != ' ' || end < next)) continue;
    next = whole.find_first_not_of(before_name, end + 1);
    const std::string_view rest = next == std::string_view::npos ? "" : whole.substr(next);
    bool ends = is_comma && parse_count(rest.substr(0, 1)) < 0;
    const CacheConfig names;
    for_settings(names,
                 [&](const char* name, const auto&) { ends |= starts_with_name(rest, name); });
    if (ends) break;
  }
  list.remove_prefix(end < whole.size() ? end + 1 : end);
  return trimmed(whole.substr(first, end - first), padding);
}

inline void apply_setting(CacheConfig& config, std::string_view name, std::string_view value) {
  std::string known;
  bool found = false;
  for_settings(config, [&](const char* field_name, auto& field) {
    known.append(known.empty() ? "" : ", ").append(field_name);
    if (name.size() != std::string_view(field_name).size() || !starts_with_name(name, field_name)) {
      return;
    }
    const auto earlier = field;
    parse_value(field_name, value, field);
    if (earlier && earlier != field) {
      fail({field_name, " is set to ", value_text(*earlier), " and to ", value_text(*field),
            "; keep one"});
    }
    found = true;
  });
  if (!found) fail({"there is no setting ", in_quotes(name), "; the settings are ", known});
}

/// A precision without a name may only open a list, as "key_cache_precision=u8,u4" means no hint.
inline void apply_list(CacheConfig& config, std::string_view list) {
  for (bool is_first = true; !list.empty(); is_first = false) {
    std::string_view setting = take_setting(list);
    if (setting.empty()) continue;
    const char* const separators =
        setting.find_first_of("=:") == std::string_view::npos ? " " : "=:";
    if (setting.find_first_of(separators) != std::string_view::npos) {
      const std::string_view name = trimmed(take_until(setting, separators), padding);
      apply_setting(config, name, trimmed(setting, padding));
    } else if (is_first && setting.find("cache") == std::string_view::npos) {
      apply_setting(config, "kv_cache_precision", setting);
    } else {
      fail({"the setting ", in_quotes(setting), " is not name=value, as in kv_cache_precision=u8"});
    }
  }
}

inline CacheConfig parse_config(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    fail({"the configuration holds zero bytes; it must be text in UTF-8, not UTF-16"});
  }
  const std::string plain = plain_text(text);
  CacheConfig config;
  for (std::string_view lines = plain; !lines.empty();) {
    std::string_view commented = take_until(lines, "\r\n");
    for (std::string_view line = take_until(commented, "#"); !line.empty();) {
      apply_list(config, take_until(line, ";"));
    }
  }
  return config;
}

inline std::string config_text(const CacheConfig& config) {
  std::string text;
  for_settings(config, [&](const char* name, const auto& field) {
    if (field) text += join({text.empty() ? "" : "; ", name, "=", value_text(*field)});
  });
  return text;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

inline CacheConfig CacheConfig::parse(std::string_view text) {
  return detail::allocating([&] { return detail::parse_config(text); });
}

inline std::string CacheConfig::to_string() const {
  return detail::allocating([&] { return detail::config_text(*this); });
}

}  // namespace kvattn::inline KVATTN_ABI
