// An emulator of Intel's AMX, for a CPU that has AVX-512 and no tiles. Link or preload its library.
//
// It runs each tile instruction in a handler of SIGILL, and aborts where a real CPU would fault. It
// also answers the program's calls of `syscall` that ask Linux about AMX. The environment's
// KVATTN_AMX_FAULT makes it refuse the `permission`, or get one `bf16` or `int8` sum wrong in each
// product.
#pragma once

#include <cstdint>

namespace kvattn::tests::amx {

/// What all threads have run so far.
struct Counts {
  std::int64_t instructions = 0;  // of any kind
  std::int64_t loads = 0;
  std::int64_t stores = 0;
  std::int64_t bf16_products = 0;
  std::int64_t int8_products = 0;
  std::int64_t requests = 0;  // for permission

  bool operator==(const Counts&) const = default;
  Counts operator-(const Counts& earlier) const {
    return {instructions - earlier.instructions,
            loads - earlier.loads,
            stores - earlier.stores,
            bf16_products - earlier.bf16_products,
            int8_products - earlier.int8_products,
            requests - earlier.requests};
  }
};

Counts counts();

/// Otherwise it overwrites busy tile instructions with jumps to itself, to save their signals.
void leave_code_unchanged();

template <class Call>
Counts counts_of(Call call) {
  const Counts before = counts();
  call();
  return counts() - before;
}

/// The operand of ldtilecfg and sttilecfg.
struct alignas(64) Config {
  std::uint8_t palette = 0;
  std::uint8_t start_row = 0;
  std::uint8_t reserved[14] = {};
  std::uint16_t bytes[16] = {};  // in each row of a tile
  std::uint8_t rows[16] = {};

  bool operator==(const Config&) const = default;
};

}  // namespace kvattn::tests::amx
