// The special values of scores, which are in base 2, and the state of a softmax over no tokens.
#pragma once

#include <kvattn/kernel/loops.hpp>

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

inline void clear(const Softmax& state) {
  std::memset(state.memory, 0, to_size(state.rows * state.stride) * sizeof(float));
  for (Index row = 0; row < state.rows; ++row) state.maximum(row) = initial_maximum;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
