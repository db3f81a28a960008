// The codec of the compact formats, which rotates each head and then quantizes it.
#pragma once

#include <kvattn/kernel/codec/by_channel.hpp>
#include <kvattn/kernel/codec/rotation.hpp>
#include <kvattn/kernel/load/three_bits.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Encodes a whole tile at a time. The rows that it takes and gives are not rotated.
template <class F>
class CompactCodec {
 public:
  static void encode_tile(const Geometry& geometry, const Row* from, const Planes* blocks,
                          bool again) {
    float rotated[row_room];
    const Row row = float_row(rotated);
    if (holds_keys(geometry)) fit_channels(geometry.dim, from, blocks, again);
    for (Index b = 0; b < tile_blocks; ++b) {
      std::byte cells[block_room];
      Planes block = blocks[b];
      if (is_narrow) {
        std::memset(cells, 0, to_size(4 * quarter_bytes(geometry)));  // for the unused ones
        block.codes = cells;
      }
      for (Index t = 0; t < block_tokens; ++t) {
        rotate(from[b * block_tokens + t], geometry.dim, rotated);
        const Planes token = token_in(geometry, &block, t);
        if (holds_keys(geometry)) {
          encode_key(geometry, row, blocks, token.codes);
        } else if (again) {
          IntegerCodec<F>::template encode<true>(geometry, {row, token});
        } else {
          IntegerCodec<F>::encode(geometry, {row, token});
        }
      }
      if (is_narrow) narrow_block(cells, blocks[b].codes, quarter_bytes(geometry));
    }
  }

  static void decode(const Geometry& geometry, const Planes* given, Index token, Row to) {
    Planes blocks[tile_blocks] = {given[0], given[1], given[2], given[3]};
    std::byte cells[block_room];
    if (is_narrow) {
      widen_block(std::exchange(blocks[block_of(token)].codes, cells), cells,
                  quarter_bytes(geometry));
    }
    float row[row_room];
    std::memset(row + geometry.dim, 0, lanes * sizeof(float));
    const auto decode_rotated =
        holds_keys(geometry) ? ChannelCodec<F>::decode : IntegerCodec<F>::decode;
    decode_rotated(geometry, blocks, token, float_row(row));
    Rotation(geometry.dim).to_plain(row);
    // Rounding may have carried a value past the largest half.
    const float limit = to.precision == Precision::f16 ? F16Traits::largest : F32Traits::largest;
    for (Index d = 0; d < geometry.dim; d += lanes) {
      const Floats x = simd::max(simd::load_floats(row + d), simd::splat(-limit));
      store_dims(to, {d, geometry.dim}, simd::min(x, simd::splat(limit)));
    }
  }

 private:
  static constexpr bool is_narrow = F::packing.needs_widening();
  static constexpr Index row_room = most_compact_dims + most_lanes;
  static constexpr Index block_room = is_narrow ? row_room / 2 * block_tokens : 1;

  static bool holds_keys(const Geometry& geometry) { return geometry.quads == Quads::columns; }

  /// Values are rounded to f16 first, as those were that waited in the tail. So the codes do not
  /// depend on how the tokens were split among appends.
  KVATTN_KERNEL KVATTN_NOINLINE static void rotate(Row from, Index dim, float* to) {
    simd::store_floats(to + round_up(dim, lanes), simd::zero());
    for (Index d = 0; d < dim; d += lanes) {
      simd::store_floats(to + d, simd::from_halves(simd::to_halves(load_dims(from, {d, dim}))));
    }
    Rotation(dim).to_stored(to);
  }

  /// Chooses and stores the scales and offsets of a tile of keys. Rotating the keys again for their
  /// codes spares the room for a whole tile of floats.
  static void fit_channels(Index dim, const Row* from, const Planes* blocks, bool again) {
    float lows[row_room];
    float highs[row_room];
    float row[row_room];
    rotate(from[0], dim, lows);
    std::memcpy(highs, lows, to_size(round_up(dim, lanes)) * sizeof(float));
    for (Index t = 1; t < tile_tokens; ++t) {
      rotate(from[t], dim, row);
      for (Index d = 0; d < dim; d += lanes) {
        const Floats x = simd::load_floats(row + d);
        simd::store_floats(lows + d, simd::min(simd::load_floats(lows + d), x));
        simd::store_floats(highs + d, simd::max(simd::load_floats(highs + d), x));
      }
    }
    for (Index d = 0; d < dim; d += lanes) {
      store_channels<F>(simd::load_floats(lows + d), simd::load_floats(highs + d), {d, dim}, blocks,
                        again);
    }
  }

  KVATTN_KERNEL KVATTN_NOINLINE static void encode_key(const Geometry& given, Row row,
                                                       const Planes* blocks, std::byte* codes) {
    const Geometry geometry = given;  // a copy, which the stores below cannot alias
    for (Index column = 0; column < geometry.columns; column += lanes) {
      const CodeCells<F> cells{geometry, 0, column};
      cells.encode([&](int nibble) KVATTN_LAMBDA { return load_dims(row, cells.dims(nibble)); },
                   [&](int nibble)
                       KVATTN_LAMBDA { return load_channels(blocks, cells.dims(nibble)); },
                   codes);
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
