// Asks the CPU, and the system, which instruction sets a program may use.
#pragma once

#include <kvattn/core/abi.hpp>

#include <array>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvattn::detail::inline KVATTN_ABI::simd {

struct InstructionSet {
  const char* name;  // as `isa()` gives it
  bool runs;
};

/// Those of this architecture that have kernels, the best one last.
inline auto instruction_sets() {
#if defined(__x86_64__)
  __builtin_cpu_init();  // this may run before any constructor
  // The builtin also asks whether the system saves the registers, but clang's lacks two features.
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) != 0 && (c >> 29 & 1) != 0;
  const bool vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a >> 4 & 1) != 0;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  return std::to_array<InstructionSet>(
      {{"generic", true},
       {"avx2", avx2},
       {"avx2_vnni", avx2 && vnni},
       {"avx512", avx512},
       {"avx512_vnni", avx512_vnni},
       // Only AMD's are faster with it; abi.hpp says more.
       {"avx512_bf16",
        avx512_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")}});
#elif defined(__aarch64__)
#if defined(__linux__)
  const bool dotprod = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  const bool bf16 = (getauxval(AT_HWCAP2) >> 14 & 1) != 0;  // older headers lack HWCAP2_BF16
#else
  const bool dotprod = KVATTN_BIT(__ARM_FEATURE_DOTPROD) == 1;  // as on every Mac
  const bool bf16 = KVATTN_BIT(KVATTN_BFLOAT_DOTS) == 1;
#endif
  return std::to_array<InstructionSet>(
      {{"neon", true}, {"neon_dotprod", dotprod}, {"neon_bf16", dotprod && bf16}});
#else
  return std::to_array<InstructionSet>({{"generic", true}});
#endif
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
