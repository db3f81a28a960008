// The vector operations that xsimd provides, for the instruction set that the flags select.
#pragma once

#include <kvattn/core/index.hpp>

// g++ 12 warns about its own AVX-512 headers, at the place where they were first included.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wshadow"
#include <xsimd/xsimd.hpp>
#pragma GCC diagnostic pop

namespace kvattn::detail::inline KVATTN_ABI::simd {

// Named outright, because xsimd's default choice varies between its versions.
#ifdef KVATTN_ISA_AVX512
using Arch = xsimd::avx512bw;
#else
using Arch = xsimd::fma3<xsimd::avx2>;
#endif

using Floats = xsimd::batch<float, Arch>;
using Ints = xsimd::batch<std::int32_t, Arch>;

inline constexpr Index lanes = Floats::size;

KVATTN_INLINE Floats splat(float x) { return Floats::broadcast(x); }
KVATTN_INLINE Ints splat(std::int32_t x) { return Ints::broadcast(x); }

KVATTN_INLINE Floats load_floats(const void* from) {
  return Floats::load_unaligned(static_cast<const float*>(from));
}
KVATTN_INLINE Ints load_ints(const void* from) {
  return Ints::load_unaligned(static_cast<const std::int32_t*>(from));
}
KVATTN_INLINE void store(void* to, Floats x) { x.store_unaligned(static_cast<float*>(to)); }
KVATTN_INLINE void store(void* to, Ints x) { x.store_unaligned(static_cast<std::int32_t*>(to)); }

KVATTN_INLINE Floats max(Floats a, Floats b) { return xsimd::max(a, b); }
KVATTN_INLINE Floats min(Floats a, Floats b) { return xsimd::min(a, b); }
KVATTN_INLINE Ints max(Ints a, Ints b) { return xsimd::max(a, b); }
KVATTN_INLINE Ints shift_left(Ints x, int n) { return x << n; }
KVATTN_INLINE Floats nearest(Floats x) { return xsimd::nearbyint(x); }
KVATTN_INLINE Floats to_floats(Ints x) { return xsimd::to_float(x); }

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
