// The choices that kernels make differently for a panel of one row, which is decoding without GQA.
//
// With one row, unpacking a tile and rounding the factors are not shared among rows, and so cost as
// much as the products. docs/performance.md has what each of these gains.
#pragma once

#include <kvattn/kernel/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct LoneRow {
  /// Rounding a set of factors costs much the same however many of its four strips are used. So a
  /// lone row fills them with four groups.
  static constexpr int groups_per_set = 4;

  /// A float row has too few sums to hide the latency of a multiply-add, so its dims go to two sets
  /// of sums by turns.
  static constexpr int score_chains = 2;

  /// For the same reason, it accumulates this many vectors of values at once.
  static constexpr int value_vectors = lesser(8, tile_tokens / lanes);

  /// Splitting int16 factors into two bytes spares unpacking the codes into words.
  static constexpr bool multiplies_bytes =
      simd::byte_codes == simd::ByteCodes::any_unsigned && !simd::emulates_dots;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
