// Tile instructions for tests that act as another user of the tiles.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "emulator.hpp"

namespace kvattn::tests::amx {

using Tile = std::array<std::array<std::uint32_t, 16>, 16>;

inline bool ask_for_tiles() { return syscall(SYS_arch_prctl, 0x1023L, 18L) == 0; }

inline void configure(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
inline void release() { asm volatile("tilerelease"); }

inline Config current_config() {
  Config config{.palette = 99};
  asm volatile("sttilecfg %0" : "+m"(config));
  return config;
}

template <int T>
void load_tile(const Tile& from) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(T), "r"(&from), "r"(64L) : "memory");
}

/// What lies outside the tile's shape is 0.
template <int T>
Tile stored_tile() {
  Tile to{};
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(T), "r"(&to), "r"(64L) : "memory");
  return to;
}

/// No two of its numbers are alike.
inline Tile numbered(std::uint32_t first) {
  Tile tile{};
  for (auto& row : tile) {
    for (std::uint32_t& x : row) x = first++;
  }
  return tile;
}

}  // namespace kvattn::tests::amx
