// Tries the matrix unit on a known answer, before any kernel relies on it.
#pragma once

#include <kvattn/kernel/unit/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

template <class Unit>
inline constexpr ThreadSetUp set_up_of = {Unit::set_up, Unit::tear_down};

/// Null for a unit that needs none.
template <class Unit = MatrixUnit>
constexpr const ThreadSetUp* unit_set_up() {
  if constexpr (Unit::is_in_vectors) {
    return nullptr;
  } else {
    return &set_up_of<Unit>;
  }
}

/// A whole panel of small integers, which every type holds exactly, and no two rows of which are
/// alike.
template <bool InBytes>
class UnitTrial {
 public:
  static bool passes() {
    alignas(cache_line) float factors[rows][steps];
    alignas(cache_line) float cells[steps][results];
    alignas(cache_line) float sums[rows][results];
    for (Index k = 0; k < steps; ++k) {
      for (Index r = 0; r < rows; ++r) {
        fill(factors[r][k], k, [&](Index i) { return factor(r, i); });
      }
      for (Index n = 0; n < results; ++n) fill(cells[k][n], k, [&](Index i) { return cell(i, n); });
    }
    arrange_rows(factors[0], steps, rows, steps);
    arrange_cells(cells[0], results, steps, results);
    MatrixUnit::Sums<InBytes, MatrixUnit::width> panel;
    panel.clear();
    panel.add(factors[0], steps, cells[0], results, steps);
    panel.store(sums[0], results);
    panel.load(sums[0], results);
    panel.add(factors[0], steps, cells[0], results, steps);
    panel.store(sums[0], results);
    for (Index i = 0; i < rows * results; ++i) {
      if (!is_twice_the_product(sums[i / results][i % results], i / results, i % results)) {
        return false;
      }
    }
    return true;
  }

 private:
  static constexpr Index rows = MatrixUnit::rows;
  static constexpr Index results = MatrixUnit::width * lanes;
  static constexpr Index steps = 2 * MatrixUnit::steps;
  static constexpr Index depth = InBytes ? 4 : 2;

  static Index factor(Index r, Index i) { return (r * 37 + i * 101) % 251; }
  static Index cell(Index i, Index n) { return (n * 59 + i * 83) % 241 - 120; }

  template <class Number>
  static void fill(float& step, Index k, Number number) {
    std::uint32_t bits = 0;
    for (Index i = 0; i < depth; ++i) {
      const Index x = number(k * depth + i);
      const std::uint32_t own = InBytes ? static_cast<std::uint8_t>(x)
                                        : bits_as<std::uint32_t>(static_cast<float>(x)) >> 16;
      bits |= own << (i * 32 / depth);
    }
    std::memcpy(&step, &bits, sizeof bits);
  }

  static bool is_twice_the_product(const float& sum, Index r, Index n) {
    Index right = 0;
    for (Index i = 0; i < steps * depth; ++i) right += 2 * factor(r, i) * cell(i, n);
    return InBytes ? bits_as<std::int32_t>(sum) == right : sum == static_cast<float>(right);
  }
};

/// Why the unit is not used, or null if it is. The first call finds out.
inline const char* unit_failure() {
  static const char* const failure = []() -> const char* {
    if (const char* const refusal = MatrixUnit::ask()) return refusal;
    const BorrowedState borrowed(unit_set_up());
    if (!UnitTrial<false>::passes()) return "the matrix unit's bf16 products gave a wrong answer";
    if (!UnitTrial<true>::passes()) return "the matrix unit's int8 products gave a wrong answer";
    return nullptr;
  }();
  return failure;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
