// Integer dot products of stored codes with rounded factors: queries, or weights.
//
// Each lane holds a quad: four unsigned codes that belong to one result. A step multiplies every
// lane by the same four factors. Sums are exact, and start at minus the centre code times the sum
// of the factors, so that they come out as if the codes were signed.
#pragma once

#include <kvattn/kernel/panels.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

/// The most factors that share a rounding unit and an integer sum. With that many, each half of a
/// split byte sum reaches at most 32 * 127 * 8, and so fits in an int16.
inline constexpr Index span_length = 64;

KVATTN_INLINE Ints splat_quad(const std::byte* from) {
  std::int32_t quad = 0;
  std::memcpy(&quad, from, sizeof quad);
  return simd::splat(quad);
}

/// Any codes, and int16 factors.
struct WordDot {
  static constexpr const char* name = "i16";
  static constexpr Index factor_bytes = 2;
  static constexpr float largest_factor = 32767;

  struct Operand {
    Ints even;
    Ints odd;
  };

  KVATTN_INLINE static Operand codes(Ints quads) {
    return {simd::even_bytes(quads), simd::odd_bytes(quads)};
  }
  KVATTN_INLINE static Operand factors(const std::byte* four) {
    return {splat_quad(four), splat_quad(four + 4)};
  }
  KVATTN_INLINE static Ints add(Ints sum, const Operand& a, const Operand& b) {
    return simd::dot_words(simd::dot_words(sum, a.even, b.even), a.odd, b.odd);
  }
  KVATTN_INLINE static Ints total(Ints sum) { return sum; }

  KVATTN_INLINE static void pack(std::byte* to, const Ints (&x)[4]) {
    simd::pack_words(to, x[0], x[1]);
    simd::pack_words(to + 4 * lanes, x[2], x[3]);
  }
  /// Adds `centre` times each of a vector of packed factors.
  KVATTN_INLINE static Ints add_centres(Ints sum, int centre, Ints packed) {
    return simd::dot_words(sum, simd::splat(centre * 0x10001), packed);
  }
  /// Lane r is minus all lanes of sums[r].
  KVATTN_INLINE static Ints negated_totals(const Ints (&sums)[4]) {
    return simd::splat(0) - simd::fold(sums, simd::add_ints);
  }
};

/// 4-bit codes, and int8 factors: twice the products for each instruction.
struct ByteDot {
  static constexpr const char* name = "i8";
  static constexpr Index factor_bytes = 1;
  static constexpr float largest_factor = 127;

  using Operand = Ints;

  KVATTN_INLINE static Operand codes(Ints quads) { return quads; }
  KVATTN_INLINE static Operand factors(const std::byte* four) { return splat_quad(four); }
  KVATTN_INLINE static Ints add(Ints sum, Operand a, Operand b) {
    return simd::dot_bytes(sum, a, b);
  }
  KVATTN_INLINE static Ints total(Ints sum) {
    return simd::split_byte_sums ? simd::sum_words(sum) : sum;
  }

  KVATTN_INLINE static void pack(std::byte* to, const Ints (&x)[4]) { simd::pack_bytes(to, x); }
  KVATTN_INLINE static Ints add_centres(Ints sum, int centre, Ints packed) {
    return add(sum, simd::splat(centre * 0x01010101), packed);
  }
  KVATTN_INLINE static Ints negated_totals(const Ints (&sums)[4]) {
    if constexpr (!simd::split_byte_sums) return WordDot::negated_totals(sums);
    const auto add_words = [](Ints a, Ints b) KVATTN_LAMBDA { return simd::add_words(a, b); };
    return add_words(~simd::fold(sums, add_words), simd::splat(0x10001));
  }
};

/// A vector of factors, and of terms that bypass the rounding.
struct Factors {
  Floats rounded;
  Floats extra;
};

/// Up to four rows of 64 factors, rounded for a dot product.
template <class Dot>
struct alignas(cache_line) Span {
  static constexpr Index row_bytes = span_length * Dot::factor_bytes;

