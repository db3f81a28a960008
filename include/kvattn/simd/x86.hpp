// What AVX2 and AVX-512 share. generic.hpp says what each operation means.
#pragma once

#include <kvattn/simd/batch.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

KVATTN_INLINE Floats nearest(Floats x) { return xsimd::nearbyint(x); }

// The running sums of dot products are added in assembly. Given intrinsics, g++ regroups a chain of
// additions into a tree and keeps each sum in two types, and so runs out of registers.

// Returns `sum` after a VNNI instruction, whose operands are in registers of that `kind`.
#define KVATTN_ADD_PRODUCTS(instruction, kind, sum, a, b)            \
  Ints::register_type native = (sum);                                \
  asm(instruction " {%2, %1, %0|%0, %1, %2}"                         \
      : "+" kind(native)                                             \
      : kind(Ints::register_type(a)), kind(Ints::register_type(b))); \
  return native

/// Keeps a vector that was loaded in a register, where g++ would load it again for each use.
KVATTN_INLINE Ints held(Ints x) {
  Ints::register_type native = x;
  asm("" : "+v"(native));
  return native;
}

KVATTN_INLINE Ints add_words(Ints sum, Ints x) {
  Ints::register_type native = sum;
  asm("vpaddw {%1, %0, %0|%0, %0, %1}" : "+v"(native) : "v"(Ints::register_type(x)));
  return native;
}

KVATTN_INLINE Ints add_lanes(Ints sum, Ints x) {
  Ints::register_type native = sum;
  asm("vpaddd {%1, %0, %0|%0, %0, %1}" : "+v"(native) : "v"(Ints::register_type(x)));
  return native;
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
