// The state that an online softmax builds up, and the special values of scores, which are in
// base 2.
#pragma once

#include <kvattn/kernel/loops.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr float log2_e = 1.44269504F;

// These three are finite, because an infinite score means bad input, and must give NaN. A hidden
// score is so far below any maximum, even the initial one, that its weight is exactly zero.
inline constexpr float lowest_bias = -5e37F;
inline constexpr float initial_maximum = -1e38F;
inline constexpr float hidden_score = -2e38F;
inline constexpr float spoiled_score = __builtin_bit_cast(float, 0x7fc00000);

inline constexpr std::int32_t infinity_bits = 0x7f800000;
inline constexpr float minus_infinity = __builtin_bit_cast(float, INT32_MIN | infinity_bits);

/// By the bits, because -ffast-math takes every number to be finite.
inline bool is_minus_infinity(float x) {
  return __builtin_bit_cast(std::int32_t, x) == (INT32_MIN | infinity_bits);
}

/// Attention over some tokens, not yet divided by the sum of the weights. A weight is
/// 2^(score - maximum). With V = 16 floats, the widest vector, each row is:
///
///   | outputs, to a multiple of V | V of padding | V that add up to the sum | maximum, in V |
struct Softmax : SoftmaxRows {
  static constexpr Index row_floats(Index dim) { return padded_dim(dim) + 2 * most_lanes; }

  Softmax(const SoftmaxRows& all) : SoftmaxRows(all) {}
  Softmax(float* start, Index count, Index dim) : SoftmaxRows{start, count, row_floats(dim)} {}

  float* output(Index row) const { return memory + row * stride; }
  float* sums(Index row) const { return output(row + 1) - 2 * most_lanes; }
  float& maximum(Index row) const { return sums(row)[most_lanes]; }

  void clear() const {
    std::memset(memory, 0, to_size(rows * stride) * sizeof(float));
    for (Index row = 0; row < rows; ++row) maximum(row) = initial_maximum;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
