// The codec of by-channel keys: key[t][d] = codes[t][d] * scale[d] + offset[d], in each tile.
#pragma once

#include <kvattn/kernel/codec/by_token.hpp>
#include <kvattn/kernel/load/channels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Chooses and stores the scales and offsets of a vector of dims that range from `low` to `high`.
template <class F>
void store_channels(Floats low, Floats high, Range dims, const Planes* blocks, bool again) {
  GroupScales fitted;
  again ? fitted.nest<F>(low, high) : fitted.fit<F>(low, high);
  for (Index i = 0; i < lesser(lanes, dims.size()); ++i) {
    const ChannelPlace at = channel_place(dims.first + i);
    std::memcpy(blocks[at.block].scales + at.offset, &fitted.scale_bits[i], scale_bytes);
    std::memcpy(blocks[at.block].offsets + at.offset, &fitted.offset_bits[i], scale_bytes);
  }
}

template <class F>
class ChannelCodec {
 public:
  /// Values are rounded to f16 first, as those were that waited in the tail. So the codes do not
  /// depend on how the tokens were split among appends.
  KVATTN_KERNEL static void encode_tile(const Geometry& given, const Row* from,
                                        const Planes* blocks, bool again) {
    const Geometry geometry = given;  // a copy, which the stores below cannot alias
    for (Index column = 0; column < geometry.columns; column += lanes) {
      const CodeCells<F> cells{geometry, 0, column};
      Floats values[F::per_cell][tile_tokens];
      Scaling by[F::per_cell];
      for (int nibble = 0; nibble < F::per_cell; ++nibble) {
        const Range dims = cells.dims(nibble);
        for (Index t = 0; t < tile_tokens; ++t) {
          values[nibble][t] = simd::from_halves(simd::to_halves(load_dims(from[t], dims)));
        }
        fit(values[nibble], dims, blocks, again);
        by[nibble] = load_channels(blocks, dims);
      }
      for (Index t = 0; t < tile_tokens; ++t) {
        cells.encode([&](int nibble) KVATTN_LAMBDA { return values[nibble][t]; },
                     [&](int nibble) KVATTN_LAMBDA { return by[nibble]; },
                     token_in(geometry, blocks, t).codes);
      }
    }
  }

  KVATTN_KERNEL static void decode(const Geometry& given, const Planes* blocks, Index token,
                                   Row to) {
    const Geometry geometry = given;
    for (Index column = 0; column < geometry.columns; column += lanes) {
      const CodeCells<F> cells{geometry, 0, column};
      const auto by = [&](int nibble)
                          KVATTN_LAMBDA { return load_channels(blocks, cells.dims(nibble)); };
      cells.decode(token_in(geometry, blocks, token).codes, by, to);
    }
  }

 private:
  static void fit(const Floats (&values)[tile_tokens], Range dims, const Planes* blocks,
                  bool again) {
    Floats low = values[0];
    Floats high = low;
    for (const Floats& x : values) {
      low = simd::min(low, x);
      high = simd::max(high, x);
    }
    store_channels<F>(low, high, dims, blocks, again);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
