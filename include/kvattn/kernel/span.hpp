// Spans: queries or weights, rounded to the factors of integer dot products. And the sums of those.
#pragma once

#include <kvattn/kernel/dot.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A span has four lines, each the factors of one row for one group. Rounding them costs much the
/// same however many are used, so a row that is alone brings four groups.
inline constexpr int span_lines = panel_rows;
constexpr int span_groups(Index rows) { return rows == 1 ? span_lines : 1; }

/// What is added to each of a line's factors before it is rounded, if it is dithered: offsets that
/// are spread evenly between -1/2 and 1/2, in bit-reversed order. Many factors of a third each then
/// round to a third of ones and two thirds of zeros, not all to zero. Zero stays zero.
struct alignas(cache_line) Dither {
  float offsets[span_length] = {};

  constexpr Dither() {
    for (int i = 0; i < span_length; ++i) {
      int reversed = 0;
      for (int bit = 1; bit < span_length; bit *= 2) reversed = 2 * reversed + (i / bit & 1);
      offsets[i] = (static_cast<float>(reversed) + 0.5F) / span_length - 0.5F;
    }
  }
};
inline constexpr Dither dither;

/// The factors of a span between the two passes that round them.
struct alignas(cache_line) Unrounded {
  float values[span_lines][span_length];
  // One lane for each line:
  float inverse[lanes];     // of its unit
  float magnitudes[lanes];  // their sum, if it was asked for
};

/// Lines of up to 64 factors, each rounded against its largest magnitude.
template <class Dot>
struct alignas(cache_line) Span {
  std::byte factors[span_lines][span_length * Dot::factor_bytes];
  // One lane for each line:
  std::int32_t start[lanes];  // what its sums start from
  float unit[lanes];          // what a factor of 1 stands for
  float extra[lanes];         // the sum of its terms that bypass the rounding

  /// The first pass, over whole blocks, for up to L lines. It calls `vectors(block, i, take)` once
  /// for each vector, in order, which calls `take(line, x, scaling)` with each line's from
  /// `block + i`. A factor is x times the scale, and a term x times the middle. If factors are
  /// `Signed`, a NaN or an infinity ends up in the unit. Else none may be negative, and the terms
  /// must carry it.
  template <int L, bool Signed, bool SumMagnitudes = false, class Vectors>
  KVATTN_STEP void measure(Index length, Unrounded& to, Vectors vectors) {
    Floats tops[L];
    Floats terms[L];
    Floats magnitudes[L];
    for_cells<L, 1>([&](int line, int) KVATTN_LAMBDA {
      tops[line] = simd::splat(0x1p-100F);  // keeps the inverse finite
      terms[line] = magnitudes[line] = simd::zero();
    });
    Index first = 0;
    do {
      for_cells<1, block_tokens / lanes>([&](int, int v) KVATTN_LAMBDA {
        // The `Scaling` is not const, because g++ would then move it through memory, in halves.
        vectors(first, v * lanes, [&](int line, Floats x, Scaling& by) KVATTN_LAMBDA {
          const Floats factor = x * by.scale;
          const Ints magnitude = simd::magnitude(factor);
          simd::store(to.values[line] + first + v * lanes, factor);
          tops[line] = Signed ? simd::as_floats(simd::max(simd::as_ints(tops[line]), magnitude))
                              : simd::max(factor, tops[line]);
          if (SumMagnitudes) magnitudes[line] += simd::as_floats(magnitude);
          terms[line] = simd::fma(x, by.middle, terms[line]);
        });
      });
      first = opaque(first + block_tokens);
    } while (first < length);
    // Where four vectors are more than a block, the second pass reads blocks in pairs.
    if (4 * lanes > block_tokens && (length & block_tokens) != 0) {
      for_cells<L, block_tokens / lanes>([&](int line, int v) KVATTN_LAMBDA {
        simd::store(to.values[line] + length + v * lanes, simd::zero());
      });
    }
    const Floats top = simd::as_floats(fold_rows(tops, simd::max_ints));
    simd::store(to.inverse, simd::splat(Dot::largest_factor) / top);
    simd::store(unit, top * simd::splat(1 / Dot::largest_factor));
    simd::store(extra, fold_rows(terms, simd::add_floats));
    if (SumMagnitudes) simd::store(to.magnitudes, fold_rows(magnitudes, simd::add_floats));
  }

