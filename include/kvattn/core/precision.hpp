// The kinds of number that rows and stores hold.
#pragma once

#include <kvattn/core/index.hpp>

namespace kvattn {

/// How one value is encoded. Rows hold the first three; a store holds any.
enum class Precision { f32, f16, bf16, u8, s8, u4, s4 };

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

struct PrecisionTraits {
  const char* name;
  Index bits;
  bool scaled;  // integer codes, with a scale for each group
  bool offset;  // and an offset too

  /// A cell is the unit that layouts place: one value, or a byte of two 4-bit codes.
  constexpr Index cell_bytes() const { return bits < 8 ? 1 : bits / 8; }
  constexpr Index per_cell() const { return bits < 8 ? 2 : 1; }
  /// The code that stands for the middle of a group's range.
  constexpr int centre() const { return 1 << (bits - 1); }
};

inline constexpr PrecisionTraits precision_table[] = {
    {"f32", 32, false, false}, {"f16", 16, false, false}, {"bf16", 16, false, false},
    {"u8", 8, true, true},     {"s8", 8, true, false},    {"u4", 4, true, true},
    {"s4", 4, true, false}};

KVATTN_INLINE constexpr PrecisionTraits traits(Precision precision) {
  return precision_table[static_cast<int>(precision)];
}

}  // namespace kvattn::detail::inline KVATTN_ABI
