// Rounds queries or weights to the integer factors of dot products, and keeps the sums of those.
//
//   unit = max |x[i] * scale[i]| / largest_factor      factors[i] = round(x[i] * scale[i] / unit)
//   offset_term = sum over i of x[i] * offset[i]
//
// That is done for each slice: the up to 64 factors of one row for one group. A set is four slices,
// which are rounded together, as [slice][factor]. They belong to the rows of a panel, or to four
// groups of a lone row.
#pragma once

#include <kvattn/kernel/direct/dot.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr int set_slices = 4;

/// Rounding a set costs much the same however many of its slices are used. So a lone row fills them
/// with four groups, which spares an eighth of its time in `U4<32>`.
constexpr int groups_per_set(Index rows) { return rows == 1 ? set_slices : 1; }

/// The panels of integer kernels are a set of rows. A job has 48, for the same reason as in floats.
inline constexpr KernelShape integer_shape = {
    .panel_rows = set_slices, .job_panels = 12, .reads_whole_blocks = true};

/// What is added to each of a slice's factors before it is rounded, if it is dithered: offsets that
/// are spread evenly between -1/2 and 1/2, in bit-reversed order. Many factors of a third each then
/// round to a third of ones and two thirds of zeros, not all to zero. Zero stays zero.
struct alignas(cache_line) Dither {
  float offsets[slice_length] = {};

  constexpr Dither() {
    for (int i = 0; i < slice_length; ++i) {
      int reversed = 0;
      for (int bit = 1; bit < slice_length; bit *= 2) reversed = 2 * reversed + (i / bit & 1);
      offsets[i] = (static_cast<float>(reversed) + 0.5F) / slice_length - 0.5F;
    }
  }
};
inline constexpr Dither dither;

/// The factors of a set between the two stages that round them.
struct alignas(cache_line) Unrounded {
  float values[set_slices][slice_length];
  // One lane for each slice:
  float inverse[lanes];     // of its unit
  float magnitudes[lanes];  // their sum, if it was asked for
};

/// Slices of up to 64 factors, each rounded against its largest magnitude.
template <class Dot>
struct alignas(cache_line) FactorSet {
  std::byte factors[set_slices][slice_length * Dot::factor_bytes];
  // One lane for each slice:
  std::int32_t start[lanes];  // what its sums start from
  float unit[lanes];          // what a factor of 1 stands for
  float offset_term[lanes];   // the sum of its terms that bypass the rounding

  /// The first stage, for up to L slices of whole blocks, finds the units and the offset terms. For
  /// each vector in turn it calls `vectors(block, i, take)`, which must call
  /// `take(slice, x, scaling)` with each slice's numbers from `block + i`. If factors are `Signed`,
  /// a NaN or an infinity ends up in the unit. Otherwise none may be negative, and the offset term
  /// carries the NaN.
  template <int L, bool Signed, bool SumMagnitudes = false, class Vectors>
  KVATTN_STEP void measure(Index length, Unrounded& to, Vectors vectors) {
    Floats tops[L];
    Floats terms[L];
    Floats magnitudes[L];
    unroll<L>([&](int slice) KVATTN_LAMBDA {
      tops[slice] = simd::splat(0x1p-100F);  // keeps the inverse finite
      terms[slice] = magnitudes[slice] = simd::zero();
    });
    Index first = 0;
    do {
      unroll<block_tokens / lanes>([&](int v) KVATTN_LAMBDA {
        // The `Scaling` is not const, because g++ would then move it through memory, in halves.
        vectors(first, v * lanes, [&](int slice, Floats x, Scaling& by) KVATTN_LAMBDA {
          const Floats factor = x * by.scale;
          const Ints magnitude = simd::magnitude(factor);
          simd::store_floats(to.values[slice] + first + v * lanes, factor);
          tops[slice] = Signed ? simd::as_floats(simd::max(simd::as_ints(tops[slice]), magnitude))
                               : simd::max(factor, tops[slice]);
          if (SumMagnitudes) magnitudes[slice] += simd::as_floats(magnitude);
          terms[slice] = simd::fma(x, by.offset, terms[slice]);
        });
      });
      first = opaque(first + block_tokens);
    } while (first < length);
    // Where four vectors are more than a block, the second stage reads blocks in pairs.
    if (4 * lanes > block_tokens && (length & block_tokens) != 0) {
      unroll<L, block_tokens / lanes>([&](int slice, int v) KVATTN_LAMBDA {
        simd::store_floats(to.values[slice] + length + v * lanes, simd::zero());
      });
    }
    const Floats top = reduce_rows(tops, simd::max_ints);
    simd::store_floats(to.inverse, simd::splat(Dot::largest_factor) / top);
    simd::store_floats(unit, top * simd::splat(1 / Dot::largest_factor));
    simd::store_floats(offset_term, reduce_rows(terms, simd::add_floats));
    if (SumMagnitudes) simd::store_floats(to.magnitudes, reduce_rows(magnitudes, simd::add_floats));
  }

