// Encodes one head of one token into a store, and decodes it, in any layout.
//
// These are the traits' `encode` and `decode`, a vector of dims at a time.
#pragma once

#include <kvattn/kernel/codec/scale.hpp>
#include <kvattn/kernel/load/convert.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

template <class F>
struct FloatCodec {
  KVATTN_KERNEL static void encode(const Geometry& geometry, const Row* from, const Planes* blocks,
                                   Index token) {
    std::byte* const cells = token_in(geometry, blocks, token).codes;
    const Row row = *from;  // copies, which the stores below cannot alias
    for (Index d = 0, dim = geometry.dim, stride = geometry.column_stride; d < dim; d += lanes) {
      FloatCells<F>::scatter(cells + d * stride, stride, dim - d, load_dims(row, {d, dim}));
    }
  }

  KVATTN_KERNEL static void decode(const Geometry& geometry, const Planes* blocks, Index token,
                                   Row to) {
    const std::byte* const cells = token_in(geometry, blocks, token).codes;
    for (Index d = 0, dim = geometry.dim, stride = geometry.column_stride; d < dim; d += lanes) {
      store_dims(to, {d, dim}, FloatCells<F>::gather(cells + d * stride, stride, dim - d));
    }
  }
};

/// A vector of a token's integer cells, from `column` of `group` on. A cell has one code, or two:
/// nibble 0 in its low bits, and nibble 1.
template <class F>
struct CodeCells {
  const Geometry& geometry;
  Index group;
  Index column;

  /// From the dim in that nibble of the first cell, to the last such dim in the group.
  KVATTN_STEP Range dims(int nibble) const {
    const Index start = group * geometry.group + nibble * geometry.columns;
    return {start + column, start + geometry.columns};
  }

  /// Stores `values(nibble)`, quantized by `scaling(nibble)`.
  template <class Values, class ScalingOf>
  KVATTN_STEP void encode(Values values, ScalingOf scaling, std::byte* codes) const {
    Ints cells = simd::splat(F::flip);
    for (int nibble = 0; nibble < F::per_cell; ++nibble) {
      const Scaling by = scaling(nibble);
      // A scale of zero means that every value equals the offset, so any divisor gives level zero.
      const Floats divisor =
          simd::select_less(simd::splat(0), simd::magnitude(by.scale), by.scale, simd::splat(1.0F));
      const auto exact = F::template encode<simd::Divisible>(values(nibble), divisor, by.offset);
      Floats level = simd::max(exact, simd::splat(float{F::lowest}));
      level = simd::min(level, simd::splat(float{F::highest}));
      cells = cells ^ simd::shift_left(simd::to_ints(level) - simd::splat(F::lowest), 4 * nibble);
    }
    std::byte bytes[lanes];
    simd::store_bytes(bytes, cells);
    for_adjacent([&](auto size, Index lane, Index at)
                     KVATTN_LAMBDA { std::memcpy(codes + at, bytes + lane, size); });
  }

  template <class ScalingOf>
  KVATTN_STEP void decode(const std::byte* codes, ScalingOf scaling, const Row& to) const {
    std::byte bytes[lanes] = {};
    for_adjacent([&](auto size, Index lane, Index at)
                     KVATTN_LAMBDA { std::memcpy(bytes + lane, codes + at, size); });
    const Ints cells = simd::load_bytes(bytes) ^ simd::splat(F::flip);
    for (int nibble = 0; nibble < F::per_cell; ++nibble) {
      const Scaling by = scaling(nibble);
      const Ints code = simd::shift_right(cells, 4 * nibble) & simd::splat(F::highest - F::lowest);
      const Floats level = simd::to_floats(code + simd::splat(F::lowest));
      store_dims(to, dims(nibble), F::decode(level, by.scale, by.offset));
    }
  }

