// The one list of the instruction sets that have kernels. cmake/Dispatch.cmake reads it too.
#pragma once

// The vectors that this file's flags allow. simd/ has a file for each.
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define KVATTN_ISA_AVX512 1
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define KVATTN_ISA_AVX2 1
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define KVATTN_ISA_NEON 1
#else
#define KVATTN_ISA_GENERIC 1
#endif

// Intel's CPUs with AMX have the bf16 dot product too, but run it at half the speed of float32.
// So does Apple's M2, and its M4 at 0.6.
#if (defined(KVATTN_ISA_AVX512) && defined(__AVX512VNNI__) && defined(__AVX512BF16__) && \
     !defined(__AMX_BF16__) && !defined(__AMXBF16__)) ||                                 \
    (defined(KVATTN_ISA_NEON) && defined(__ARM_FEATURE_DOTPROD) &&                       \
     defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && !defined(__APPLE__))
#define KVATTN_BFLOAT_DOTS 1
#endif

// The matrix unit that the flags allow. Only Linux is asked for AMX, and Apple's mmla is slower
// than its dot products.
#if defined(KVATTN_ISA_AVX512) && defined(__AVX512VNNI__) && defined(__AVX512BF16__) && \
    defined(__linux__) && defined(__x86_64__) &&                                        \
    ((defined(__AMX_TILE__) && defined(__AMX_BF16__) && defined(__AMX_INT8__)) ||       \
     (defined(__AMXTILE__) && defined(__AMXBF16__) && defined(__AMXINT8__)))
#define KVATTN_UNIT_AMX 1
#define KVATTN_MATRIX_UNIT 1
#elif defined(KVATTN_ISA_NEON) && defined(KVATTN_BFLOAT_DOTS) && defined(__ARM_FEATURE_MATMUL_INT8)
#define KVATTN_UNIT_MMLA 1
#define KVATTN_MATRIX_UNIT 1
#endif

// Each architecture's best set comes last, and one without rows has only `generic`. A row has:
//
//   name          as `isa()` gives it
//   architecture  x86_64 or arm64
//   base          the earlier set that it adds to, or `none`
//   flags         what it adds to the compiler's flags of its base; a -march replaces another
//   vectors       one of the macros above, without KVATTN_ISA_
//   macro         with those vectors, a file's flags select the set if they define this as 1
//   test          what a `cpu` must have beyond the base; simd/cpu.hpp says what can be asked
//
// clang-format off
#define KVATTN_ISA_TABLE(row)                                                                      \
  row(generic, x86_64, none, "", GENERIC, 1, true)                                                 \
  row(avx2, x86_64, generic, "-mavx2 -mfma -mf16c", AVX2, 1,                                       \
      cpu.saves_ymm() && cpu.has(7, 0, ebx, 5 /* AVX2 */) &&                                       \
      cpu.has(1, 0, ecx, 12 /* FMA */, 28 /* AVX */, 29 /* F16C */))                               \
  row(avx2_vnni, x86_64, avx2, "-mavxvnni", AVX2, __AVXVNNI__,                                     \
      cpu.has(7, 1, eax, 4))                                                                       \
  row(avx512, x86_64, avx2, "-mavx512f -mavx512cd -mavx512bw -mavx512dq -mavx512vl", AVX512, 1,    \
      cpu.saves_zmm() &&                                                                           \
      cpu.has(7, 0, ebx, 16 /* F */, 28 /* CD */, 30 /* BW */, 17 /* DQ */, 31 /* VL */))          \
  row(avx512_vnni, x86_64, avx512, "-mavx512vnni", AVX512, __AVX512VNNI__,                         \
      cpu.has(7, 0, ecx, 11))                                                                      \
  row(avx512_bf16, x86_64, avx512_vnni, "-mavx512bf16", AVX512, KVATTN_BFLOAT_DOTS,                \
      cpu.has(7, 1, eax, 5) && cpu.is_amd())                                                       \
  row(amx, x86_64, avx512_vnni, "-mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8", AVX512,           \
      KVATTN_UNIT_AMX, cpu.has(7, 1, eax, 5) && cpu.has_tiles())                                   \
  row(neon, arm64, none, "", NEON, 1, true)                                                        \
  row(neon_dotprod, arm64, neon, "-march=armv8.2-a+dotprod", NEON, __ARM_FEATURE_DOTPROD,          \
      cpu.has({.hwcap = 20, .windows = 43, .macos = "hw.optional.arm.FEAT_DotProd"}))              \
  row(neon_bf16, arm64, neon_dotprod, "-march=armv8.2-a+dotprod+bf16", NEON, KVATTN_BFLOAT_DOTS,   \
      cpu.has({.hwcap = 64 + 14, .windows = 68, .macos = "hw.optional.arm.FEAT_BF16"}) &&          \
      !cpu.is_apple)                                                                               \
  row(neon_mmla, arm64, neon_bf16, "-march=armv8.2-a+dotprod+bf16+i8mm", NEON, KVATTN_UNIT_MMLA,   \
      cpu.has({.hwcap = 64 + 13, .windows = 66, .macos = "hw.optional.arm.FEAT_I8MM"}))
// clang-format on
