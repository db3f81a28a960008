// Chooses which blocks of a pass have their values read, in one head.
//
//   chance[b] = the largest, over the rows r, of  boost[r] * sums[r][b] / (below * totals[r])
//
// `boost` is 3, and more for a row that would draw few blocks. Without that, the blocks that other
// rows draw would take the weight of its own, in every step.
//
// A block is heavy if that is 1 or more, and is then read. The light ones are sampled: a counter
// adds up their chances, and takes one each time that it passes a whole number. The weights of
// those are divided by their chances, and scaled so that in each row they add up to those of all
// light blocks. So the softmax's sums stay exact.
#pragma once

#include <kvattn/kernel/softmax/scores.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class BlockChoice {
 public:
  /// Sets the sample's results. Returns the blocks to read.
  KVATTN_KERNEL static std::uint64_t choose(BlockSample& sample) {
    const std::uint64_t present = sum_blocks(sample);
    alignas(cache_line) float counts[pass_blocks];  // 1 for each block of some sort, or else 0
    for (Index b = 0; b < pass_blocks; b += lanes) {
      simd::store_floats(counts + b, simd::splat(1.0F));
    }
    for (std::uint64_t rest = sample.always; rest != 0; rest &= rest - 1) {
      counts[trailing_zeros(rest)] = 0;
    }
    alignas(cache_line) float chances[pass_blocks];
    find_chances(sample, counts, chances);
    const std::uint64_t taken = draw(sample, counts, chances, leave_light(counts, chances));
    const std::uint64_t heavy = present & ~sample.light;
    if (heavy != present && scale_rows(sample, counts)) return heavy | taken;
    sample.light = 0;
    return present;
  }

  /// Copies a block's weights in each row. Those of a light one are scaled.
  KVATTN_KERNEL static void move(const BlockSample& sample, Index from, Index to) {
    const float* source = weights_of(sample, from);
    float* target = weights_of(sample, to);
    const bool is_light = (sample.light >> from & 1) != 0;
    const Floats inverse = simd::splat(is_light ? sample.inverses[from] : 1);
    for (Index r = 0; r < sample.rows; ++r, source += tile_tokens, target += tile_tokens) {
      const Floats factor = simd::splat(is_light ? sample.totals[r] : 1);
      unroll<per_block>([&](int v) KVATTN_LAMBDA {
        simd::store_floats(target + v * lanes,
                           simd::load_floats(source + v * lanes) * inverse * factor);
      });
    }
  }

 private:
  static constexpr int per_block = block_tokens / lanes;
  static constexpr float tiny = 0x1p-90F;  // a sum that is too small to divide by
  /// With 1, a share of 0.008 doubles the KL that an 8-bit cache has on needles. With 3 it adds
  /// little, and 34% of a real model's values are read in place of 23%.
  static constexpr float least_boost = 3;
  /// A row with fewer draws gets the geometric mean of its own and these.
  static constexpr float wanted_draws = 12;

  KVATTN_STEP static float* weights_of(const BlockSample& sample, Index block) {
    return sample.weights.data + block / tile_blocks * sample.weights.tile_stride +
           block % tile_blocks * block_tokens;
  }

  /// Returns the blocks that have tokens. The others get a sum of zero.
  KVATTN_STEP static std::uint64_t sum_blocks(const BlockSample& sample) {
    std::uint64_t present = 0;
    for (Index tile = 0; tile < most_pass_tiles; ++tile) {
      const Index blocks =
          tile < sample.weights.tiles ? ceil_div(sample.weights.tokens[tile], block_tokens) : 0;
      present |= ((std::uint64_t{1} << blocks) - 1) << (tile * tile_blocks);
      float* to = sample.sums + tile * tile_blocks;
      for (Index r = 0; r < sample.rows; ++r, to += BlockSample::sums_stride) {
        Floats sums[tile_blocks];
        unroll<tile_blocks>([&](int b) KVATTN_LAMBDA {
          sums[b] = simd::zero();
          if (b >= blocks) return;
          const float* const from =
              weights_of(sample, tile * tile_blocks) + r * tile_tokens + b * block_tokens;
          unroll<per_block>([&](int v) KVATTN_LAMBDA {
            const Floats x = simd::load_floats(from + v * lanes);
            sums[b] = v == 0 ? x : sums[b] + x;
          });
        });
        simd::store_floats(to, reduce_rows(sums, simd::add_floats));
      }
    }
    return present;
  }

  /// The sum of a row's blocks, each times a factor.
  KVATTN_STEP static float total_of(const BlockSample& sample, Index row, const float* factors) {
    const float* const sums = sample.sums + row * BlockSample::sums_stride;
    Floats total = simd::zero();
    for (Index b = 0; b < pass_blocks; b += lanes) {
      total = simd::fma(simd::load_floats(sums + b), simd::load_floats(factors + b), total);
    }
    return simd::reduce(total, simd::add_floats);
  }

  /// For a row's `sums`, whose chances they are times `inverse`.
  KVATTN_STEP static float extra_boost_of(const float* sums, Floats inverse, const float* counts) {
    Floats light = simd::zero();
    for (Index b = 0; b < pass_blocks; b += lanes) {
      const Floats chance = simd::load_floats(sums + b) * inverse;
      light = light + simd::select_less(simd::magnitude(chance), simd::as_ints(simd::splat(1.0F)),
                                        chance * simd::load_floats(counts + b), simd::zero());
    }
    const float draws = simd::reduce(light, simd::add_floats);
    return draws < wanted_draws ? scalar::sqrt(wanted_draws / (draws + 0x1p-20F)) : 1;
  }

  /// Also adds the blocks that `count` to the totals. A NaN gives a chance above any number.
  KVATTN_STEP static void find_chances(const BlockSample& sample, const float* counts,
                                       float* chances) {
    for (Index b = 0; b < pass_blocks; b += lanes) simd::store_floats(chances + b, simd::zero());
    for (Index r = 0; r < sample.rows; ++r) {
      const float total = sample.totals[r] += total_of(sample, r, counts);
      const Floats inverse = simd::splat(least_boost / (sample.below * total + tiny));
      const float* const sums = sample.sums + r * BlockSample::sums_stride;
      const Floats factor = inverse * simd::splat(extra_boost_of(sums, inverse, counts));
      for (Index b = 0; b < pass_blocks; b += lanes) {
        const Ints own = simd::magnitude(simd::load_floats(sums + b) * factor);
        simd::store_ints(chances + b, simd::max(own, simd::load_ints(chances + b)));
      }
    }
  }

  /// Leaves only the light blocks their count and their chance. Returns the sum of those.
  KVATTN_STEP static float leave_light(float* counts, float* chances) {
    Floats all = simd::zero();
    for (Index b = 0; b < pass_blocks; b += lanes) {
      const Floats chance = simd::load_floats(chances + b);
      const Floats count =
          simd::select_less(simd::as_ints(chance), simd::as_ints(simd::splat(1.0F)),
                            simd::load_floats(counts + b), simd::zero());
      const Floats own =
          simd::select_less(simd::splat(0), simd::as_ints(count), chance, simd::zero());
      simd::store_floats(counts + b, count);
      simd::store_floats(chances + b, own);
      all = all + own;
    }
    return simd::reduce(all, simd::add_floats);
  }

  /// Returns the light blocks that it takes: at least one, unless `all` their chances are next to
  /// nothing. The counter is an integer, so that the loop has neither a branch nor a long wait.
  KVATTN_STEP static std::uint64_t draw(BlockSample& sample, const float* is_light,
                                        const float* chances, float all) {
    constexpr int bits = 24;  // after the counter's point
    // A little over 1, so that the rounded steps still pass a whole number.
    const float to_one_draw = all < 0x1p-30F ? 0 : all < 1.001F ? 1.001F / all : 1;
    std::int32_t steps[pass_blocks];
    for (Index b = 0; b < pass_blocks; b += lanes) {
      const Floats own =
          simd::min(simd::load_floats(chances + b) * simd::splat(to_one_draw), simd::splat(1.0F));
      simd::store_ints(steps + b, simd::to_ints(own * simd::splat(float{1 << bits})));
    }
    std::uint64_t taken = 0;
    std::uint64_t light = 0;
    auto counter = static_cast<std::int32_t>(sample.start * (1 << bits));
    for (Index b = pass_blocks; b-- > 0;) {
      const std::int32_t before = std::exchange(counter, counter + steps[b]);
      taken = 2 * taken + static_cast<unsigned>((counter >> bits) - (before >> bits));
      light = 2 * light + (bits_as<std::int32_t>(is_light[b]) != 0 ? 1 : 0);
    }
    for (std::uint64_t rest = taken; rest != 0; rest &= rest - 1) {
      sample.inverses[trailing_zeros(rest)] = 1 / chances[trailing_zeros(rest)];
    }
    sample.light = light;
    return taken;
  }

  /// Turns each row's total into the factor of its light blocks. Returns false if a row has weight
  /// in those, but none in the ones that were taken, as where the rows' masks differ.
  KVATTN_STEP static bool scale_rows(const BlockSample& sample, const float* is_light) {
    for (Index r = 0; r < sample.rows; ++r) {
      const float light = total_of(sample, r, is_light);
      const float estimate = total_of(sample, r, sample.inverses);
      if (estimate < tiny && light > sample.totals[r] * 0x1p-20F) return false;
      sample.totals[r] = estimate < tiny ? 0 : light / estimate;
    }
    return true;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
