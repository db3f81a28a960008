// Encodes one head of one token into a store, and decodes it, in any layout.
#pragma once

#include <kvattn/format/scale.hpp>
#include <kvattn/kernel/cells.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

template <Precision P>
struct FloatCodec {
  static void encode(const Geometry& geometry, const Row& from, const Planes& token) {
    convert_row(from, {token.codes, P, geometry.column_stride}, geometry.dim);
  }
  static void decode(const Geometry& geometry, const Planes& token, const Row& to) {
    convert_row({token.codes, P, geometry.column_stride}, to, geometry.dim);
  }
};

/// Works with unsigned codes throughout: an int8 is one with its top bit flipped.
template <Precision P>
class IntegerCodec {
 public:
  static void encode(const Geometry& layout, const Row& from, const Planes& token) {
    const Geometry geometry = layout;  // a copy, which the stores below cannot alias
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index first = group * geometry.group;
      const GroupScale fit = fit_group(from, first, first + geometry.group);
      std::memcpy(token.scales + group * geometry.scale_group_stride, &fit.scale, scale_bytes);
      if constexpr (traits(P).offset) {
        std::memcpy(token.offsets + group * geometry.scale_group_stride, &fit.offset, scale_bytes);
      }
      // A scale of zero means that every value equals the offset, so any divisor gives code zero.
      const Floats scale = simd::splat(fit.scale.bits == 0 ? 1.0F : static_cast<float>(fit.scale));
      const Floats offset = simd::splat(static_cast<float>(fit.offset));
      for (Index column = 0; column < geometry.columns; column += lanes) {
        Ints cells = simd::splat(flip);
        for (int part = 0; part < per_cell; ++part) {
          const Index start = first + part * geometry.columns;
          const Floats x = load_dims(from, start + column, start + geometry.columns);
          cells = cells ^ simd::shift_left(quantize((x - offset) / scale), 4 * part);
        }
        store_cells(geometry, token.codes, group, column, cells);
      }
    }
  }

  static void decode(const Geometry& layout, const Planes& token, const Row& to) {
    const Geometry geometry = layout;
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index at = group * geometry.scale_group_stride;
      const Floats scale = load_half(token.scales + at);
      const Floats offset = traits(P).offset ? load_half(token.offsets + at) : simd::zero();
      for (Index column = 0; column < geometry.columns; column += lanes) {
        const Ints cells = load_cells(geometry, token.codes, group, column) ^ simd::splat(flip);
        for (int part = 0; part < per_cell; ++part) {
          const Index start = group * geometry.group + part * geometry.columns;
          const Ints code = simd::shift_right(cells, 4 * part) & simd::splat(top_code);
          // The product is exact, so it does not matter whether this CPU fuses the addition.
          const Floats x = simd::fma(simd::to_floats(code - simd::splat(zero_code)), scale, offset);
          store_dims(to, start + column, start + geometry.columns, x);
        }
      }
    }
  }

 private:
  static constexpr int per_cell = traits(P).per_cell();
  static constexpr int top_code = 2 * traits(P).centre() - 1;
  static constexpr int zero_code = traits(P).offset ? 0 : traits(P).centre();
  static constexpr int flip = P == Precision::s8 ? 0x80 : 0;

  static GroupScale fit_group(const Row& row, Index first, Index end) {
    Floats high = simd::splat(-65504.0F);
    Floats negated_low = high;
    for (Index d = first; d < end; d += lanes) {
      const Floats x = load_dims(row, d, end);
      const Index n = lesser(end - d, lanes);
      high = simd::keep_first(simd::max(high, x), n, high);
      negated_low = simd::keep_first(simd::max(negated_low, simd::zero() - x), n, negated_low);
    }
    const Ints ends[2] = {simd::as_ints(negated_low), simd::as_ints(high)};
    float folded[lanes];
    simd::store(folded, simd::as_floats(
                            simd::fold({ends[0], ends[1], ends[0], ends[1]}, simd::max_floats)));
    return fit_scale<P>(-folded[0], folded[1]);
  }

  KVATTN_INLINE static Ints quantize(Floats steps) {
    steps = simd::max(steps, simd::splat(float{-zero_code}));
    steps = simd::min(steps, simd::splat(float{top_code - zero_code}));
    return simd::to_ints(steps) + simd::splat(zero_code);
  }

  KVATTN_INLINE static Floats load_half(const std::byte* from) {
    Half half;
    std::memcpy(&half.bits, from, scale_bytes);
    return simd::splat(static_cast<float>(half));
  }

  /// Calls `run(Constant<N>, lane, offset)` for runs of N adjacent cells that cover up to a vector.
  template <class Run>
  KVATTN_INLINE static void for_runs(const Geometry& geometry, Index group, Index column, Run run) {
    const Index n = lesser(geometry.columns - column, lanes);
    if (geometry.quads == Quads::columns && geometry.columns % 4 == 0) {
      for (Index i = 0; i < n; i += 4) {
        run(Constant<4>{}, i, column_offset(geometry, group, column + i));
      }
    } else if (geometry.column_stride == 1 && n == lanes) {
      run(Constant<lanes>{}, 0, column_offset(geometry, group, column));
    } else {
      for (Index i = 0; i < n; ++i) {
        run(Constant<1>{}, i, column_offset(geometry, group, column + i));
      }
    }
  }

  KVATTN_INLINE static void store_cells(const Geometry& geometry, std::byte* codes, Index group,
                                        Index column, Ints cells) {
    std::byte bytes[lanes];
    simd::store_bytes(bytes, cells);
    for_runs(geometry, group, column, [&](auto size, Index lane, Index at) KVATTN_LAMBDA {
      std::memcpy(codes + at, bytes + lane, size);
    });
  }

  KVATTN_INLINE static Ints load_cells(const Geometry& geometry, const std::byte* codes,
                                       Index group, Index column) {
    std::byte bytes[lanes] = {};
    for_runs(geometry, group, column, [&](auto size, Index lane, Index at) KVATTN_LAMBDA {
      std::memcpy(bytes + lane, codes + at, size);
    });
    return simd::load_bytes(bytes);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
