// Names the inline namespace that keeps apart copies of the library built with different flags.
//
// The linker keeps one definition of each inline function. If the copies had the same names, link
// order could make a file built for any x86 run another file's AVX-512 code. Only plain structs and
// the errors lie outside this namespace, so that such files can share them.
#pragma once

#include <kvattn/core/isa_table.hpp>

#if defined(KVATTN_DISPATCH)
#define KVATTN_TAG_ISA dispatch
#elif defined(KVATTN_ISA_AVX512)
#define KVATTN_TAG_ISA avx512
#elif defined(KVATTN_ISA_AVX2)
#define KVATTN_TAG_ISA avx2
#elif defined(KVATTN_ISA_NEON)
#define KVATTN_TAG_ISA neon
#else
#define KVATTN_TAG_ISA generic
#endif

// Gives 1 for a macro defined as 1, as compilers define their feature macros, and 0 for any other.
#define KVATTN_BIT(macro) KVATTN_BIT_OF_VALUE(macro)
#define KVATTN_BIT_OF_VALUE(value) KVATTN_BIT_OF_PROBE(KVATTN_PROBE_##value)
#define KVATTN_PROBE_1 ~, 1
#define KVATTN_BIT_OF_PROBE(...) KVATTN_SECOND(__VA_ARGS__, 0, ~)
#define KVATTN_SECOND(first, second, ...) second

// Pastes up to 16 arguments into one name.
#define KVATTN_JOIN(...) KVATTN_JOIN_EXPANDED(__VA_ARGS__, , , , , , , , , , , , , , , , )
#define KVATTN_JOIN_EXPANDED(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, ...) \
  a##b##c##d##e##f##g##h##i##j##k##l##m##n##o##p

#ifdef _OPENMP
#define KVATTN_HAS_OPENMP 1
#endif
#ifdef KVATTN_ASSERTIONS
#define KVATTN_HAS_ASSERTIONS 1
#endif

// A digit for each instruction set's macro.
#define KVATTN_TAG_ROW(name, architecture, base, flags, vectors, macro, ...) , KVATTN_BIT(macro)
#define KVATTN_TAG_SETS KVATTN_JOIN(_i KVATTN_ISA_TABLE(KVATTN_TAG_ROW))

// The compiler may use any of these in any function, whichever kernels were chosen.
#define KVATTN_TAG_SSE                                                                 \
  KVATTN_JOIN(_s, KVATTN_BIT(__SSE3__), KVATTN_BIT(__SSSE3__), KVATTN_BIT(__SSE4_1__), \
              KVATTN_BIT(__SSE4_2__), KVATTN_BIT(__POPCNT__), KVATTN_BIT(__LZCNT__),   \
              KVATTN_BIT(__MOVBE__))
#define KVATTN_TAG_AVX                                                            \
  KVATTN_JOIN(_a, KVATTN_BIT(__AVX__), KVATTN_BIT(__AVX2__), KVATTN_BIT(__FMA__), \
              KVATTN_BIT(__F16C__), KVATTN_BIT(__BMI__), KVATTN_BIT(__BMI2__))
#define KVATTN_TAG_AVX512                                                                      \
  KVATTN_JOIN(_z, KVATTN_BIT(__AVX512F__), KVATTN_BIT(__AVX512VL__), KVATTN_BIT(__AVX512BW__), \
              KVATTN_BIT(__AVX512VBMI__), KVATTN_BIT(__AVX512BF16__), KVATTN_BIT(__AVX512FP16__))
#define KVATTN_TAG_OTHER                                                                        \
  KVATTN_JOIN(_o, KVATTN_BIT(__ARM_FEATURE_SVE), KVATTN_BIT(__ARM_FEATURE_ATOMICS),             \
              KVATTN_BIT(__GFNI__), KVATTN_BIT(__EXCEPTIONS), KVATTN_BIT(__FINITE_MATH_ONLY__), \
              KVATTN_BIT(KVATTN_HAS_OPENMP))

#define KVATTN_ABI                                                                                \
  KVATTN_JOIN(KVATTN_TAG_ISA, KVATTN_TAG_SETS, KVATTN_TAG_SSE, KVATTN_TAG_AVX, KVATTN_TAG_AVX512, \
              KVATTN_TAG_OTHER, KVATTN_BIT(KVATTN_HAS_ASSERTIONS))