  /// Covers the vector with `copy(Constant<N>, lane, offset)`, each for N adjacent cells.
  template <class Copy>
  KVATTN_STEP void for_adjacent(Copy copy) const {
    const Index n = lesser(geometry.columns - column, lanes);
    const Index first = column_offset(geometry, group, column);
    const Index stride = geometry.column_stride;
    if (n < lanes || (geometry.quads == Quads::columns && geometry.columns % 4 != 0)) {
      for (Index i = 0; i < n; ++i) {
        copy(Constant<1>{}, i, column_offset(geometry, group, column + i));
      }
    } else if (geometry.quads == Quads::columns) {
      unroll<lanes / 4>([&](int i)
                            KVATTN_LAMBDA { copy(Constant<4>{}, 4 * i, first + 4 * i * stride); });
    } else if (stride == 1) {
      copy(Constant<lanes>{}, 0, first);
    } else {
      unroll<lanes>([&](int i) KVATTN_LAMBDA { copy(Constant<1>{}, i, first + i * stride); });
    }
  }
};

template <class F>
class IntegerCodec {
 public:
  /// `Again` is for a row of packed floats that may have been decoded from such codes.
  template <bool Again = false>
  KVATTN_KERNEL static void encode(const Geometry& given, const Row* from, const Planes* blocks,
                                   Index token) {
    const Geometry geometry = given;  // a copy, which the stores below cannot alias
    const Planes to = token_in(geometry, blocks, token);
    const Row row = *from;
    GroupScales fitted;
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index lane = group % lanes;
      if (lane == 0) fit_groups<Again>(geometry, row, group, fitted);
      const Index at = group * geometry.scale_group_stride;
      std::memcpy(to.scales + at, &fitted.scale_bits[lane], scale_bytes);
      if (F::has_offsets) std::memcpy(to.offsets + at, &fitted.offset_bits[lane], scale_bytes);
      Scaling by{simd::splat(fitted.scales[lane]), simd::splat(fitted.offsets[lane])};
      for (Index column = 0; column < geometry.columns; column += lanes) {
        const CodeCells<F> cells{geometry, group, column};
        cells.encode([&](int nibble) KVATTN_LAMBDA { return load_dims(row, cells.dims(nibble)); },
                     [&](int) KVATTN_LAMBDA { return by; }, to.codes);
      }
    }
  }

  KVATTN_KERNEL static void decode(const Geometry& given, const Planes* blocks, Index token,
                                   Row to) {
    const Geometry geometry = given;
    const Planes from = token_in(geometry, blocks, token);
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index at = group * geometry.scale_group_stride;
      Scaling by{splat_half(from.scales + at),
                 F::has_offsets ? splat_half(from.offsets + at) : simd::zero()};
      const auto scaling = [&](int) KVATTN_LAMBDA { return by; };
      for (Index column = 0; column < geometry.columns; column += lanes) {
        CodeCells<F>{geometry, group, column}.decode(from.codes, scaling, to);
      }
    }
  }

 private:
  /// Chooses the scales of up to a vector of groups, from `first` on.
  template <bool Again>
  KVATTN_STEP static void fit_groups(const Geometry& geometry, const Row& row, Index first,
                                     GroupScales& fitted) {
    float lows[lanes] = {};
    float highs[lanes] = {};
    for (Index lane = 0; lane < lesser(lanes, geometry.groups - first); ++lane) {
      const Index end = (first + lane + 1) * geometry.group;
      Floats high = simd::splat(-F::largest);
      Floats low = simd::splat(F::largest);
      for (Index d = end - geometry.group; d < end; d += lanes) {
        const Floats x = load_dims(row, {d, end});
        const bool whole = end - d >= lanes;
        high = simd::max(high, whole ? x : simd::keep_first(x, end - d, high));
        low = simd::min(low, whole ? x : simd::keep_first(x, end - d, low));
      }
      float ends[lanes];
      simd::store_floats(ends,
                         reduce_rows<2, Floats>({simd::zero() - low, high}, simd::max_floats));
      lows[lane] = -ends[0];
      highs[lane] = ends[1];
    }
    fitted.fit<F>(simd::load_floats(lows), simd::load_floats(highs));
    if constexpr (Again) {
      const auto* group = reinterpret_cast<const float*>(row.data) + first * geometry.group;
      for (Index lane = 0; lane < lesser(lanes, geometry.groups - first); ++lane) {
        fitted.recover<F>(lane, {group, to_size(geometry.group)}, lows[lane], highs[lane]);
        group += geometry.group;
      }
    }
  }

  KVATTN_STEP static Floats splat_half(const std::byte* from) {
    Half half;
    std::memcpy(&half.bits, from, scale_bytes);
    return simd::splat(F16Traits::decode(half));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
