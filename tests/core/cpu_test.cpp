// What is made of the answers of systems and CPUs other than this one.
#include <kvattn/simd/cpu.hpp>

#include <gtest/gtest.h>

#include <string>

namespace kvattn::tests {
namespace {

using detail::simd::linux_arm_cpu;
using detail::simd::macos_saves_zmm;
using detail::simd::windows_arm_cpu;

template <class Cpu>
std::string best_for(const Cpu& cpu) {
  std::string best;
  for (const auto& [name, runs] : detail::simd::instruction_sets_of(cpu)) {
    if (runs) best = name;
  }
  return best;
}

TEST(Cpu, ApplesGetNeitherBf16NorMatrixProducts) {
  constexpr std::uint64_t dotprod = 1 << 20;
  constexpr std::uint64_t bf16 = 1 << 14;
  constexpr std::uint64_t neoverse_v1 = 0x411fd401;
  constexpr std::uint64_t apple_m2 = 0x611f0330;
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, bf16, neoverse_v1)), "neon_bf16");
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, bf16, apple_m2)), "neon_dotprod");
  constexpr std::uint64_t i8mm = 1 << 13;
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, bf16 | i8mm, neoverse_v1)), "neon_mmla");
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, bf16 | i8mm, apple_m2)), "neon_dotprod");
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, i8mm, neoverse_v1)), "neon_dotprod");
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, 0, 0)), "neon_dotprod");
  EXPECT_EQ(best_for(linux_arm_cpu(0, bf16, 0)), "neon");
}

TEST(Cpu, WindowsOnArmHasItsDotProducts) {
  const auto knowing_up_to = [](std::uint32_t newest) {
    return best_for(
        windows_arm_cpu([&](std::uint32_t feature) { return feature <= newest ? 1 : 0; }));
  };
  EXPECT_EQ(knowing_up_to(42), "neon");
  EXPECT_EQ(knowing_up_to(43), "neon_dotprod");
  EXPECT_EQ(knowing_up_to(67), "neon_dotprod");
  EXPECT_EQ(knowing_up_to(68), "neon_mmla");
}

#ifdef __x86_64__
/// The compiler's header names the bits that the table gives as numbers.
struct FakeX86Cpu {
  static constexpr auto architecture = detail::simd::Architecture::x86_64;
  static constexpr bool trusts_flags = false;
  unsigned leaf1_ecx = bit_AVX | bit_FMA | bit_F16C;
  unsigned leaf7[2][3] = {{0,
                           bit_AVX2 | bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ |
                               static_cast<unsigned>(bit_AVX512VL),
                           bit_AVX512VNNI},
                          {1U << 4 | bit_AVX512BF16}};
  int saved_bits = 512;
  bool amd = true;
  bool tiles = false;

  template <class... Bits>
  bool has(unsigned leaf, unsigned subleaf, detail::simd::CpuidRegister which, Bits... bits) const {
    const unsigned answer = leaf == 7 ? leaf7[subleaf][which] : leaf1_ecx;
    return (... && ((answer >> bits & 1) != 0));
  }
  bool is_amd() const { return amd; }
  bool has_tiles() const { return tiles; }
  bool saves_ymm() const { return saved_bits >= 256; }
  bool saves_zmm() const { return saved_bits >= 512; }
};

TEST(Cpu, AnX86SetNeedsItsFeaturesAndThoseOfItsBase) {
  EXPECT_EQ(best_for(FakeX86Cpu{}), "avx512_bf16");
  EXPECT_EQ(best_for(FakeX86Cpu{.amd = false}), "avx512_vnni");
  EXPECT_EQ(best_for(FakeX86Cpu{.amd = false, .tiles = true}), "amx");
  EXPECT_EQ(best_for(FakeX86Cpu{.saved_bits = 256}), "avx2_vnni");
  EXPECT_EQ(best_for(FakeX86Cpu{.saved_bits = 128}), "generic");
  EXPECT_EQ(best_for(FakeX86Cpu{.leaf1_ecx = bit_AVX | bit_FMA}), "generic");
  EXPECT_EQ(best_for(FakeX86Cpu{.leaf7 = {{0, bit_AVX2 | bit_AVX512F}}}), "avx2");
  FakeX86Cpu without_vnni;
  without_vnni.leaf7[0][detail::simd::ecx] = 0;
  EXPECT_EQ(best_for(without_vnni), "avx512");
}
#endif

TEST(Cpu, IntelMacsHaveAvx512WhereItIsSafe) {
  EXPECT_TRUE(macos_saves_zmm(true, "21.3.0"));
  EXPECT_TRUE(macos_saves_zmm(true, "24.1.0"));
  EXPECT_FALSE(macos_saves_zmm(true, "21.2.0"));
  EXPECT_FALSE(macos_saves_zmm(true, "20.6.0"));
  EXPECT_FALSE(macos_saves_zmm(true, ""));
  EXPECT_FALSE(macos_saves_zmm(false, "24.1.0"));
}

}  // namespace
}  // namespace kvattn::tests
