// What is made of the answers of systems and CPUs other than this one.
#include <kvattn/simd/cpu.hpp>

#include <gtest/gtest.h>

#include <string>

namespace kvattn::tests {
namespace {

using detail::simd::ArmCpu;
using detail::simd::linux_arm_cpu;
using detail::simd::macos_saves_zmm;
using detail::simd::windows_arm_cpu;

std::string best_for(const ArmCpu& cpu) {
  std::string best;
  for (const auto& [name, runs] : arm_instruction_sets(cpu)) {
    if (runs) best = name;
  }
  return best;
}

TEST(Cpu, ApplesDoNotGetBf16Products) {
  constexpr std::uint64_t dotprod = 1 << 20;
  constexpr std::uint64_t bf16 = 1 << 14;
  constexpr std::uint64_t neoverse_v1 = 0x411fd401;
  constexpr std::uint64_t apple_m2 = 0x611f0330;
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, bf16, neoverse_v1)), "neon_bf16");
  EXPECT_EQ(best_for(linux_arm_cpu(dotprod, bf16, apple_m2)), "neon_dotprod");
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
  EXPECT_EQ(knowing_up_to(68), "neon_bf16");
}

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
