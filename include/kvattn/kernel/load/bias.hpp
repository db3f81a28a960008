// Loads a row of a bias or a mask as floats, for up to a tile of keys.
#pragma once

#include <kvattn/kernel/load/convert.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Up to a vector of `n` bools, as a bias. Other lanes are zero.
KVATTN_STEP Floats gather_mask(const std::byte* mask, Index stride, Index n) {
  std::byte gathered[lanes];
  if (stride != 1 || n < lanes) {
    std::memset(gathered, 1, sizeof gathered);
    copy_cells<1>(gathered, 1, mask, stride, lesser(n, lanes));
    mask = gathered;
  }
  return simd::select_less(simd::splat(0), simd::load_bytes(mask), simd::zero(),
                           simd::splat(minus_infinity));
}

/// Turns `count` bools into a bias, and writes zeros to the end of the last vector.
inline void load_mask(const std::byte* mask, Index stride, Index count, float* bias) {
  for (Index t = 0; t < count; t += lanes) {
    simd::store_floats(bias + t, gather_mask(mask + t * stride, stride, count - t));
  }
}

/// Stores `load(t)` for each vector of the first `count` keys, and zeros for the rest of the tile.
template <class Load>
KVATTN_STEP BiasCounts store_tile_bias(Index count, float* bias, Load load) {
  constexpr Index unit = 2 * tile_tokens;  // of `biased`, so that one sum holds both counts
  const Ints one = simd::splat(1);
  Floats sum = simd::zero();
  unroll<tile_tokens / lanes>([&](int v) KVATTN_LAMBDA {
    const Floats x = v * lanes < count ? load(v * lanes) : simd::zero();
    simd::store_floats(bias + v * lanes, x);
    // This is zero for minus infinity, and positive for all else.
    const Ints other = simd::as_ints(x) ^ simd::as_ints(simd::splat(minus_infinity));
    const Ints distance = simd::magnitude(simd::as_floats(other)) | simd::shift_right(other, 31);
    const Floats shown =
        simd::select_less(simd::magnitude(x), one, simd::zero(), simd::splat(float{unit}));
    sum = sum + simd::select_less(distance, one, simd::splat(float{unit + 1}), shown);
  });
  const auto both = static_cast<Index>(simd::reduce(sum, simd::add_floats));
  return {.biased = both / unit, .hidden = both % unit};
}

/// Loads the bias of a tile's first `count` keys, and zeros for the others. `bias` may be `from`.
KVATTN_KERNEL inline BiasCounts load_tile_bias(const Row& from, bool is_mask, Index count,
                                               float* bias) {
  const std::byte* const data = from.data;  // copies, which the stores below cannot alias
  const Index stride = from.stride;
  const auto load_with = [&](auto gather) KVATTN_LAMBDA {
    return store_tile_bias(count, bias, [&](Index t) KVATTN_LAMBDA {
      // A job has more rows than the CPU follows by itself.
      simd::prefetch<2>(reinterpret_cast<Index>(data) + (tile_tokens + t) * stride);
      return gather(data + t * stride, stride, count - t);
    });
  };
  if (is_mask) return load_with([](auto... where) KVATTN_LAMBDA { return gather_mask(where...); });
  return with_cells(from.precision, [&](auto cells) KVATTN_LAMBDA {
    return load_with([&](auto... where) KVATTN_LAMBDA { return cells.gather(where...); });
  });
}

}  // namespace kvattn::detail::inline KVATTN_ABI
