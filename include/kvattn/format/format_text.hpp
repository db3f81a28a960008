// Formats as text: "f16", "u8:32", "s4:head", "u4:channel".
#pragma once

#include <kvattn/core/text.hpp>
#include <kvattn/format/format.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline std::string group_text(Index group) {
  if (group == ByChannel) return "channel";
  return group == WholeHead ? "head" : join({group});
}

inline std::string to_text(Format format) {
  const char* const name = format_info({format.precision}).name;
  return stated_group(format) ? join({name, ":", group_text(format.group)}) : name;
}

/// From lower-case text, in our spelling or another common one. Throws ArgumentError.
inline Precision parse_precision(std::string_view text) {
  if (text.starts_with("torch.")) text.remove_prefix(6);
  std::string known;
  for (const FormatInfo* const info : Formats::infos) {
    if (text == info->name) return info->precision;
    for (std::string_view aliases = info->aliases; !aliases.empty();) {
      if (text == take_until(aliases, " ")) return info->precision;
    }
    if (!info->by_channel()) known.append(known.empty() ? "" : ", ").append(info->name);
  }
  fail({"there is no precision ", in_quotes(text), "; the precisions are ", known});
}

inline Index parse_group(std::string_view text) {
  if (text == "head" || text == "wholehead") return WholeHead;
  if (text == "channel" || text == "bychannel" || text == "by_channel" || text == "by-channel") {
    return ByChannel;
  }
  const Index group = parse_count(text);
  if (group < 1) {
    fail({"the group size ", in_quotes(text), " must be a positive number, 'head' or 'channel'"});
  }
  return group;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
