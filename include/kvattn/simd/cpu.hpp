// Asks the CPU, and the system, what it is and which instruction sets a program may use.
#pragma once

#include <kvattn/core/compiler.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#if defined(__x86_64__) || defined(__i386__)
#define KVATTN_HAS_CPUID
#include <cpuid.h>
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(_WIN32)
#include <kvattn/core/system/win32.hpp>
#endif

namespace kvattn::detail::inline KVATTN_ABI::simd {

#ifdef KVATTN_HAS_CPUID
/// One answer of the CPUID instruction: all zeros for a leaf that the CPU lacks. The compilers'
/// builtins will not do, as g++ 12's report no features for a maker that they do not know.
struct Cpuid {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;

  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

constexpr bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/// As bits, the kinds of register that the system saves when it switches threads.
inline unsigned saved_registers() {
  if (!has_all(Cpuid(1).ecx, bit_OSXSAVE)) return 0;
  unsigned low = 0;
  unsigned high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

#ifdef __APPLE__
/// Whether the system reports a feature. It does not know the names of those newer than itself.
inline bool apple_has(const char* name) {
  int value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
#endif

/// macOS saves AVX-512's registers only from a thread's first use of them, so `saved_registers`
/// lacks them. Before its kernel 21.3, of macOS 12.2, a signal could corrupt the mask registers.
inline bool macos_saves_zmm(bool reports_avx512, const char* kernel_release) {
  char* rest = nullptr;
  const long first = std::strtol(kernel_release, &rest, 10);
  const long second = *rest == '.' ? std::strtol(rest + 1, nullptr, 10) : 0;
  return reports_avx512 && (first > 21 || (first == 21 && second >= 3));
}

#ifdef __x86_64__
inline bool system_saves_zmm() {
#ifdef __APPLE__
  char release[64] = {};
  std::size_t size = sizeof release - 1;
  return sysctlbyname("kern.osrelease", release, &size, nullptr, 0) == 0 &&
         macos_saves_zmm(apple_has("hw.optional.avx512f"), release);
#else
  constexpr unsigned zmm_registers = 0xe0;
  return has_all(saved_registers(), zmm_registers);
#endif
}
#endif

/// The family of an AMD CPU: 0x19 for Zen 3 and Zen 4, 0x1a for Zen 5. It is 0 for any other make.
inline unsigned amd_family() {
#ifdef KVATTN_HAS_CPUID
  if (Cpuid(0).ebx != signature_AMD_ebx) return 0;
  const unsigned version = Cpuid(1).eax;
  return (version >> 8 & 0xf) + (version >> 20 & 0xff);
#else
  return 0;
#endif
}

/// False for AMD's Zen and Zen 2, which multiply int16 pairs in half as many pipes as floats.
inline bool multiplies_int16_faster() {
  constexpr unsigned zen_and_zen2 = 0x17;
  static const bool faster = amd_family() != zen_and_zen2;
  return faster;
}

struct InstructionSet {
  const char* name;  // as `isa()` gives it
  bool runs;
};

struct ArmCpu {
  bool dotprod = false;
  bool bf16 = false;
  bool is_apple = false;
};

/// Apple's CPUs are slower with bf16 products than with float32; abi.hpp says more.
constexpr std::array<InstructionSet, 3> arm_instruction_sets(const ArmCpu& cpu) {
  return {{{"neon", true},
           {"neon_dotprod", cpu.dotprod},
           {"neon_bf16", cpu.dotprod && cpu.bf16 && !cpu.is_apple}}};
}

/// From AT_HWCAP, AT_HWCAP2 and the register MIDR_EL1. Older headers lack the bits' names.
constexpr ArmCpu linux_arm_cpu(std::uint64_t hwcap, std::uint64_t hwcap2, std::uint64_t midr) {
  constexpr std::uint64_t apple = 0x61;
  return {.dotprod = (hwcap >> 20 & 1) != 0,
          .bf16 = (hwcap2 >> 14 & 1) != 0,
          .is_apple = (midr >> 24 & 0xff) == apple};
}

/// `has` is IsProcessorFeaturePresent, which denies a feature that is newer than the system.
template <class Has>
constexpr ArmCpu windows_arm_cpu(Has has) {
  constexpr std::uint32_t dotprod = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
  constexpr std::uint32_t bf16 = 68;     // PF_ARM_V86_BF16_INSTRUCTIONS_AVAILABLE
  return {.dotprod = has(dotprod) != 0, .bf16 = has(bf16) != 0};
}

#ifdef __aarch64__
inline ArmCpu arm_cpu() {
#if defined(__linux__)
  constexpr std::uint64_t gives_id_registers = 1 << 11;  // HWCAP_CPUID
  const std::uint64_t hwcap = getauxval(AT_HWCAP);
  std::uint64_t midr = 0;
  if ((hwcap & gives_id_registers) != 0) asm volatile("mrs %0, midr_el1" : "=r"(midr));
  return linux_arm_cpu(hwcap, getauxval(AT_HWCAP2), midr);
#elif defined(__APPLE__)
  // Every Mac has it, and its compilers assume so, but macOS 11 lacks the name.
  return {.dotprod =
              KVATTN_BIT(__ARM_FEATURE_DOTPROD) == 1 || apple_has("hw.optional.arm.FEAT_DotProd"),
          .is_apple = true};
#elif defined(_WIN32)
  return windows_arm_cpu(win32::has_processor_feature);
#else
  return {.dotprod = KVATTN_BIT(__ARM_FEATURE_DOTPROD) == 1,
          .bf16 = KVATTN_BIT(KVATTN_BFLOAT_DOTS) == 1};
#endif
}
#endif

/// The instruction sets of this architecture that have kernels, the best one last.
inline auto instruction_sets() {
#if defined(__x86_64__)
  constexpr unsigned ymm_registers = 0x06;
  // Some compilers' headers lack these, or give them as negative numbers.
  constexpr unsigned avx512_vl = 1U << 31;
  constexpr unsigned avx_vnni = 1U << 4;
  constexpr unsigned avx512_bf16 = 1U << 5;
  const Cpuid features(7);
  const unsigned later_features = features.eax >= 1 ? Cpuid(7, 1).eax : 0;
  const bool avx2 = has_all(saved_registers(), ymm_registers) && has_all(features.ebx, bit_AVX2) &&
                    has_all(Cpuid(1).ecx, bit_AVX | bit_FMA | bit_F16C);
  const bool avx512 =
      avx2 && system_saves_zmm() &&
      has_all(features.ebx, bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | avx512_vl);
  const bool avx512_vnni = avx512 && has_all(features.ecx, bit_AVX512VNNI);
  return std::to_array<InstructionSet>(
      {{"generic", true},
       {"avx2", avx2},
       {"avx2_vnni", avx2 && has_all(later_features, avx_vnni)},
       {"avx512", avx512},
       {"avx512_vnni", avx512_vnni},
       // Only AMD's are faster with it; abi.hpp says more.
       {"avx512_bf16", avx512_vnni && has_all(later_features, avx512_bf16) && amd_family() != 0}});
#elif defined(__aarch64__)
  return arm_instruction_sets(arm_cpu());
#else
  return std::to_array<InstructionSet>({{"generic", true}});
#endif
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
