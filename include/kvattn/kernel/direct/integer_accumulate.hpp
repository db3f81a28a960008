// Accumulates integer values, without dequantizing them. For each dim d of a group:
//
//   outputs[r][d] += unit[r] * sum over t of factors[r][t] * (codes[t][d] - centre)
//                    + sum over t of weights[r][t] * offset[t]
//   factors[r][t]  = round(weights[r][t] * scale[t] / unit[r])
//
// weights are [R][64] and outputs [R][D]; scales and offsets are [group][token]. The scale joins
// the weight before rounding, so a token with a large weight and a tiny value does not take the
// others' precision. Factors are int16, unless the caller has asked for less: in a byte, only
// dithering keeps the sum of those that are under 1/510 of a tile's largest.
#pragma once

#include <kvattn/kernel/direct/factors.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A tile's weights for some groups, rounded the same way for every arrangement.
template <class F, int R, class Dot>
class RoundedWeights {
 public:
  /// Each stage ends in a long chain of dependent steps, and taking eight sets in a row overlaps
  /// them. A set that holds several groups is as a rule the whole head.
  static constexpr int per_set = groups_per_set(R);
  static constexpr Index most_sets = per_set > 1 ? 1 : 8;
  static constexpr Index most_groups = most_sets * per_set;

  KVATTN_KERNEL KVATTN_NOINLINE RoundedWeights(const Geometry& geometry, const Tile& tile,
                                               Range groups, const float* weights) {
    const Index tokens = tile.tokens;
    const Index length = round_up(tokens, block_tokens);
    const Index count = groups.end - groups.first;
    const Index stride = geometry.scale_group_stride;
    const Index sets = per_set > 1 ? 1 : count;
    Unrounded unrounded[most_sets];
    for (Index s = 0; s < sets; ++s) {
      prefetch_steps(*tile.ahead, per_set);
      const Planes* scales = tile.blocks;
      const auto vectors = [&](Index block, Index t, auto take) KVATTN_LAMBDA {
        Floats x[R];
        unroll<R>([&](int r) KVATTN_LAMBDA {
          x[r] = simd::load_floats(weights + r * tile_tokens + block + t);
        });
        unroll<per_set>([&](int g) KVATTN_LAMBDA {
          if (g > 0 && g >= count) return;
          Scaling by = load_centred<F>(*scales, (groups.first + s + g) * stride + t * scale_bytes);
          if (block == round_down(tokens, block_tokens)) [[unlikely]] {
            // A weight of zero would not cancel a NaN in spare memory.
            by.scale = simd::keep_first(by.scale, within_block(tokens) - t, simd::zero());
            by.offset = simd::keep_first(by.offset, within_block(tokens) - t, simd::zero());
          }
          unroll<R>([&](int r) KVATTN_LAMBDA { take(g * R + r, x[r], by); });
        });
        if (t + lanes == block_tokens) ++scales;
      };
      // Only a format without offsets may have negative scales.
      sets_[s].template measure<per_set * R, !F::has_offsets>(length, unrounded[s], vectors);
    }
    for (Index s = 0; s < sets; ++s) {
      prefetch_steps(*tile.ahead, per_set);
      const Index slices = per_set > 1 ? count * R : R;
      sets_[s].template round<per_set * R, F::centre, /*Dithered=*/true>(slices, length,
                                                                         unrounded[s]);
    }
  }

  /// Empty sums for group `i` of them.
  template <int N>
  KVATTN_STEP IntegerSums<Dot, R, N> sums(Index i) const {
    return {sets_[per_set > 1 ? 0 : i], i};
  }

 private:
  FactorSet<Dot> sets_[most_sets];
};

/// `InBytes` needs a format with offsets, as only those have no negative scales.
template <class F, class Loader, bool InBytes = false, class Unit = void>
class IntegerAccumulate {
  template <int R>
  using Dot = std::conditional_t<InBytes, WeightByteDot<F::centre>, WordDot<R, Unit>>;

 public:
  static constexpr TileKernel describe() {
    return {.product = Dot<1>::name,
            .shape = integer_shape,
            .panels = panels_of<IntegerAccumulate, 1, 2, 3, 4>,
            .fits = fits};
  }

