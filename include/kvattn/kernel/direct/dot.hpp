// Integer dot products of stored codes with rounded factors: queries, or weights.
//
//   sum[lane] += codes[lane][0..3] . factors[0..3]
//
// Each lane holds a quad of unsigned codes, and every lane meets the same four factors. Sums are
// exact. They start at -centre * (the sum of the factors), and so come out as if codes were signed.
#pragma once

#include <kvattn/kernel/load/codes.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// A slice is the factors that share a rounding unit and an integer sum. At this length, each half
/// of a split byte sum reaches at most 32 * 127 * 8, and so fits in an int16.
inline constexpr Index slice_length = 64;

// Each type below says how factors are stored and multiplied. `factor_step` is the bytes from one
// factor to the next, and `depth` the factors of one product. `pack` stores four vectors of
// factors, and returns `sum` with `centre` times each factor added to one of its lanes.

/// The largest int16 factor is one that two int8 can make, so that both ways give the same sums.
struct WordFactors {
  static constexpr const char* name = "i16";
  static constexpr Index factor_bytes = 2;
  static constexpr Index depth = 4;
  static constexpr float largest_factor = 127 * 256;
  static constexpr bool splits_sums = false;
};

/// Any codes, and int16 factors, on products of words.
struct PairDot : WordFactors {
  static constexpr Index factor_step = 2;

  using Sum = Ints;
  struct Operand {
    Ints even;
    Ints odd;
  };

  KVATTN_STEP static Operand codes(Ints quads) {
    return {simd::even_bytes(quads), simd::odd_bytes(quads)};
  }
  KVATTN_STEP static Operand factors(const std::byte* four) {
    return {simd::splat_quad(four), simd::splat_quad(four + 4)};
  }
  KVATTN_STEP static Sum add(Sum sum, const Operand& a, const Operand& b) {
    return simd::dot_words(simd::dot_words(sum, a.even, b.even), a.odd, b.odd);
  }
  KVATTN_STEP static Ints total(Sum sum) { return sum; }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    unroll<2>([&](int half) KVATTN_LAMBDA {
      const Ints words = simd::pack_words(x[2 * half], x[2 * half + 1]);
      simd::store_ints(to + half * (4 * lanes), words);
      // However the words meet the lanes, each is counted once.
      sum = simd::dot_words(sum, words, simd::splat(centre * 0x10001));
    });
    return sum;
  }
};

/// Any codes, and int16 factors, on products of bytes. Each factor is a low and a high int8, which
/// have a sum each. Where those products are signed, 128 is taken off every code.
struct TwoByteDot : WordFactors {
  static constexpr Index factor_step = 1;
  static constexpr int shift = simd::byte_codes == simd::ByteCodes::any_signed ? 128 : 0;

  struct Sum {
    Ints low;
    Ints high = simd::splat(0);
  };
  struct Factors {
    simd::Quad low;
    simd::Quad high;
  };

  KVATTN_STEP static Ints codes(Ints quads) {
    return shift == 0 ? quads : quads ^ simd::splat(static_cast<std::int32_t>(0x80808080));
  }
  KVATTN_STEP static Factors factors(const std::byte* four) {
    return {simd::load_quad(four), simd::load_quad(four + slice_length)};
  }
  KVATTN_STEP static Sum add(const Sum& sum, Ints a, const Factors& b) {
    return {simd::dot_bytes(sum.low, a, b.low), simd::dot_bytes(sum.high, a, b.high)};
  }
  KVATTN_STEP static Ints total(const Sum& sum) { return sum.low + simd::shift_left(sum.high, 8); }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    Sum bytes;
    simd::split_bytes(x, bytes.low, bytes.high);
    simd::store_ints(to, bytes.low);
    simd::store_ints(to + slice_length, bytes.high);
    return sum + ((x[0] + x[1]) + (x[2] + x[3])) * simd::splat(centre - shift);
  }
};

/// int16 factors for a panel of R rows, by the faster of those two. A lone row shares the unpacking
/// of codes into words with no other, so with VNNI it gains a tenth by products of bytes.
template <int R>
using VectorWordDot =
    std::conditional_t<simd::byte_codes == simd::ByteCodes::any_signed ||
                           (R == 1 && simd::byte_codes == simd::ByteCodes::any_unsigned &&
                            !simd::emulates_dots),
                       TwoByteDot, PairDot>;

template <class Unit>
struct UnitDot;  // in unit/direct.hpp

/// The same, or else on a matrix `Unit`.
template <int R, class Unit = void>
using WordDot = std::conditional_t<std::is_void_v<Unit>, VectorWordDot<R>, UnitDot<Unit>>;

/// 4-bit keys, and int8 factors: twice the products for each instruction.
struct ByteDot {
  static constexpr const char* name = "i8";
  static constexpr Index factor_bytes = 1;
  static constexpr Index depth = 4;
  static constexpr Index factor_step = 1;
  static constexpr float largest_factor = 127;
  static constexpr bool splits_sums = simd::byte_codes == simd::ByteCodes::nibbles_split;

  using Sum = Ints;

  KVATTN_STEP static Ints codes(Ints quads) { return quads; }
  KVATTN_STEP static simd::Quad factors(const std::byte* four) { return simd::load_quad(four); }
  KVATTN_STEP static Sum add(Sum sum, Ints a, auto b) { return simd::dot_bytes(sum, a, b); }
  KVATTN_STEP static Ints total(Sum sum) { return splits_sums ? simd::sum_words(sum) : sum; }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    const Ints bytes = simd::pack_bytes(x);
    simd::store_ints(to, bytes);
    return add(sum, simd::splat(centre * 0x01010101), bytes);
  }
};

/// Weights as unsigned bytes, with `has_byte_dots`. It is then the codes that are signed, so
/// 8-bit ones are less their `Centre`.
template <int Centre>
struct WeightByteDot : ByteDot {
  static constexpr float largest_factor = 255;
  static constexpr int shift = Centre == 128 ? 128 : 0;

  KVATTN_STEP static Ints codes(Ints quads) { return shift == 0 ? quads : flipped(quads); }
  KVATTN_STEP static Sum add(Sum sum, Ints a, Ints b) { return simd::dot_bytes(sum, b, a); }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    const Ints half = simd::splat(128);
    const Ints bytes =
        flipped(simd::pack_bytes({x[0] - half, x[1] - half, x[2] - half, x[3] - half}));
    simd::store_ints(to, bytes);
    return shift != 0 ? sum : add(sum, simd::splat(centre * 0x01010101), bytes);
  }

  KVATTN_STEP static Ints flipped(Ints bytes) {
    return bytes ^ simd::splat(bits_as<std::int32_t>(0x80808080U));
  }
};

/// As `panel_width`, where a sum may take two registers.
template <class Dot>
constexpr int integer_panel_width(int rows) {
  return rows > 2 && sizeof(typename Dot::Sum) > sizeof(Ints) ? 2 : panel_width(rows);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
