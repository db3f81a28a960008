// The products of matrix kernels, and the rounding of their operands.
//
// A step multiplies 32 bits of a row by 32 bits of each lane: one float, or a pair of 16-bit
// numbers from two successive indices of the summed axis. Pairs are made in place, from what
// unpack.hpp left:
//
//   cells[k][lane] = (round(cells[2k][lane]), round(cells[2k + 1][lane]))
//
// A row of queries or weights is rounded to 16-bit numbers in their order.
#pragma once

#include <kvattn/kernel/direct/factors.hpp>
#include <kvattn/kernel/matrix/unpack.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Makes the pairs of `count` indices of the summed axis, with `width` floats each, by
/// `pair(k, i, first, second)` for the vector at `i` of k and k + 1. An odd last one gets zeros.
template <class Pair>
KVATTN_STEP void make_pairs(float* cells, Index stride, Index count, Index width, Pair pair) {
  if (count % 2 != 0) std::memset(cells + count * stride, 0, to_size(stride) * sizeof(float));
  for (Index k = 0; k < count; k += 2) {
    for (Index i = 0; i < width; i += lanes) {
      const float* const from = cells + k * stride + i;
      const Floats both = pair(k, i, simd::load_floats(from), simd::load_floats(from + stride));
      simd::store_floats(cells + k / 2 * stride + i, both);
    }
  }
}

struct MatrixFloats : FloatProducts<F32Traits> {
  using Sum = Floats;
  static constexpr bool is_integer = false;
  KVATTN_STEP static Sum zero() { return simd::zero(); }
};

struct MatrixBFloats : BFloatProducts {
  using Sum = Floats;
  static constexpr bool is_integer = false;
  KVATTN_STEP static Sum zero() { return simd::zero(); }

  KVATTN_KERNEL static void round_keys(const PackedTile& keys) {
    make_pairs(keys.cells, packed_key_stride, keys.dim, tile_tokens, round_pair);
  }
  KVATTN_KERNEL static void round_values(const PackedTile& values) {
    // The largest floats would round to infinity, which a hidden token's weight of zero does not
    // cancel.
    const auto clamp = [](Floats x) KVATTN_LAMBDA {
      const Floats limit = simd::splat(0x1.fep127F);
      const Floats clamped = simd::min(simd::max(x, simd::zero() - limit), limit);
      return simd::fma(x, simd::splat(0x1p-60F), clamped);  // keeps NaN and infinity
    };
    make_pairs(values.cells, padded_dim(values.dim), values.tokens, values.dim,
               [&](Index k, Index i, Floats a, Floats b)
                   KVATTN_LAMBDA { return round_pair(k, i, clamp(a), clamp(b)); });
  }

  KVATTN_STEP static void round_weights(const PackedTile& values, float* weights, Index rows) {
    pack_weights(weights, rows, values.tokens);
  }

 private:
  static constexpr auto round_pair = [](Index, Index, Floats a, Floats b) KVATTN_LAMBDA {
    return simd::pair_bfloats(simd::round_factors(a), simd::round_factors(b));
  };
};

/// int16 products with exact int32 sums. Each operand is a multiple of a unit:
///
///   keys with groups   the stored codes, with their own scales and offsets: nothing is rounded
///   other keys         a unit for each token, as its scale
///   queries            a unit for each group of a row; the row ends with [group][unit, sum]
///   values             a unit for each token, which joins the weights before they are rounded
///   weights            a unit for each row, in its last float
struct MatrixWords {
  using Sum = Ints;
  static constexpr const char* name = "i16";
  static constexpr Index depth = 2;
  static constexpr bool is_integer = true;

  KVATTN_STEP static Sum zero() { return simd::splat(0); }
  KVATTN_STEP static Ints add(Floats a, Floats b, Ints sum) {
    return simd::dot_words(sum, simd::as_ints(a), simd::as_ints(b));
  }

  static Index group_of(const PackedTile& keys) { return keys.group > 0 ? keys.group : keys.dim; }
  /// In floats, from the start of a rounded query.
  static Index units_start(const PackedTile& keys) { return padded_dim(keys.dim) / 2; }
  static Index query_bytes(const PackedTile& keys) {
    return round_up(4 * (units_start(keys) + 2 * (keys.dim / group_of(keys))), cache_line);
  }

