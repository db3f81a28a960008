// The vector operations that xsimd provides, for the instruction set that the flags select.
#pragma once

#include <kvattn/core/index.hpp>
#include <kvattn/simd/byte_codes.hpp>
#include <kvattn/simd/intrinsics.hpp>

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wshadow"
#include <xsimd/xsimd.hpp>
#pragma GCC diagnostic pop

namespace kvattn::detail::inline KVATTN_ABI::simd {

// Named outright, because xsimd's default choice varies between its versions.
#if defined(KVATTN_ISA_AVX512)
using Arch = xsimd::avx512bw;
#elif defined(KVATTN_ISA_NEON)
using Arch = xsimd::neon64;
#else
using Arch = xsimd::fma3<xsimd::avx2>;
#endif

using Floats = xsimd::batch<float, Arch>;
using Ints = xsimd::batch<std::int32_t, Arch>;

inline constexpr Index lanes = Floats::size;
inline constexpr bool emulates_dots = false;

KVATTN_INLINE Floats splat(float x) { return Floats::broadcast(x); }
KVATTN_INLINE Ints splat(std::int32_t x) { return Ints::broadcast(x); }

KVATTN_INLINE Floats load_floats(const void* from) {
  return Floats::load_unaligned(static_cast<const float*>(from));
}
KVATTN_INLINE Ints load_ints(const void* from) {
  return Ints::load_unaligned(static_cast<const std::int32_t*>(from));
}
KVATTN_INLINE void store_floats(void* to, Floats x) { x.store_unaligned(static_cast<float*>(to)); }
KVATTN_INLINE void store_ints(void* to, Ints x) {
  x.store_unaligned(static_cast<std::int32_t*>(to));
}

KVATTN_INLINE Floats max(Floats a, Floats b) { return xsimd::max(a, b); }
KVATTN_INLINE Floats min(Floats a, Floats b) { return xsimd::min(a, b); }
KVATTN_INLINE Ints max(Ints a, Ints b) { return xsimd::max(a, b); }
KVATTN_INLINE Floats sqrt(Floats x) { return xsimd::sqrt(x); }
KVATTN_INLINE bool any_less(Floats a, Floats b) { return xsimd::any(a < b); }
KVATTN_INLINE Ints shift_left(Ints x, int n) { return x << n; }
KVATTN_INLINE Floats to_floats(Ints x) { return xsimd::to_float(x); }

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
