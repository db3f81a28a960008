// The instruction set that this file's flags select.
#pragma once

#include <kvattn/core/compiler.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

/// The last row of the table whose vectors and macro the flags have.
inline constexpr const char* isa_name = [] {
#define KVATTN_ROW(name, architecture, base, flags, vectors, macro, ...) \
  {#name, KVATTN_BIT(KVATTN_ISA_##vectors) * KVATTN_BIT(macro)},
  constexpr struct {
    const char* name;
    int is_selected;
  } rows[] = {KVATTN_ISA_TABLE(KVATTN_ROW)};
#undef KVATTN_ROW
  static_assert(sizeof rows / sizeof rows[0] < 16, "KVATTN_JOIN must take a digit for each row");
  const char* last = nullptr;
  for (const auto& row : rows) last = row.is_selected == 1 ? row.name : last;
  return last;
}();

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