  KVATTN_KERNEL static void round_queries(const PackedTile& keys, const Panel& panel) {
    const Index group = group_of(keys);
    const float largest = keys.group > 0 ? largest_factor(128, group) : largest_of_both(group);
    for (Index r = 0; r < panel.rows; ++r) {
      std::byte* const to = panel.packed + r * panel.packed_stride;
      float* units = reinterpret_cast<float*>(to) + units_start(keys);
      for (Index first = 0; first < keys.dim; first += group, units += 2) {
        const float* const from = panel.data + r * panel.stride + first;
        Ints top = simd::splat(least_top);
        Floats sum = simd::zero();
        for (Index d = 0; d < group; d += lanes) {
          top = simd::max(top, simd::magnitude(load_some(from + d, group - d)));
          sum = sum + load_some(from + d, group - d);
        }
        const float magnitude = simd::reduce(simd::as_floats(top), simd::max_ints);
        units[0] = magnitude / largest;
        units[1] = simd::reduce(sum, simd::add_floats);
        for (Index d = 0; d < group; d += lanes) {
          store_rounded(to + 2 * (first + d),
                        load_some(from + d, group - d) * simd::splat(largest / magnitude));
        }
      }
    }
  }

  /// Sets the units of a vector of keys, so that their `lengths` become the largest word. No
  /// rounded query is so long that its product with one could overflow, and a key with a few large
  /// dims keeps two more bits than if its unit followed those. Returns their inverses.
  KVATTN_STEP static Floats scale_keys(const PackedTile& keys, Index t, Floats lengths) {
    const Floats length =
        simd::as_floats(simd::max(simd::magnitude(lengths), simd::splat(least_top)));
    simd::store_floats(keys.scales + t, length * simd::splat(1 / largest_word));
    simd::store_floats(keys.scales + tile_tokens + t, simd::zero());
    return simd::splat(largest_word) / length;
  }

  /// For keys without groups.
  KVATTN_KERNEL static void round_keys(const PackedTile& keys) {
    constexpr int vectors = 4;
    alignas(cache_line) float inverses[tile_tokens];
    for (Index t = 0; t < tile_tokens; t += vectors * lanes) {
      const auto for_cells = [&](auto use) KVATTN_LAMBDA {
        for (Index d = 0; d < keys.dim; ++d) {
          unroll<vectors>([&](int v) KVATTN_LAMBDA {
            use(v, simd::load_floats(keys.cells + d * packed_key_stride + t + v * lanes));
          });
        }
      };
      Ints tops[vectors];
      Floats shrinks[vectors];  // so that no square overflows
      Floats squares[vectors];
      unroll<vectors>([&](int v) KVATTN_LAMBDA { tops[v] = simd::splat(least_top); });
      for_cells([&](int v, Floats x)
                    KVATTN_LAMBDA { tops[v] = simd::max(tops[v], simd::magnitude(x)); });
      unroll<vectors>([&](int v) KVATTN_LAMBDA {
        shrinks[v] = simd::splat(1.0F) / simd::as_floats(tops[v]);
        squares[v] = simd::zero();
      });
      for_cells([&](int v, Floats x) KVATTN_LAMBDA {
        squares[v] = simd::fma(x * shrinks[v], x * shrinks[v], squares[v]);
      });
      unroll<vectors>([&](int v) KVATTN_LAMBDA {
        const Floats lengths = simd::sqrt(squares[v]) * simd::as_floats(tops[v]);
        simd::store_floats(inverses + t + v * lanes, scale_keys(keys, t + v * lanes, lengths));
      });
    }
    make_pairs(keys.cells, packed_key_stride, keys.dim, tile_tokens,
               [&](Index, Index t, Floats a, Floats b) KVATTN_LAMBDA {
                 return round_pair(a * simd::load_floats(inverses + t),
                                   b * simd::load_floats(inverses + t));
               });
  }