  /// The second pass, for the first `lines` of L, and codes around `Centre`.
  template <int L, int Centre, bool Dithered = false>
  KVATTN_STEP void round(Index lines, Index length, const Unrounded& from) {
    Ints centres[L];
    for_cells<L, 1>([&](int line, int) KVATTN_LAMBDA { centres[line] = simd::splat(0); });
    const auto pack = [&](Index i, int vectors) KVATTN_LAMBDA {
      for_cells<L, 1>([&](int line, int) KVATTN_LAMBDA {
        if (line > 0 && line >= lines) return;
        const Floats inverse = simd::splat(from.inverse[line]);
        const auto rounded = [&](int v) KVATTN_LAMBDA {
          if (v >= vectors) return simd::splat(0);
          const Floats x = simd::load_floats(from.values[line] + i + v * lanes);
          if (!Dithered) return simd::to_ints(x * inverse);
          return simd::to_ints(
              simd::fma(x, inverse, simd::load_floats(dither.offsets + i + v * lanes)));
        };
        centres[line] = Dot::pack({rounded(0), rounded(1), rounded(2), rounded(3)},
                                  factors[line] + i * Dot::factor_step, Centre, centres[line]);
      });
    };
    if constexpr (4 * lanes < span_length) {
      for (Index i = 0; i < length; i += 4 * lanes) pack(i, 4);
    } else if (length > 2 * lanes) {
      pack(0, 4);
    } else {
      pack(0, 2);
    }
    if constexpr (Dot::splits_sums) {
      const auto add = [](Ints a, Ints b) KVATTN_LAMBDA { return simd::add_words(a, b); };
      simd::store(start, add(~fold_rows(centres, add), simd::splat(0x10001)));  // negated by halves
    } else {
      simd::store(start, simd::splat(0) - fold_rows(centres, simd::add_ints));
    }
  }
};

/// The integer sums of a panel: R rows by N vectors of results. A row that is alone may be any
/// `line` of its span.
template <class Dot, int R, int N>
class IntegerSums {
 public:
  KVATTN_STEP IntegerSums(const Span<Dot>& span, Index line)
      : span_(span), line_(span_groups(R) == 1 ? 0 : line), factors_(span.factors[line_]) {
    for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA { sums_[r][n] = typename Dot::Sum{start(r)}; });
  }

  /// Multiplies the quads `codes(n)` by the four factors from `first`.
  template <class Codes>
  KVATTN_STEP void add(Index first, Codes codes) {
    decltype(Dot::codes(Ints{})) operands[N];
    for_cells<1, N>([&](int, int n) KVATTN_LAMBDA { operands[n] = Dot::codes(codes(n)); });
    for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
      const std::byte* const four =
          factors_ + first * Dot::factor_step + r * Index{sizeof(span_.factors[0])};
      const auto factors = Dot::factors(four);
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        sums_[r][n] = Dot::add(sums_[r][n], operands[n], factors);
      });
    });
  }

  /// Moves past some factors, so that `add` counts from the next.
  KVATTN_STEP void skip(Index factors) { factors_ = opaque(factors_ + factors * Dot::factor_step); }

  KVATTN_STEP Floats unit(int r) const { return simd::splat(span_.unit[line_ + r]); }
  KVATTN_STEP Floats extra(int r) const { return simd::splat(span_.extra[line_ + r]); }

  /// In the row's unit.
  KVATTN_STEP Floats total(int r, int n) const { return simd::to_floats(Dot::total(sums_[r][n])); }

  /// That of the high nibbles, from the sums of whole cells and of their low nibbles.
  KVATTN_STEP Floats high_total(int r, int whole, int low) const {
    const Ints sixteenfold = Dot::total(sums_[r][whole]) - Dot::total(sums_[r][low]);
    return simd::to_floats((sixteenfold >> 4) + start(r));
  }

 private:
  KVATTN_STEP Ints start(int r) const { return simd::splat(span_.start[line_ + r]); }

  const Span<Dot>& span_;
  Index line_;
  const std::byte* factors_;
  typename Dot::Sum sums_[R][N];
};

}  // namespace kvattn::detail::inline KVATTN_ABI