  std::byte factors[panel_rows][row_bytes];
  // One lane for each row:
  std::int32_t start[lanes];  // what its sums start from
  float unit[lanes];          // what a factor of 1 stands for
  float extra[lanes];         // the sum of its terms that bypass the rounding

  /// Rounds `value(r, i)`, the `Factors` of row r from i on, against the row's largest magnitude.
  /// If they are `Signed`, a NaN or an infinity ends up in the unit; else the terms must carry it.
  template <int Centre, bool Signed, class Value>
  KVATTN_INLINE void round(Index rows, Value value) {
    constexpr int vectors = span_length / lanes;
    alignas(cache_line) float values[panel_rows][span_length];
    const Ints zero = simd::splat(0);
    const Ints floor = simd::as_ints(simd::splat(0x1p-100F));  // keeps the inverse finite
    Ints tops[4] = {floor, floor, floor, floor};
    Ints extras[4] = {zero, zero, zero, zero};
    for (Index r = 0; r < rows; ++r) {
      Ints top = floor;
      Floats terms = simd::zero();
      for_cells<1, vectors>([&](int, int v) KVATTN_LAMBDA {
        const auto [x, term] = value(r, v * lanes);
        simd::store(values[r] + v * lanes, x);
        top = simd::max(top, Signed ? simd::magnitude(x) : simd::as_ints(x));
        terms = terms + term;
      });
      tops[r] = top;
      extras[r] = simd::as_ints(terms);
    }
    const Floats top = simd::as_floats(simd::fold(tops, simd::max_ints));
    float inverse[lanes];
    simd::store(inverse, simd::splat(Dot::largest_factor) / top);
    simd::store(unit, top * simd::splat(1 / Dot::largest_factor));
    simd::store(extra, simd::fold(extras, simd::add_floats));

    Ints centres[4] = {zero, zero, zero, zero};
    for (Index r = 0; r < rows; ++r) {
      for_cells<1, vectors / 4>([&](int, int quarter) KVATTN_LAMBDA {
        const Index first = quarter * (4 * lanes);
        const auto rounded = [&](int v) KVATTN_LAMBDA {
          return simd::to_ints(simd::load_floats(values[r] + first + v * lanes) *
                               simd::splat(inverse[r]));
        };
        Dot::pack(factors[r] + first * Dot::factor_bytes,
                  {rounded(0), rounded(1), rounded(2), rounded(3)});
      });
      Ints sum = zero;
      for_cells<1, row_bytes / (4 * lanes)>([&](int, int v) KVATTN_LAMBDA {
        sum = Dot::add_centres(sum, Centre, simd::load_ints(factors[r] + v * (4 * lanes)));
      });
      centres[r] = sum;
    }
    simd::store(start, Dot::negated_totals(centres));
  }
};

/// The integer sums of a panel: R rows of a span, by N vectors of results.
template <class Dot, int R, int N>
class IntegerSums {
 public:
  KVATTN_INLINE explicit IntegerSums(const Span<Dot>& span) : span_(span) {
    for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA { sums_[r][n] = simd::splat(span.start[r]); });
  }

  /// Multiplies the quads `codes(n)` by the four factors from `first`.
  template <class Codes>
  KVATTN_INLINE void add(Index first, Codes codes) {
    typename Dot::Operand operands[N];
    for_cells<1, N>([&](int, int n) KVATTN_LAMBDA { operands[n] = Dot::codes(codes(n)); });
    for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA {
      const auto factors = Dot::factors(span_.factors[r] + first * Dot::factor_bytes);
      sums_[r][n] = Dot::add(sums_[r][n], operands[n], factors);
    });
  }

  /// In units of the row's factors.
  KVATTN_INLINE Floats total(int r, int n) const {
    return simd::to_floats(Dot::total(sums_[r][n]));
  }

 private:
  const Span<Dot>& span_;
  Ints sums_[R][N];
};

}  // namespace kvattn::detail::inline KVATTN_ABI
