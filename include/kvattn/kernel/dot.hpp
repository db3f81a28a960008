// Integer dot products of stored codes with rounded factors: queries, or weights.
//
// Each lane holds a quad: four unsigned codes that belong to one result. A step multiplies every
// lane by the same four factors. Sums are exact, and start at minus the centre code times the sum
// of the factors, so that they come out as if the codes were signed.
#pragma once

#include <kvattn/kernel/codes.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

/// The most factors that share a rounding unit and an integer sum. With that many, each half of a
/// split byte sum reaches at most 32 * 127 * 8, and so fits in an int16.
inline constexpr Index span_length = 64;

KVATTN_STEP Ints splat_quad(const std::byte* from) {
  std::int32_t quad = 0;
  std::memcpy(&quad, from, sizeof quad);
  return simd::splat(quad);
}

// A dot product says how factors are stored and multiplied. `factor_step` is the bytes from one
// factor to the next, and `pack` stores four vectors of them. It returns `sum`, plus what they take
// away from the start of the sums if codes lie around `centre`.

/// Any codes, and int16 factors, on products of words.
struct PairDot {
  static constexpr const char* name = "i16";
  static constexpr Index factor_bytes = 2;
  static constexpr Index factor_step = 2;
  static constexpr float largest_factor = 32767;
  static constexpr bool splits_sums = false;

  using Sum = Ints;
  struct Operand {
    Ints even;
    Ints odd;
  };

  KVATTN_STEP static Operand codes(Ints quads) {
    return {simd::even_bytes(quads), simd::odd_bytes(quads)};
  }
  KVATTN_STEP static Operand factors(const std::byte* four) {
    return {splat_quad(four), splat_quad(four + 4)};
  }
  KVATTN_STEP static Sum add(Sum sum, const Operand& a, const Operand& b) {
    return simd::dot_words(simd::dot_words(sum, a.even, b.even), a.odd, b.odd);
  }
  KVATTN_STEP static Ints total(Sum sum) { return sum; }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    for_cells<1, 2>([&](int, int half) KVATTN_LAMBDA {
      const Ints words = simd::pack_words(x[2 * half], x[2 * half + 1]);
      simd::store(to + half * (4 * lanes), words);
      // However the words meet the lanes, each is counted once.
      sum = simd::dot_words(sum, words, simd::splat(centre * 0x10001));
    });
    return sum;
  }
};

/// The same where products of signed bytes are faster. Each factor is a low and a high int8, which
/// have a sum each, and 128 is taken off every code.
struct TwoByteDot {
  static constexpr const char* name = "i16";
  static constexpr Index factor_bytes = 2;
  static constexpr Index factor_step = 1;
  static constexpr float largest_factor = 127 * 256;
  static constexpr bool splits_sums = false;

  struct Sum {
    Ints low;
    Ints high = simd::splat(0);
  };

  KVATTN_STEP static Ints codes(Ints quads) {
    return quads ^ simd::splat(static_cast<std::int32_t>(0x80808080));
  }
  KVATTN_STEP static Sum factors(const std::byte* four) {
    return {splat_quad(four), splat_quad(four + span_length)};
  }
  KVATTN_STEP static Sum add(const Sum& sum, Ints a, const Sum& b) {
    return {simd::dot_bytes(sum.low, a, b.low), simd::dot_bytes(sum.high, a, b.high)};
  }
  KVATTN_STEP static Ints total(const Sum& sum) { return sum.low + simd::shift_left(sum.high, 8); }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    Ints low[4];
    Ints high[4];
    for_cells<1, 4>([&](int, int v) KVATTN_LAMBDA {
      high[v] = (x[v] + simd::splat(128)) >> 8;
      low[v] = x[v] - simd::shift_left(high[v], 8);
      sum = sum + x[v] * simd::splat(centre - 128);
    });
    simd::store(to, simd::pack_bytes(low));
    simd::store(to + span_length, simd::pack_bytes(high));
    return sum;
  }
};

using WordDot =
    std::conditional_t<simd::byte_codes == simd::ByteCodes::any_signed, TwoByteDot, PairDot>;

/// 4-bit codes, and int8 factors: twice the products for each instruction.
struct ByteDot {
  static constexpr const char* name = "i8";
  static constexpr Index factor_bytes = 1;
  static constexpr Index factor_step = 1;
  static constexpr float largest_factor = 127;
  static constexpr bool splits_sums = simd::byte_codes == simd::ByteCodes::nibbles_split;

  using Sum = Ints;

  KVATTN_STEP static Ints codes(Ints quads) { return quads; }
  KVATTN_STEP static Ints factors(const std::byte* four) { return splat_quad(four); }
  KVATTN_STEP static Sum add(Sum sum, Ints a, Ints b) { return simd::dot_bytes(sum, a, b); }
  KVATTN_STEP static Ints total(Sum sum) { return splits_sums ? simd::sum_words(sum) : sum; }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    const Ints bytes = simd::pack_bytes(x);
    simd::store(to, bytes);
    return add(sum, simd::splat(centre * 0x01010101), bytes);
  }
};

/// The vectors of results in each row of a panel, some sums being two registers.
template <class Dot>
constexpr int integer_panel_width(int rows) {
  return rows > 2 && sizeof(typename Dot::Sum) > sizeof(Ints) ? 2 : panel_width(rows);
}

/// The factors of a span between the two passes that round them.
struct alignas(cache_line) Unrounded {
  float values[panel_rows][span_length];
  // One lane for each row:
  float inverse[lanes];     // of its unit
  float magnitudes[lanes];  // their sum, if it was asked for
};

