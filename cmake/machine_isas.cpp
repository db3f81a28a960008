// Lists the instruction sets that this machine runs, for Programs.cmake.
#include <kvattn/simd/cpu.hpp>

#include <cstdio>

int main() {
  for (const auto& [name, runs] : kvattn::detail::simd::instruction_sets()) {
    if (runs) std::puts(name);
  }
}
