// The documented properties of each precision. Tests take them from here and never from a format's
// traits, so that they catch a mistake in the traits.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/precision.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct StatedFormat {
  Precision precision;
  int bits;
  float largest;
  float relative = 0;  // rounding moves a float by at most this share of its magnitude,
  float absolute = 0;  // or by this much, if that is more
  /// Integer formats only: the steps across a group's range, or up to its largest magnitude.
  float steps = 0;
  bool offset = false;
  bool compact = false;  // all of the above holds for rotated heads, between the exact tokens

  bool scaled() const { return steps > 0; }
};

inline constexpr StatedFormat stated_formats[] = {
    {Precision::f32, 32, 0x1.fffffep127F},
    {Precision::f16, 16, 65504, 0x1p-11F, 0x1p-25F},
    {Precision::bf16, 16, 0x1.fep127F, 0x1p-8F},
    {Precision::u8, 8, 65504, 0, 0, 255, true},
    {Precision::s8, 8, 65504, 0, 0, 127},
    {Precision::u4, 4, 65504, 0, 0, 15, true},
    {Precision::s4, 4, 65504, 0, 0, 8},
    {Precision::compact4, 4, 65504, 0, 0, 15, true, true},
    {Precision::compact3, 3, 65504, 0, 0, 7, true, true},
};

inline const StatedFormat& stated(Precision precision) {
  for (const StatedFormat& format : stated_formats) {
    if (format.precision == precision) return format;
  }
  fail({"precision ", static_cast<int>(precision), " has no row in testing/stated.hpp"});
}

}  // namespace kvattn::detail::inline KVATTN_ABI