/// Up to four rows of up to 64 factors, rounded against each row's largest magnitude.
template <class Dot>
struct alignas(cache_line) Span {
  static constexpr Index row_bytes = span_length * Dot::factor_bytes;

  std::byte factors[panel_rows][row_bytes];
  // One lane for each row:
  std::int32_t start[lanes];  // what its sums start from
  float unit[lanes];          // what a factor of 1 stands for
  float extra[lanes];         // the sum of its terms that bypass the rounding

  /// The first pass, over whole blocks. A factor is `value(r, block + i)` times the scale of
  /// `scaling(block, i)`, and a term the same times its middle. If factors are `Signed`, a NaN or
  /// an infinity ends up in the unit; else the terms must carry it. The `Scaling` is not const,
  /// because g++ would then move it through memory, in halves.
  template <int R, bool Signed, bool SumMagnitudes = false, class Value, class Scale>
  KVATTN_STEP void measure(Index length, Value value, Scale scaling, Unrounded& to) {
    const Ints floor = simd::as_ints(simd::splat(0x1p-100F));  // keeps the inverse finite
    Ints tops[R];
    Floats terms[R];
    Floats magnitudes[R];
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      tops[r] = floor;
      terms[r] = magnitudes[r] = simd::zero();
    });
    for (Index first = 0; first < length; first += block_tokens) {
      for_cells<1, block_tokens / lanes>([&](int, int v) KVATTN_LAMBDA {
        Scaling by = scaling(first, v * lanes);
        for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
          Floats x = value(r, first + v * lanes);
          Floats factor = x * by.scale;
          simd::store(to.values[r] + first + v * lanes, factor);
          tops[r] = simd::max(tops[r], Signed ? simd::magnitude(factor) : simd::as_ints(factor));
          if (SumMagnitudes) magnitudes[r] += simd::as_floats(simd::magnitude(factor));
          terms[r] = simd::fma(x, by.middle, terms[r]);
        });
      });
    }
    for (Index i = length; (i & (4 * lanes - 1)) != 0; i += lanes) {
      for_cells<R, 1>([&](int r, int)
                          KVATTN_LAMBDA { simd::store(to.values[r] + i, simd::zero()); });
    }
    const Floats top = simd::as_floats(fold_rows(tops, simd::max_ints));
    simd::store(to.inverse, simd::splat(Dot::largest_factor) / top);
    simd::store(unit, top * simd::splat(1 / Dot::largest_factor));
    simd::store(extra, fold_rows(terms, simd::add_floats));
    if (SumMagnitudes) simd::store(to.magnitudes, fold_rows(magnitudes, simd::add_floats));
  }

  /// The second pass, for codes around `Centre`.
  template <int R, int Centre>
  KVATTN_STEP void round(Index length, const Unrounded& from) {
    Ints centres[R];
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const Floats inverse = simd::splat(from.inverse[r]);
      Ints sum = simd::splat(0);
      for_cells<1, span_length / (4 * lanes)>([&](int, int pack) KVATTN_LAMBDA {
        const Index i = pack * (4 * lanes);
        if (pack > 0 && i >= length) return;
        const auto rounded = [&](int v) KVATTN_LAMBDA {
          return simd::to_ints(simd::load_floats(from.values[r] + i + v * lanes) * inverse);
        };
        sum = Dot::pack({rounded(0), rounded(1), rounded(2), rounded(3)},
                        factors[r] + i * Dot::factor_step, Centre, sum);
      });
      centres[r] = sum;
    });
    if constexpr (Dot::splits_sums) {
      const auto add = [](Ints a, Ints b) KVATTN_LAMBDA { return simd::add_words(a, b); };
      simd::store(start, add(~fold_rows(centres, add), simd::splat(0x10001)));  // negated by halves
    } else {
      simd::store(start, simd::splat(0) - fold_rows(centres, simd::add_ints));
    }
  }
};

/// The integer sums of a panel: R rows of a span, by N vectors of results.
template <class Dot, int R, int N>
class IntegerSums {
 public:
  KVATTN_STEP explicit IntegerSums(const Span<Dot>& span) : span_(span) {
    for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA {
      sums_[r][n] = typename Dot::Sum{simd::splat(span.start[r])};
    });
  }

  /// Multiplies the quads `codes(n)` by the four factors from `first`.
  template <class Codes>
  KVATTN_STEP void add(Index first, Codes codes) {
    decltype(Dot::codes(Ints{})) operands[N];
    for_cells<1, N>([&](int, int n) KVATTN_LAMBDA { operands[n] = Dot::codes(codes(n)); });
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const auto factors = Dot::factors(span_.factors[r] + first * Dot::factor_step);
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        sums_[r][n] = Dot::add(sums_[r][n], operands[n], factors);
      });
    });
  }

  /// In units of the row's factors.
  KVATTN_STEP Floats total(int r, int n) const { return simd::to_floats(Dot::total(sums_[r][n])); }

  /// That of the high nibbles, from the sums of whole cells and of their low nibbles.
  KVATTN_STEP Floats high_total(int r, int whole, int low) const {
    return simd::to_floats(((sums_[r][whole] - sums_[r][low]) >> 4) + simd::splat(span_.start[r]));
  }

 private:
  const Span<Dot>& span_;
  typename Dot::Sum sums_[R][N];
};

}  // namespace kvattn::detail::inline KVATTN_ABI
