// Unpacks those of ggml's cache types that no format of ours can read in place. Only a dispatching
// build compiles this.
//
// A group has 32 dims. It starts with its f16 scale, and ends with 16 bytes that hold the low four
// bits of the codes j and j + 16. The scales stay where they are.
//
//   q5_0     scale, 32 fifth bits, nibbles           S8:   code - 16
//   q5_1     scale, offset, 32 fifth bits, nibbles   U8:   code
//   iq4_nl   scale, nibbles                          S8:   levels[code]
//   f8_e4m3  no groups; a sign, 4 + 3 bits           F16:  value / 256
#pragma once

#include <kvattn/kernel/descriptors.hpp>
#include <kvattn/simd/bytes.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Calls `unpack(from, to)` for each group of each token, with the place of its nibbles.
template <class Unpack>
KVATTN_STEP void for_stored_groups(const Geometry& stored, const Tile& tile, std::byte* to,
                                   Unpack unpack) {
  const Index groups = stored.groups;  // copies, which the stores below cannot alias
  const Index stride = stored.group_stride;
  const Index tokens = tile.tokens;
  const Index* const offsets = tile.offsets->codes;
  const std::byte* const start = tile.blocks[0].codes + stride - sizeof(simd::Sixteen);
  for (Index t = 0; t < tokens; ++t) {
    const std::byte* from = start + offsets[t];
    for (Index g = 0; g < groups; ++g, from += stride, to += 32) unpack(from, to);
  }
}

/// With `Centred`, 16 is taken off each code.
template <bool Centred>
KVATTN_KERNEL void unpack_five_bits(const Geometry& stored, const Tile& tile, std::byte* to) {
  using simd::Sixteen;
  for_stored_groups(stored, tile, to, [](const std::byte* from, std::byte* codes) KVATTN_LAMBDA {
    const Sixteen byte = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const Sixteen bit = {1, 2, 4, 8, 16, 32, 64, -128, 1, 2, 4, 8, 16, 32, 64, -128};
    const Sixteen fifths = simd::load_sixteen(from - 4);
    const Sixteen nibbles = simd::load_sixteen(from);
    const auto join = [&](Sixteen low, Sixteen bytes) KVATTN_LAMBDA {
      const Sixteen is_clear = (simd::look_up(fifths, bytes) & bit) == 0;
      return low | (Centred ? is_clear & -16 : ~is_clear & 16);
    };
    simd::store_sixteen(codes, join(simd::low_nibbles(nibbles), byte));
    simd::store_sixteen(codes + 16, join(simd::high_nibbles(nibbles), byte + 2));
  });
}

KVATTN_KERNEL inline void unpack_iq4_nl(const Geometry& stored, const Tile& tile, std::byte* to) {
  for_stored_groups(stored, tile, to, [](const std::byte* from, std::byte* codes) KVATTN_LAMBDA {
    const simd::Sixteen levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                  1,    13,   25,  38,  53,  69,  89,  113};
    const simd::Sixteen nibbles = simd::load_sixteen(from);
    simd::store_sixteen(codes, simd::look_up(levels, simd::low_nibbles(nibbles)));
    simd::store_sixteen(codes + 16, simd::look_up(levels, simd::high_nibbles(nibbles)));
  });
}

/// For 16 dims or more. With the f16's own bias of the exponent, subnormal numbers need no care.
KVATTN_KERNEL inline void unpack_f8_e4m3(const Geometry& stored, const Tile& tile, std::byte* to) {
  const auto to_halves = [](auto bytes) KVATTN_LAMBDA {
    const auto magnitude = (bytes & 0x7f) << 7;
    return magnitude | (bytes & INT16_MIN) | ((magnitude + 0x80) & 0x4000);  // 0x7f is NaN
  };
  const Index dim = stored.dim;  // copies, which the stores below cannot alias
  const Index tokens = tile.tokens;
  const Index* const offsets = tile.offsets->codes;
  const std::byte* const start = tile.blocks[0].codes;
  for (Index t = 0; t < tokens; ++t, to += 2 * dim) {
    const std::byte* const from = start + offsets[t];
    const auto unpack = [&](Index d) KVATTN_LAMBDA {
      simd::store_widened(to + 2 * d, simd::load_sixteen(from + d), to_halves);
    };
    for (Index d = 0; d < dim - 16; d += 16) unpack(d);
    unpack(dim - 16);
  }
}

inline constexpr GgmlUnpackers ggml_unpackers = {.q5_0 = {unpack_five_bits<true>},
                                                 .q5_1 = {unpack_five_bits<false>},
                                                 .iq4_nl = {unpack_iq4_nl},
                                                 .f8_e4m3 = {unpack_f8_e4m3, 256}};

}  // namespace kvattn::detail::inline KVATTN_ABI
