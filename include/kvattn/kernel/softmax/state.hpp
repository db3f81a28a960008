// The memory of scores and of an online softmax, and the special values of scores, in base 2.
#pragma once

#include <kvattn/kernel/tile.hpp>

namespace kvattn::detail {

/// The scores of some tiles, as [tile][row][64].
struct Scores {
  float* data;
  Index tile_stride;
  Index tiles;
  const Index* tokens;  // in each tile
};

inline constexpr Index most_pass_tiles = 16;
inline constexpr Index pass_blocks = most_pass_tiles * tile_blocks;

/// The weights of a pass in one head, for sampling.hpp. Blocks are numbered through the pass, and
/// sets of them are bits.
struct BlockSample {
  static constexpr Index sums_stride = pass_blocks + most_lanes;

  Scores weights;
  Index rows;
  float below;           // the share from which a block is always heavy
  float start;           // of the counter
  std::uint64_t always;  // these have anchors, and are read in any case
  float* totals;         // for each row: the weight of all anchors, and afterwards a factor
  float* sums;           // scratch, as [row][block]

  std::uint64_t light = 0;                               // none, if all are to be read
  alignas(cache_line) float inverses[pass_blocks] = {};  // of the chances of the light ones taken
};

/// The state of an online softmax: attention over some tokens, not yet divided by the sum of the
/// weights. A weight is 2^(score - maximum). With V = 16 floats, the widest vector, each row is:
///
///   | outputs, to a multiple of V | V of padding | V that add up to the sum | maximum, in V |
///
/// For rotated values, the first two parts come twice.
struct Softmax {
  float* memory;
  Index rows;
  Index stride;

  KVATTN_INLINE static Index row_floats(Index outputs) { return outputs + 2 * most_lanes; }
  KVATTN_INLINE float* output(Index row) const { return memory + row * stride; }
  KVATTN_INLINE float* sums(Index row) const { return output(row + 1) - 2 * most_lanes; }
  KVATTN_INLINE float& maximum(Index row) const { return sums(row)[most_lanes]; }
  KVATTN_INLINE Softmax part(Range some) const { return {output(some.first), some.size(), stride}; }
};

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr float log2_e = 1.44269504F;

// The first three are finite, because an infinite score means bad input, and must give NaN. A
// hidden score is so far below any maximum, even the initial one, that its weight is exactly zero.
inline constexpr float lowest_bias = -5e37F;
inline constexpr float initial_maximum = -1e38F;
inline constexpr float hidden_score = -2e38F;
/// NaN: the score of a visible token whose value is not finite.
inline constexpr float spoiled_score = bits_as<float>(0x7fc00000);

inline constexpr std::int32_t infinity_bits = 0x7f800000;
inline constexpr float minus_infinity = bits_as<float>(INT32_MIN | infinity_bits);

/// By the bits, because -ffast-math takes every number to be finite.
inline bool is_minus_infinity(float x) {
  return bits_as<std::int32_t>(x) == (INT32_MIN | infinity_bits);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
