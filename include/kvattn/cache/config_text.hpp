// A `CacheConfig` from and to text.
#pragma once

#include <kvattn/cache/config.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// What may surround a name or a value.
inline constexpr std::string_view padding = " \t\"'";

inline void parse_value(std::string_view text, std::optional<Precision>& to) {
  to = parse_precision(text);
}
inline void parse_value(std::string_view text, std::optional<Index>& to) { to = parse_group(text); }
inline void parse_value(std::string_view text, std::optional<Layout>& to) {
  to = parse_layout(text);
}

inline void parse_value(std::string_view text, std::optional<bool>& to) {
  to = text == "true" || text == "yes" || text == "on" || text == "1";
  if (*to || text == "false" || text == "no" || text == "off" || text == "0") return;
  fail({"the value ", in_quotes(text), " must be true or false"});
}

inline std::string value_text(bool flag) { return flag ? "true" : "false"; }
inline std::string value_text(Precision precision) { return format_info({precision}).name; }
inline std::string value_text(Index group) { return group_text(group); }
inline std::string value_text(const Layout& layout) { return to_text(layout); }

/// Removes and returns the first `name=value` of a comma-separated list. A comma before a digit
/// belongs to the value, as in the order 0,2,1,3.
inline std::string_view take_setting(std::string_view& list) {
  const std::string_view whole = list;
  std::size_t size = take_until(list, ",").size();
  while (parse_count(trimmed(list, padding).substr(0, 1)) >= 0) {
    size += 1 + take_until(list, ",").size();
  }
  return trimmed(whole.substr(0, size), padding);
}

inline void apply_setting(CacheConfig& config, std::string_view setting) {
  if (setting.find('=') == std::string_view::npos) {
    fail({"the setting ", in_quotes(setting), " is not name=value, as in kv_cache_precision=u8"});
  }
  const std::string_view name = trimmed(take_until(setting, "="), padding);
  std::string known;
  bool found = false;
  for_settings(config, [&](const char* field_name, auto& field) {
    known.append(known.empty() ? "" : ", ").append(field_name);
    if (name != field_name) return;
    const auto earlier = field;
    parse_value(trimmed(setting, padding), field);
    if (earlier && earlier != field) {
      fail({field_name, " is set to ", value_text(*earlier), " and to ", value_text(*field),
            "; keep one"});
    }
    found = true;
  });
  if (!found) fail({"there is no setting ", in_quotes(name), "; the settings are ", known});
}

inline CacheConfig parse_config(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  if (text.find('\0') != std::string_view::npos) {
    fail({"the configuration holds zero bytes; it must be text in UTF-8, not UTF-16"});
  }
  const std::string plain = lower_without(text, "");
  CacheConfig config;
  for (std::string_view lines = plain; !lines.empty();) {
    std::string_view commented = take_until(lines, "\r\n");
    for (std::string_view line = take_until(commented, "#"); !line.empty();) {
      for (std::string_view list = take_until(line, ";"); !list.empty();) {
        const std::string_view setting = take_setting(list);
        if (!setting.empty()) apply_setting(config, setting);
      }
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
