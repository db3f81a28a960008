// Formats as text: "f16", "u8:32", "s4:head", "u4:channel".
#pragma once

#include <kvattn/core/text.hpp>
#include <kvattn/format/format.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Precision all_precisions[] = {Precision::f32, Precision::f16, Precision::bf16,
                                               Precision::u8,  Precision::s8,  Precision::u4,
                                               Precision::s4};

inline std::string group_text(Index group) {
  if (group == ByChannel) return "channel";
  return group == WholeHead ? "head" : join({group});
}

inline std::string to_text(Format format) {
  const char* const name = traits(format.precision).name;
  return traits(format.precision).scaled ? join({name, ":", group_text(format.group)}) : name;
}

/// From lower-case text, in our spelling or another common one. Throws ArgumentError.
inline Precision parse_precision(std::string_view text) {
  constexpr const char* spellings[] = {"fp32 float32 float",
                                       "fp16 float16 half",
                                       "bfloat16",
                                       "uint8",
                                       "i8 int8",
                                       "uint4",
                                       "i4 int4"};
  std::string known;
  for (const Precision precision : all_precisions) {
    if (text == traits(precision).name) return precision;
    for (std::string_view others = spellings[static_cast<int>(precision)]; !others.empty();) {
      if (text == take_until(others, " ")) return precision;
    }
    known.append(known.empty() ? "" : ", ").append(traits(precision).name);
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

/// The group size for a user who named none. Smaller groups would be mostly scales.
constexpr Index default_group(Precision precision, Index dim) {
  for (const Index group : {32, 16}) {
    if (traits(precision).scaled && dim % group == 0) return group;
  }
  return WholeHead;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
