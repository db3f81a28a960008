// Encodes the heads of one token into a store, and decodes one of them, in any layout.
//
// These are the traits' `encode` and `decode`, a vector of dims at a time.
#pragma once

#include <kvattn/kernel/codec/scale.hpp>
#include <kvattn/kernel/load/convert.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

template <class F>
class FloatCodec {
 public:
  KVATTN_KERNEL static void encode(const Geometry& geometry, const TokenHeads& heads) {
    const Index stride = geometry.column_stride;
    stride == size ? encode_heads(heads, geometry.dim, size)
                   : encode_heads(heads, geometry.dim, stride);
  }

  KVATTN_KERNEL static void decode(const Geometry& geometry, const Planes* blocks, Index token,
                                   Row to) {
    const std::byte* const cells = token_in(geometry, blocks, token).codes;
    for (Index d = 0, dim = geometry.dim, stride = geometry.column_stride; d < dim; d += lanes) {
      store_dims(to, {d, dim}, FloatCells<F>::gather(cells + d * stride, stride, dim - d));
    }
  }

 private:
  static constexpr Index size = FloatCells<F>::size;

  KVATTN_STEP static void encode_heads(TokenHeads heads, Index dim, Index stride) {
    for (Index head = 0; head < heads.count; ++head) {
      std::byte* const cells = heads.to.codes + head * heads.code_stride;
      const Row row = heads.row(head);
      const auto copy =
          [&](auto source, Index, Index d, const std::byte* from, Index step, Index n)
              KVATTN_LAMBDA { store(cells + d * stride, stride, n, source.gather(from, step, n)); };
      for_vectors(as_list(row), dim, copy);
    }
  }

  /// As `FloatCells::scatter`, but without a call or a loop for a whole vector of cells that lie
  /// apart.
  KVATTN_STEP static void store(std::byte* to, Index stride, Index n, Floats x) {
    if (n < lanes || stride == size) return FloatCells<F>::scatter(to, stride, n, x);
    std::byte cells[lanes * size];
    store_cells(F{}, cells, x);
    unroll<lanes>([&](int i)
                      KVATTN_LAMBDA { std::memcpy(to + i * stride, cells + i * size, size); });
  }
};

/// A vector of a token's integer cells, from `column` of `group` on. A cell has one code, or two:
/// nibble 0 in its low bits, and nibble 1. `Whole` says that a group is whole vectors of cells.
template <class F, bool Whole = false>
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
    const Index stride = geometry.column_stride;
    const Index first = group * geometry.group_stride + column * stride;  // if it starts a quad
    if (!Whole && (n < lanes || (geometry.quads == Quads::columns && geometry.columns % 4 != 0))) {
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
  /// `Again` is for rows of packed floats that may have been decoded from such codes.
  template <bool Again = false>
  static void encode(const Geometry& geometry, const TokenHeads& heads) {
    is_packed_f32(heads.from) && geometry.columns % lanes == 0
        ? encode_heads<Again, true>(geometry, heads)
        : encode_heads<Again, false>(geometry, heads);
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
  /// One group of one head.
  struct Place {
    Index head = 0;
    Index group = 0;

    KVATTN_STEP void advance(Index groups) {
      if (++group == groups) *this = {head + 1, 0};
    }
  };

  KVATTN_STEP static bool is_packed_f32(const Row& row) {
    return row.precision == Precision::f32 && row.stride == sizeof(float);
  }

  template <bool Whole>
  KVATTN_STEP static Floats load(const Row& row, Range dims) {
    if (!Whole) return load_dims(row, dims);
    return simd::load_floats(row.data + dims.first * Index{sizeof(float)});
  }

  /// Scales are fitted to a vector of groups at a time, which may be those of several heads.
  /// `Whole` is for whole vectors of packed floats, which need no tests of their type and number.
  template <bool Again, bool Whole>
  KVATTN_KERNEL static void encode_heads(const Geometry& given, const TokenHeads& given_heads) {
    const Geometry geometry = given;  // copies, which the stores below cannot alias
    const TokenHeads heads = given_heads;
    Place at;
    for (Index left = heads.count * geometry.groups; left > 0; left -= lanes) {
      const Index count = lesser(left, lanes);
      const GroupScales fitted = fit_groups<Again, Whole>(geometry, heads, at, count);
      for (Index lane = 0; lane < count; ++lane, at.advance(geometry.groups)) {
        const Row row = heads.row(at.head);
        const Planes to =
            moved(heads.to, at.head * heads.code_stride,
                  at.head * heads.scale_stride + at.group * geometry.scale_group_stride);
        std::memcpy(to.scales, &fitted.scale_bits[lane], scale_bytes);
        if (F::has_offsets) std::memcpy(to.offsets, &fitted.offset_bits[lane], scale_bytes);
        Scaling by{simd::splat(fitted.scales[lane]), simd::splat(fitted.offsets[lane])};
        for (Index column = 0; column < geometry.columns; column += lanes) {
          const CodeCells<F, Whole> cells{geometry, at.group, column};
          cells.encode([&](int nibble)
                           KVATTN_LAMBDA { return load<Whole>(row, cells.dims(nibble)); },
                       [&](int) KVATTN_LAMBDA { return by; }, to.codes);
        }
      }
    }
  }

  /// Chooses the scales of `count` groups, from the `first` on.
  template <bool Again, bool Whole>
  KVATTN_STEP static GroupScales fit_groups(const Geometry& geometry, const TokenHeads& heads,
                                            Place first, Index count) {
    float lows[lanes] = {};
    float highs[lanes] = {};
    Place at = first;
    for (Index lane = 0; lane < count; ++lane, at.advance(geometry.groups)) {
      const Row row = heads.row(at.head);
      const Index end = (at.group + 1) * geometry.group;
      Floats high = simd::splat(-F::largest);
      Floats low = simd::splat(F::largest);
      for (Index d = end - geometry.group; d < end; d += lanes) {
        const Floats x = load<Whole>(row, {d, end});
        const bool whole = Whole || end - d >= lanes;
        high = simd::max(high, whole ? x : simd::keep_first(x, end - d, high));
        low = simd::min(low, whole ? x : simd::keep_first(x, end - d, low));
      }
      float ends[lanes];
      simd::store_floats(ends,
                         reduce_rows<2, Floats>({simd::zero() - low, high}, simd::max_floats));
      lows[lane] = -ends[0];
      highs[lane] = ends[1];
    }
    GroupScales fitted;
    fitted.fit<F>(simd::load_floats(lows), simd::load_floats(highs));
    if constexpr (Again) {
      KVATTN_ASSERT(is_packed_f32(heads.from));
      for (Index lane = 0; lane < count; ++lane, first.advance(geometry.groups)) {
        const auto* const head = reinterpret_cast<const float*>(heads.row(first.head).data);
        fitted.recover<F>(lane, {head + first.group * geometry.group, to_size(geometry.group)},
                          lows[lane], highs[lane]);
      }
    }
    return fitted;
  }

  KVATTN_STEP static Floats splat_half(const std::byte* from) {
    Half half;
    std::memcpy(&half.bits, from, scale_bytes);
    return simd::splat(F16Traits::decode(half));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
