// Encodes one head of one token into a store, and decodes it, in any layout.
#pragma once

#include <kvattn/core/half.hpp>
#include <kvattn/kernel/cells.hpp>
#include <kvattn/kernel/scale.hpp>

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
    const Index first = column_offset(geometry_, group_, column_);
    const Index stride = geometry_.column_stride;
    if (n < lanes || (geometry_.quads == Quads::columns && geometry_.columns % 4 != 0)) {
      for (Index i = 0; i < n; ++i) {
        run(Constant<1>{}, i, column_offset(geometry_, group_, column_ + i));
      }
    } else if (geometry_.quads == Quads::columns) {
      for_cells<1, lanes / 4>(
          [&](int, int i) KVATTN_LAMBDA { run(Constant<4>{}, 4 * i, first + 4 * i * stride); });
    } else if (stride == 1) {
      run(Constant<lanes>{}, 0, first);
    } else {
      for_cells<1, lanes>([&](int, int i)
                              KVATTN_LAMBDA { run(Constant<1>{}, i, first + i * stride); });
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
    GroupScales fitted;
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index lane = group % lanes;
      if (lane == 0) fit_groups(geometry, from, group, fitted);
      const Index at = group * geometry.scale_group_stride;
      std::memcpy(token.scales + at, &fitted.scale_bits[lane], scale_bytes);
      if (traits(P).offset) std::memcpy(token.offsets + at, &fitted.offset_bits[lane], scale_bytes);
      Steps steps{simd::splat(fitted.scales[lane]), simd::splat(fitted.offsets[lane])};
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

  /// Up to a vector of groups, from `first` on.
  KVATTN_STEP static void fit_groups(const Geometry& geometry, const Row& row, Index first,
                                     GroupScales& fitted) {
    float lows[lanes] = {};
    float highs[lanes] = {};
    for (Index lane = 0; lane < lesser(lanes, geometry.groups - first); ++lane) {
      const Index end = (first + lane + 1) * geometry.group;
      Floats high = simd::splat(-65504.0F);
      Floats low = simd::splat(65504.0F);
      for (Index d = end - geometry.group; d < end; d += lanes) {
        const Floats x = load_dims(row, d, end);
        const bool whole = end - d >= lanes;
        high = simd::max(high, whole ? x : simd::keep_first(x, end - d, high));
        low = simd::min(low, whole ? x : simd::keep_first(x, end - d, low));
      }
      const Ints ends[2] = {simd::as_ints(simd::zero() - low), simd::as_ints(high)};
      float folded[lanes];
      simd::store(folded, simd::as_floats(
                              simd::fold({ends[0], ends[1], ends[0], ends[1]}, simd::max_floats)));
      lows[lane] = -folded[0];
      highs[lane] = folded[1];
    }
    fitted.fit<P>(simd::load_floats(lows), simd::load_floats(highs));
  }

  KVATTN_STEP static Floats load_half(const std::byte* from) {
    Half half;
    std::memcpy(&half.bits, from, scale_bytes);
    return simd::splat(static_cast<float>(half));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
