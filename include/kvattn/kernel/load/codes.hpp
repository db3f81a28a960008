// Loads a block's integer codes as vectors of quads, and its scales as vectors of tokens.
//
// A quad is the four codes in a 32-bit lane that a byte dot product adds up: four columns of a key,
// or four tokens of a value. That axis is the summed axis.
#pragma once

#include <kvattn/kernel/load/cells.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Loads the quads of one side, in one arrangement: a lane for each token of keys, and for each
/// column of values.
template <Side S, Arrangement A>
class QuadLoader {
 public:
  /// The vectors that a load fills, with successive quads. Where the summed axis is innermost, each
  /// lane loads 16 bytes from a place of its own.
  static constexpr int steps = is_summed_along(S, A) ? 4 : 1;
  static constexpr bool is_tiled = A == Arrangement::tiled;

  KVATTN_STEP explicit QuadLoader(const Geometry& geometry)
      : stride_(is_tiled ? geometry.token_stride : geometry.column_stride) {}

  /// The geometry's, but a constant where the arrangement fixes it.
  KVATTN_STEP Index column_stride() const {
    if (is_tiled) return S == Side::keys ? block_tokens : 4;
    return A == Arrangement::dim_innermost ? 1 : stride_;
  }

  /// Where `load` starts from, for the tokens of a tile's `block`.
  KVATTN_STEP static const std::byte* codes_of(const Tile& tile, std::size_t block) {
    return tile.blocks[A == Arrangement::dim_innermost ? 0 : block].codes;
  }

  /// From a block's `token` on. `column` is those codes, moved to the first column, and `offsets`
  /// are those of the block's tokens.
  KVATTN_STEP void load(const std::byte* column, const Index* offsets, Index token,
                        Ints (&quads)[steps]) const {
    const auto at = [&](int i) KVATTN_LAMBDA {
      return A == Arrangement::dim_innermost ? column + offsets[token + i]
                                             : column + token + i * stride_;
    };
    if constexpr (is_tiled) {
      quads[0] = simd::held(simd::load_ints(column + token * (S == Side::keys ? 4 : stride_)));
    } else if constexpr (steps == 4) {
      simd::load_transposed(at, quads);
    } else {
      quads[0] = simd::load_interleaved(at);
    }
  }

  /// For tiled 4-bit values whose group is half a vector of cells. The low nibbles of the result's
  /// first half are their low nibbles, and those of its second half their high ones.
  KVATTN_STEP Ints load_both_nibbles(const std::byte* column, Index token) const {
    const Ints cells = simd::load_twice(column + token * stride_);
    return simd::as_ints(simd::keep_first(simd::as_floats(cells), lanes / 2,
                                          simd::as_floats(simd::shift_right(cells, 4))));
  }

 private:
  Index stride_;  // the one that the arrangement leaves open
};

/// The unsigned codes in quads of cells. For 4-bit codes, those in one `nibble`.
template <class F>
KVATTN_STEP Ints unsigned_codes(Ints cells, int nibble) {
  if constexpr (F::flip != 0) cells = cells ^ simd::splat(static_cast<int>(F::flip * 0x01010101U));
  if constexpr (F::per_cell == 1) return cells;
  return (nibble == 0 ? cells : simd::shift_right(cells, 4)) & simd::splat(0x0f0f0f0f);
}

/// The scales and offsets of a vector of tokens, `at` bytes into a block's scales. The offset is
/// that of the centre code, and zero in a format without offsets:
///
///   value = (code - centre) * scale + offset
template <class F>
KVATTN_STEP Scaling load_centred(const Planes& block, Index at) {
  const Floats scale = load_halves(block.scales + at);
  if constexpr (!F::has_offsets) return {scale, simd::zero()};
  return {scale, simd::fma(scale, simd::splat(float{F::centre}), load_halves(block.offsets + at))};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