  /// The second stage rounds the first `slices` of L, for codes around `Centre`.
  template <int L, int Centre, bool Dithered = false>
  KVATTN_STEP void round(Index slices, Index length, const Unrounded& from) {
    Ints centres[L];
    unroll<L>([&](int slice) KVATTN_LAMBDA { centres[slice] = simd::splat(0); });
    const auto pack = [&](Index i, int vectors) KVATTN_LAMBDA {
      unroll<L>([&](int slice) KVATTN_LAMBDA {
        if (slice > 0 && slice >= slices) return;
        const Floats inverse = simd::splat(from.inverse[slice]);
        const auto rounded = [&](int v) KVATTN_LAMBDA {
          if (v >= vectors) return simd::splat(0);
          const Floats x = simd::load_floats(from.values[slice] + i + v * lanes);
          const Floats offset = simd::load_floats(dither.offsets + i + v * lanes);
          return simd::to_ints(Dithered ? simd::fma(x, inverse, offset) : x * inverse);
        };
        centres[slice] = Dot::pack({rounded(0), rounded(1), rounded(2), rounded(3)},
                                   factors[slice] + i * Dot::factor_step, Centre, centres[slice]);
      });
    };
    if constexpr (4 * lanes < slice_length) {
      for (Index i = 0; i < length; i += 4 * lanes) pack(i, 4);
    } else if (length > 2 * lanes) {
      pack(0, 4);
    } else {
      pack(0, 2);
    }
    if constexpr (Dot::splits_sums) {
      const auto add = [](Ints a, Ints b) KVATTN_LAMBDA { return simd::add_words(a, b); };
      // Negated by halves.
      simd::store_ints(start, add(~reduce_rows(centres, add), simd::splat(0x10001)));
    } else {
      simd::store_ints(start, simd::splat(0) - reduce_rows(centres, simd::add_ints));
    }
  }
};

/// The integer sums of a panel: R rows by N vectors of results. A lone row may have any
/// `slice` of its set.
template <class Dot, int R, int N>
class IntegerSums {
 public:
  KVATTN_STEP IntegerSums(const FactorSet<Dot>& set, Index slice)
      : set_(set), slice_(groups_per_set(R) == 1 ? 0 : slice), factors_(set.factors[slice_]) {
    unroll<R, N>([&](int r, int n) KVATTN_LAMBDA { sums_[r][n] = typename Dot::Sum{start(r)}; });
  }

  /// Multiplies the quads `codes(n)` by the four factors from `first`. A `Dot` that takes two quads
  /// at once must be given them in turn.
  template <class Codes>
  KVATTN_STEP void add(Index first, Codes codes) {
    if constexpr (Dot::depth == 4) {
      multiply(first, [&](int n) KVATTN_LAMBDA { return Dot::codes(codes(n)); });
    } else if (first % Dot::depth == 0) {
      unroll<N>([&](int n) KVATTN_LAMBDA { waiting_[n] = codes(n); });
    } else {
      multiply(first - 4, [&](int n) KVATTN_LAMBDA { return Dot::codes(waiting_[n], codes(n)); });
    }
  }

  /// Moves past some factors, so that `add` counts from the next.
  KVATTN_STEP void skip(Index factors) { factors_ = opaque(factors_ + factors * Dot::factor_step); }

  KVATTN_STEP Floats unit(int r) const { return simd::splat(set_.unit[slice_ + r]); }
  KVATTN_STEP Floats offset_term(int r) const { return simd::splat(set_.offset_term[slice_ + r]); }

  /// In the row's unit.
  KVATTN_STEP Floats total(int r, int n) const { return simd::to_floats(Dot::total(sums_[r][n])); }

  /// The total of the high nibbles, from the sums of whole cells and of their low nibbles.
  KVATTN_STEP Floats high_total(int r, int whole, int low) const {
    const Ints sixteenfold = Dot::total(sums_[r][whole]) - Dot::total(sums_[r][low]);
    return simd::to_floats((sixteenfold >> 4) + start(r));
  }

 private:
  template <class Operand>
  KVATTN_STEP void multiply(Index first, Operand operand) {
    decltype(operand(0)) operands[N];
    unroll<N>([&](int n) KVATTN_LAMBDA { operands[n] = operand(n); });
    const std::byte* const four = factors_ + first * Dot::factor_step;
    unroll<R>([&](int r) KVATTN_LAMBDA {
      const auto by = Dot::factors(four + r * Index{sizeof(set_.factors[0])});
      unroll<N>([&](int n) KVATTN_LAMBDA { sums_[r][n] = Dot::add(sums_[r][n], operands[n], by); });
    });
  }

  KVATTN_STEP Ints start(int r) const { return simd::splat(set_.start[slice_ + r]); }

  const FactorSet<Dot>& set_;
  Index slice_;
  const std::byte* factors_;
  typename Dot::Sum sums_[R][N];
  struct Nothing {};
  [[no_unique_address]] std::conditional_t<Dot::depth == 4, Nothing, Ints[N]> waiting_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