  /// Only `Tiled` leaves room for a vector to reach past its group's last column.
  static bool fits(const Geometry& values) { return tiled || values.columns % lanes == 0; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& values, const Tile& tile, const Panel& panel) {
    KVATTN_ASSERT(panel.rows == R && fits(values));
    using Weights = RoundedWeights<F, R, Dot<R>>;
    constexpr int most = integer_panel_width<Dot<R>>(R) / per_cell;
    for (Index first = 0; first < values.groups; first += Weights::most_groups) {
      const Range groups{first, lesser(first + Weights::most_groups, values.groups)};
      const Weights weights(values, tile, groups, panel.scores);
      const auto add = [&]<int N>(Constant<N>, Index column, auto... count) KVATTN_LAMBDA {
        add_columns<N, per_cell>(values, tile, panel, groups, weights, column, count...);
      };
      if constexpr (tiled && per_cell == 2) {
        if (values.group == lanes) {  // its low and its high nibbles fill one vector together
          add_columns<1, 1>(values, tile, panel, groups, weights, 0);
          continue;
        }
      }
      for_all_vectors<most, 1, /*Rest=*/tiled>(values.columns, add);
    }
  }

 private:
  static constexpr int per_cell = F::per_cell;
  static constexpr bool tiled = Loader::is_tiled;
  /// The high nibbles are not unpacked: their sum follows from that of the whole cells, less that
  /// of the low nibbles. That needs products which take the cells as unsigned.
  static constexpr bool whole_cells =
      per_cell == 2 && !InBytes && simd::byte_codes != simd::ByteCodes::any_signed;

  /// N vectors of each group's cells, from `column` on, each of which makes `Nibbles` vectors of
  /// dims. A `count`, if there is one, is the number of lanes that belong to the group.
  template <int N, int Nibbles, int R, class... Count>
  KVATTN_STEP static void add_columns(const Geometry& values, const Tile& tile, const Panel& panel,
                                      Range groups, const RoundedWeights<F, R, Dot<R>>& weights,
                                      Index column, Count... count) {
    const Loader loader(values);
    const Index* const offsets = tile.offsets->codes;
    const Index used = ceil_div(tile.tokens, block_tokens);
    for (Index group = groups.first; group < groups.end; ++group) {
      auto sums = weights.template sums<N * Nibbles>(group - groups.first);
      const Index at = group * values.group_stride + column * loader.column_stride();
      for (Index b = 0; b < used; ++b) {
        keep_pace<N * Nibbles * lanes * block_tokens / per_cell>(*tile.ahead, b);
        add_block<N, Nibbles>(sums, loader, Loader::codes_of(tile, to_size(b)) + at,
                              offsets + b * block_tokens,
                              R == 1 ? tile.tokens - b * block_tokens : block_tokens);
      }
      add_outputs<R, N, Nibbles>(sums, panel.data + group * values.group + column, panel.stride,
                                 values.columns, count...);
    }
  }

  /// Sums over a block, or over its first half if no more `tokens` are left.
  template <int N, int Nibbles, class Sums>
  KVATTN_STEP static void add_block(Sums& sums, const Loader& loader, const std::byte* cells,
                                    const Index* offsets, Index tokens) {
    // Unrolled, emulated dot products would run out of registers.
    KVATTN_UNROLL_BY(simd::emulates_dots ? 1 : 4)
    for (Index token = 0; token < block_tokens; token += 4 * Loader::steps) {
      if (token == block_tokens / 2 && tokens <= token) return;
      Ints quads[N][Loader::steps];
      unroll<N>([&](int n) KVATTN_LAMBDA {
        const std::byte* const from = cells + n * lanes * loader.column_stride();
        if constexpr (Nibbles < per_cell) {
          quads[n][0] = loader.load_both_nibbles(from, token);
        } else {
          loader.load(from, offsets, token, quads[n]);
        }
      });
      unroll<Loader::steps>([&](int step) KVATTN_LAMBDA {
        sums.add(token + Index{4} * step, [&](int i) KVATTN_LAMBDA {
          const Ints quad = quads[i / Nibbles][step];
          return whole_cells && i % 2 == 1 ? quad : unsigned_codes<F>(quad, i % Nibbles);
        });
      });
    }
    sums.skip(block_tokens);
  }

  /// The dims of the high nibbles lie `columns` after those of the low ones.
  template <int R, int N, int Nibbles, class Sums, class... Count>
  KVATTN_STEP static void add_outputs(const Sums& sums, float* outputs, Index row_stride,
                                      Index columns, Count... count) {
    unroll<R>([&](int r) KVATTN_LAMBDA {
      const Floats unit = sums.unit(r);
      const Floats offset = sums.offset_term(r);
      unroll<N, Nibbles>([&](int n, int nibble) KVATTN_LAMBDA {
        Floats total = sums.total(r, n * Nibbles + nibble);
        if constexpr (whole_cells && Nibbles == 2) {
          if (nibble == 1) total = sums.high_total(r, 2 * n + 1, 2 * n);
        }
        Floats x = simd::fma(total, unit, offset);
        if constexpr (sizeof...(count) > 0) x = simd::keep_first(x, count..., simd::zero());
        add_to(outputs + nibble * columns + n * lanes, x);
      });
      outputs += row_stride;
    });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
