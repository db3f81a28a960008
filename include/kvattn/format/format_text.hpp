// Formats as text: "f16", "u8:32", "s4:head".
#pragma once

#include <kvattn/format/format.hpp>

#include <string>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Precision all_precisions[] = {Precision::f32, Precision::f16, Precision::bf16,
                                               Precision::u8,  Precision::s8,  Precision::u4,
                                               Precision::s4};

inline std::string to_text(Format format) {
  std::string text = traits(format.precision).name;
  if (!traits(format.precision).scaled) return text;
  return text.append(":").append(format.group == WholeHead ? "head" : std::to_string(format.group));
}

/// The group size for a user who named none. Smaller groups would be mostly scales.
constexpr Index default_group(Precision precision, Index dim) {
  for (const Index group : {32, 16}) {
    if (traits(precision).scaled && dim % group == 0) return group;
  }
  return WholeHead;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
