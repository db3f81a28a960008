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

/// The scales and offsets of a vector of dims.
struct Steps {
  Floats scale;
  Floats offset;
};

/// A vector of a token's cells, from `column` of `group` on. It works with unsigned codes: an int8
/// is one with its top bit flipped.
template <Precision P>
class CodeCells {
 public:
  static constexpr int per_cell = traits(P).per_cell();

  KVATTN_STEP CodeCells(const Geometry& geometry, Index group, Index column)
      : geometry_(geometry), group_(group), column_(column) {}

  /// From the first dim of the low nibbles, or the high ones, to the last of them in the group.
  KVATTN_STEP Range dims(int part) const {
    const Index start = group_ * geometry_.group + part * geometry_.columns;
    return {start + column_, start + geometry_.columns};
  }

  /// Stores `values(part)` in `steps(part)`.
  template <class Values, class StepsOf>
  KVATTN_STEP void encode(Values values, StepsOf steps, std::byte* codes) const {
    Ints cells = simd::splat(flip);
    for (int part = 0; part < per_cell; ++part) {
      const Steps by = steps(part);
      // A scale of zero means that every value equals the offset, so any divisor gives code zero.
      const Floats divisor =
          simd::select_less(simd::splat(0), simd::magnitude(by.scale), by.scale, simd::splat(1.0F));
      const Ints code = quantize((values(part) - by.offset) / divisor);
      cells = cells ^ simd::shift_left(code, 4 * part);
    }
    std::byte bytes[lanes];
    simd::store_bytes(bytes, cells);
    for_runs([&](auto size, Index lane, Index at)
                 KVATTN_LAMBDA { std::memcpy(codes + at, bytes + lane, size); });
  }

  template <class StepsOf>
  KVATTN_STEP void decode(const std::byte* codes, StepsOf steps, const Row& to) const {
    std::byte bytes[lanes] = {};
    for_runs([&](auto size, Index lane, Index at)
                 KVATTN_LAMBDA { std::memcpy(bytes + lane, codes + at, size); });
    const Ints cells = simd::load_bytes(bytes) ^ simd::splat(flip);
    for (int part = 0; part < per_cell; ++part) {
      const Steps by = steps(part);
      const Ints code = simd::shift_right(cells, 4 * part) & simd::splat(top_code);
      // The product is exact, so it does not matter whether this CPU fuses the addition.
      store_dims(to, dims(part).first, dims(part).end,
                 simd::fma(simd::to_floats(code - simd::splat(zero_code)), by.scale, by.offset));
    }
  }

 private:
  static constexpr int top_code = 2 * traits(P).centre() - 1;
  static constexpr int zero_code = traits(P).offset ? 0 : traits(P).centre();
  static constexpr int flip = P == Precision::s8 ? 0x80 : 0;

  KVATTN_STEP static Ints quantize(Floats steps) {
    steps = simd::max(steps, simd::splat(float{-zero_code}));
    steps = simd::min(steps, simd::splat(float{top_code - zero_code}));
    return simd::to_ints(steps) + simd::splat(zero_code);
  }

  /// Calls `run(Constant<N>, lane, offset)` for runs of N adjacent cells that cover the vector.
  template <class Run>
  KVATTN_STEP void for_runs(Run run) const {
    const Index n = lesser(geometry_.columns - column_, lanes);
    if (geometry_.quads == Quads::columns && geometry_.columns % 4 == 0) {
      for (Index i = 0; i < n; i += 4) {
        run(Constant<4>{}, i, column_offset(geometry_, group_, column_ + i));
      }
    } else if (geometry_.column_stride == 1 && n == lanes) {
      run(Constant<lanes>{}, 0, column_offset(geometry_, group_, column_));
    } else {
      for (Index i = 0; i < n; ++i) {
        run(Constant<1>{}, i, column_offset(geometry_, group_, column_ + i));
      }
    }
  }

  const Geometry& geometry_;
  Index group_;
  Index column_;
};

template <Precision P>
class IntegerCodec {
 public:
  KVATTN_KERNEL static void encode(const Geometry& layout, const Row& from, const Planes& token) {
    const Geometry geometry = layout;  // a copy, which the stores below cannot alias
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index first = group * geometry.group;
      const GroupScale fit = fit_group(from, first, first + geometry.group);
      std::memcpy(token.scales + group * geometry.scale_group_stride, &fit.scale, scale_bytes);
      if constexpr (traits(P).offset) {
        std::memcpy(token.offsets + group * geometry.scale_group_stride, &fit.offset, scale_bytes);
      }
      Steps steps{simd::splat(static_cast<float>(fit.scale)),
                  simd::splat(static_cast<float>(fit.offset))};
      for (Index column = 0; column < geometry.columns; column += lanes) {
        const CodeCells<P> cells(geometry, group, column);
        const auto values = [&](int part) KVATTN_LAMBDA {
          return load_dims(from, cells.dims(part).first, cells.dims(part).end);
        };
        cells.encode(values, SameSteps{steps}, token.codes);
      }
    }
  }

  KVATTN_KERNEL static void decode(const Geometry& layout, const Planes& token, const Row& to) {
    const Geometry geometry = layout;
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index at = group * geometry.scale_group_stride;
      Steps steps{load_half(token.scales + at),
                  traits(P).offset ? load_half(token.offsets + at) : simd::zero()};
      for (Index column = 0; column < geometry.columns; column += lanes) {
        CodeCells<P>(geometry, group, column).decode(token.codes, SameSteps{steps}, to);
      }
    }
  }

 private:
  struct SameSteps {
    const Steps& steps;
    KVATTN_STEP Steps operator()(int) const { return steps; }
  };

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

  KVATTN_STEP static Floats load_half(const std::byte* from) {
    Half half;
    std::memcpy(&half.bits, from, scale_bytes);
    return simd::splat(static_cast<float>(half));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