  KVATTN_KERNEL static void round_values(const PackedTile& values) {
    const Index stride = padded_dim(values.dim);
    float inverses[tile_tokens + lanes];
    for (Index t = 0; t < round_up(values.tokens, block_tokens); t += 4) {
      Ints tops[4];
      unroll<4>([&](int i) KVATTN_LAMBDA { tops[i] = simd::splat(least_top); });
      for (Index d = 0; d < values.dim; d += lanes) {
        unroll<4>([&](int i) KVATTN_LAMBDA {
          const Floats x = load_some(values.cells + (t + i) * stride + d, values.dim - d);
          tops[i] = simd::max(tops[i], simd::magnitude(x));
        });
      }
      // A weight of zero would not cancel a NaN past the last token.
      const Floats top = simd::keep_first(simd::as_floats(reduce_rows(tops, simd::max_ints)),
                                          values.tokens - t, simd::splat(1.0F));
      simd::store_floats(inverses + t, simd::splat(largest_word) / top);
      simd::store_floats(values.scales + t, top * simd::splat(1 / largest_word));
    }
    make_pairs(values.cells, stride, values.tokens, values.dim,
               [&](Index t, Index, Floats a, Floats b) KVATTN_LAMBDA {
                 return round_pair(a * simd::splat(inverses[t]), b * simd::splat(inverses[t + 1]));
               });
  }

  /// A row's factors add up to the largest word, so no sum of products can overflow. They are
  /// dithered as those of the direct kernels are, so that many tiny weights keep their sum.
  KVATTN_STEP static void round_weights(const PackedTile& values, float* weights, Index rows) {
    const Index length = round_up(values.tokens, block_tokens);
    for (Index first = 0; first < rows; first += 4) {
      const Index count = lesser(4, rows - first);
      float* const four = weights + first * tile_tokens;
      Floats sums[4];
      unroll<4>([&](int r) KVATTN_LAMBDA { sums[r] = simd::as_floats(simd::splat(least_top)); });
      for (Index t = 0; t < length; t += lanes) {
        const Floats unit = simd::load_floats(values.scales + t);
        unroll<4>([&](int r) KVATTN_LAMBDA {
          sums[r] = simd::fma(simd::load_floats(four + lesser(r, count - 1) * tile_tokens + t),
                              unit, sums[r]);
        });
      }
      float inverses[lanes];
      float units[lanes];
      const Floats totals = reduce_rows(sums, simd::add_floats);
      simd::store_floats(inverses, simd::splat(largest_word) / totals);
      simd::store_floats(units, totals * simd::splat(1 / largest_word));
      for (Index r = 0; r < count; ++r) {
        float* const row = four + r * tile_tokens;
        const Floats inverse = simd::splat(inverses[r]);
        for (Index t = 0; t < length; t += lanes) {
          const Floats scaled = simd::load_floats(row + t) * simd::load_floats(values.scales + t);
          store_rounded(row + t / 2,
                        simd::fma(scaled, inverse, simd::load_floats(dither.offsets + t)));
        }
        row[tile_tokens - 1] = units[r];
      }
    }
  }

  KVATTN_STEP static void store_rounded(void* to, Floats x) {
    simd::store_words(to, simd::narrow(to_words(x)));
  }
  KVATTN_STEP static Floats round_pair(Floats a, Floats b) {
    return simd::as_floats(to_words(a) | simd::shift_left(simd::to_ints(b), 16));
  }

 private:
  static constexpr float largest_word = 32700;  // it leaves room for rounding
  /// The bits of the least magnitude that a unit is made from. It keeps inverses finite.
  static constexpr std::int32_t least_top = bits_as<std::int32_t>(0x1p-110F);

  /// The largest factor for which `count` products with numbers up to `other` fit in an int32.
  static float largest_factor(float other, Index count) {
    const float fitting = 2e9F / other / static_cast<float>(count);
    return fitting < largest_word ? fitting : largest_word;
  }
  /// The same, if both factors are as large.
  static float largest_of_both(Index count) {
    return largest_factor(scalar::sqrt(2e9F / static_cast<float>(count)), count);
  }

  KVATTN_STEP static Floats load_some(const float* from, Index count) {
    return simd::keep_first(simd::load_floats(from), lesser(count, lanes), simd::zero());
  }
  KVATTN_STEP static Ints to_words(Floats x) { return simd::to_ints(x) & simd::splat(0xffff); }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
