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
#elif defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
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

enum class Architecture { x86_64, arm64 };

enum CpuidRegister { eax, ebx, ecx, edx };

#ifdef __x86_64__
/// What the table of instruction sets can ask of an x86 CPU.
struct X86Cpu {
  static constexpr Architecture architecture = Architecture::x86_64;
  static constexpr bool trusts_flags = false;

  /// Whether these bits are set in an answer of CPUID. A leaf's first subleaf counts the others.
  template <class... Bits>
  static bool has(unsigned leaf, unsigned subleaf, CpuidRegister which, Bits... bits) {
    if (subleaf > 0 && subleaf > Cpuid(leaf).eax) return false;
    const Cpuid answer(leaf, subleaf);
    const unsigned words[] = {answer.eax, answer.ebx, answer.ecx, answer.edx};
    return has_all(words[which], (... | (1U << bits)));
  }

  static bool is_amd() { return amd_family() != 0; }

  static constexpr long tile_data = 18;  // its number among the kinds of register

#ifdef __linux__
  /// Whether Linux would save AMX's tiles, as it can from 5.16 on.
  static bool saves_tiles() {
    constexpr long get_supported = 0x1021;
    std::uint64_t kinds = 0;
    return syscall(SYS_arch_prctl, get_supported, &kinds) == 0 && (kinds >> tile_data & 1) != 0;
  }
  /// The CPU's word is enough, so that the kernels can say why they fall back. Every CPU that has
  /// the tiles has their bf16 and int8 products.
  static bool has_tiles() { return has(7, 0, edx, 24) || saves_tiles(); }
#else
  static bool saves_tiles() { return false; }
  static bool has_tiles() { return false; }
#endif

  static bool saves_ymm() {
    constexpr unsigned ymm_registers = 0x06;
    return has_all(saved_registers(), ymm_registers);
  }

  static bool saves_zmm() {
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
};
#endif

/// A feature of Arm CPUs, as each system names it. Older headers lack the numbers' names.
struct ArmFeature {
  int hwcap;              // Linux: its bit in AT_HWCAP, or 64 + its bit in AT_HWCAP2
  std::uint32_t windows;  // for IsProcessorFeaturePresent
  const char* macos;      // for sysctl
};

/// What the table can ask of an Arm CPU. A system denies a feature that is newer than itself.
template <class Has>
struct ArmCpu {
  static constexpr Architecture architecture = Architecture::arm64;

  Has has;  // takes an ArmFeature
  bool is_apple = false;
  bool trusts_flags = false;  // a set also runs if this file's flags define its macro
};

/// From AT_HWCAP, AT_HWCAP2 and the register MIDR_EL1.
inline auto linux_arm_cpu(std::uint64_t hwcap, std::uint64_t hwcap2, std::uint64_t midr) {
  constexpr std::uint64_t apple = 0x61;
  const auto has = [=](const ArmFeature& feature) {
    return ((feature.hwcap < 64 ? hwcap : hwcap2) >> feature.hwcap % 64 & 1) != 0;
  };
  return ArmCpu<decltype(has)>{.has = has, .is_apple = (midr >> 24 & 0xff) == apple};
}

/// `is_present` is IsProcessorFeaturePresent.
template <class IsPresent>
auto windows_arm_cpu(IsPresent is_present) {
  const auto has = [=](const ArmFeature& feature) { return is_present(feature.windows) != 0; };
  return ArmCpu<decltype(has)>{.has = has};
}

#ifdef __aarch64__
inline auto arm_cpu() {
#if defined(__linux__)
  constexpr std::uint64_t gives_id_registers = 1 << 11;  // HWCAP_CPUID
  const std::uint64_t hwcap = getauxval(AT_HWCAP);
  std::uint64_t midr = 0;
  if ((hwcap & gives_id_registers) != 0) asm volatile("mrs %0, midr_el1" : "=r"(midr));
  return linux_arm_cpu(hwcap, getauxval(AT_HWCAP2), midr);
#elif defined(__APPLE__)
  // Every Mac has the dot products, and its compilers assume so, but macOS 11 lacks their name.
  const auto has = [](const ArmFeature& feature) { return apple_has(feature.macos); };
  return ArmCpu<decltype(has)>{.has = has, .is_apple = true, .trusts_flags = true};
#elif defined(_WIN32)
  return windows_arm_cpu(win32::has_processor_feature);
#else
  const auto has = [](const ArmFeature&) { return false; };
  return ArmCpu<decltype(has)>{.has = has, .trusts_flags = true};
#endif
}
#endif

struct InstructionSet {
  const char* name;  // as `isa()` gives it
  bool runs;
};

/// The rows of core/isa_table.hpp for a CPU's architecture, and whether it runs each.
template <class Cpu>
auto instruction_sets_of(const Cpu& cpu) {
#define KVATTN_ROW(name, arch, ...) \
  +(Architecture::arch == Cpu::architecture ? 1 : 0)  // NOLINT(bugprone-macro-parentheses)
  std::array<InstructionSet, KVATTN_ISA_TABLE(KVATTN_ROW)> sets{};
#undef KVATTN_ROW
  std::size_t count = 0;
  constexpr bool runs_none = true;  // the base of an architecture's first set
#define KVATTN_ROW(name, arch, base, flags, vectors, macro, ...)                                  \
  [[maybe_unused]] bool runs_##name = false;                                                      \
  if constexpr (Architecture::arch == Cpu::architecture) {                                        \
    runs_##name = runs_##base && ((__VA_ARGS__) || (cpu.trusts_flags && KVATTN_BIT(macro) == 1)); \
    sets[count++] = {#name, runs_##name};                                                         \
  }
  KVATTN_ISA_TABLE(KVATTN_ROW)
#undef KVATTN_ROW
  return sets;
}

/// The instruction sets of this architecture that have kernels, the best one last.
inline auto instruction_sets() {
#if defined(__x86_64__)
  return instruction_sets_of(X86Cpu());
#elif defined(__aarch64__)
  return instruction_sets_of(arm_cpu());
#else
  return std::to_array<InstructionSet>({{"generic", true}});
#endif
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
