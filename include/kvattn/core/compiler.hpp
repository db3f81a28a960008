// What the library needs of a compiler beyond standard C++: its attributes, builtins and `asm`.
//
// Some functions here have a counterpart in std. That may be compiled out of line, with
// instructions that not every CPU has, under a name that all of a program's files share; abi.hpp
// says why that is bad.
#pragma once

#if defined(_MSC_VER) && !defined(__clang__)
#error "MSVC cannot compile these headers; use <kvattn/kvattn.h> and libkvattn, or MinGW-w64's g++"
#elif __cplusplus < 202002L
#error "kvattn needs C++20: pass -std=c++20"
#endif

#include <kvattn/core/abi.hpp>
#include <kvattn/core/assert.hpp>

#include <bit>
#include <cstdint>

static_assert(std::endian::native == std::endian::little, "kvattn needs a little-endian CPU");

// Inlined even at -O0: the function leaves no symbol behind, and vectors stay in registers.
#define KVATTN_INLINE [[gnu::always_inline]] inline
// A kernel is many layers of steps and lambdas, all of which must be inlined. g++ compiles a layer
// anew for each one around it, unless it flattens them at once; clang flattens only the first.
#define KVATTN_KERNEL [[gnu::flatten]]
#ifdef __clang__
#define KVATTN_STEP KVATTN_INLINE
#define KVATTN_LAMBDA __attribute__((always_inline))
#else
#define KVATTN_STEP inline
#define KVATTN_LAMBDA
#endif
// For loops over registers, which -O2 would leave in memory.
#define KVATTN_UNROLL KVATTN_UNROLL_BY(16)
#define KVATTN_UNROLL_BY(count) KVATTN_PRAGMA(GCC unroll(count))
#define KVATTN_PRAGMA(text) _Pragma(#text)
#define KVATTN_NOINLINE [[gnu::noinline]]
#define KVATTN_COLD [[gnu::cold]]
// After a number's type, makes it a vector of that many bytes, with the usual operators.
#define KVATTN_VECTOR(bytes) __attribute__((vector_size(bytes)))

// g++ for Windows spills AVX registers with aligned moves to a stack that it does not align (GCC
// bug 54412). These macros have the assembler write unaligned moves, which are no slower.
#if defined(_WIN64) && defined(__AVX__) && !defined(__clang__)
#define KVATTN_ASSEMBLE_AS(from, to) ".macro " #from " all:vararg\n" #to " \\all\n.endm\n"
asm(".ifndef .Lkvattn_unaligned\n.set .Lkvattn_unaligned, 1\n"  // link-time optimization repeats it
    KVATTN_ASSEMBLE_AS(vmovaps, vmovups)                        //
    KVATTN_ASSEMBLE_AS(vmovapd, vmovupd)                        //
    KVATTN_ASSEMBLE_AS(vmovdqa, vmovdqu)                        //
    KVATTN_ASSEMBLE_AS(vmovdqa32, vmovdqu32)                    //
    KVATTN_ASSEMBLE_AS(vmovdqa64, vmovdqu64) ".endif");
#undef KVATTN_ASSEMBLE_AS
#endif

namespace kvattn::detail::inline KVATTN_ABI {

/// As std::bit_cast.
template <class To, class From>
KVATTN_INLINE constexpr To bits_as(const From& from) {
  return __builtin_bit_cast(To, from);
}

/// For bits that are not all zero.
KVATTN_INLINE constexpr int trailing_zeros(std::uint64_t bits) { return __builtin_ctzll(bits); }

/// Stores a * b, and returns whether it overflowed.
KVATTN_INLINE bool multiply_overflows(std::int64_t a, std::int64_t b, std::int64_t& product) {
  return __builtin_mul_overflow(a, b, &product);
}

/// Lets the optimizer rely on a condition, which must hold.
KVATTN_INLINE void assume(bool condition) {
  KVATTN_ASSERT(condition);
  if (!condition) __builtin_unreachable();
}

/// Returns a pointer or an integer in a scalar register, and hides from the optimizer where it came
/// from. Given an address, g++ then works from it, and keeps no running sum for each of its uses.
template <class T>
KVATTN_INLINE T opaque(T x) {
  asm("" : "+r"(x));
  return x;
}

/// Writes to a byte, with no plain read first, and restores it. No other thread may be using it.
KVATTN_INLINE void rewrite_byte(void* at) {
  auto* const byte = static_cast<volatile unsigned char*>(at);
  *byte = __atomic_exchange_n(byte, 0, __ATOMIC_RELAXED);
}

namespace scalar {

KVATTN_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
KVATTN_INLINE float exp(float x) { return __builtin_expf(x); }
KVATTN_INLINE float exp2(float x) { return __builtin_exp2f(x); }
KVATTN_INLINE float log(float x) { return __builtin_logf(x); }
KVATTN_INLINE float log2(float x) { return __builtin_log2f(x); }

}  // namespace scalar
}  // namespace kvattn::detail::inline KVATTN_ABI
