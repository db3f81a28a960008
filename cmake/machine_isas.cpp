// Lists the instruction sets that this machine runs, for Programs.cmake.
#include <kvattn/simd/cpu.hpp>

#include <cstdio>
#include <string_view>

int main() {
  for (const auto& [name, runs] : kvattn::detail::simd::instruction_sets()) {
#ifdef __x86_64__
    // Its kernels would fall back.
    if (name == std::string_view("amx") && !kvattn::detail::simd::X86Cpu::saves_tiles()) continue;
#endif
    if (runs) std::puts(name);
  }
}
