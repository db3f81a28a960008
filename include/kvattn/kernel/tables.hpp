// Picks the kernels for each format, side and arrangement, and gathers them into tables.
#pragma once

#include <kvattn/kernel/codec/compact.hpp>
#include <kvattn/kernel/codec/untile.hpp>
#include <kvattn/kernel/described.hpp>
#include <kvattn/kernel/direct/by_channel.hpp>
#include <kvattn/kernel/direct/floats.hpp>
#include <kvattn/kernel/direct/integer_accumulate.hpp>
#include <kvattn/kernel/load/bias.hpp>
#include <kvattn/kernel/load/scales.hpp>
#include <kvattn/kernel/matrix/kernel.hpp>
#include <kvattn/kernel/ranking.hpp>
#include <kvattn/kernel/softmax/sampling.hpp>
#include <kvattn/kernel/softmax/softmax.hpp>

#ifdef KVATTN_MATRIX_UNIT
#include <kvattn/kernel/unit/tables.hpp>
#endif

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

/// The fastest 16-bit products of this instruction set. Keys get int16 where there is a choice, as
/// bf16 has too few bits for biased ones.
template <Side S>
using RelaxedProducts =
    std::conditional_t<simd::has_word_dots && (S == Side::keys || !simd::has_bfloat_dots),
                       MatrixWords,
                       std::conditional_t<simd::has_bfloat_dots, MatrixBFloats, MatrixFloats>>;

/// In float32, a direct kernel whose vectors lie across the sums differs from the matrix kernel
/// only in converting its cells each time. Packing then takes more rows to repay.
template <class F, Side S, bool Along, class Products>
using FloatMatrixKernel = MatrixKernel<S, Products, FloatPacker<F, S, Along, Products>,
                                       Products::depth == 1 && !Along ? 192 : 64>;

/// An int8 kernel for bf16 cells that the CPU could multiply as they are stored. Rounding them then
/// takes a larger job to repay.
template <class Kernel>
struct ForLargeJobs {
  static constexpr TileKernel describe() {
    TileKernel kernel = Kernel::describe();
    kernel.shape.least_coarse_rows = 128;
    kernel.shape.least_coarse_keys = 16 * tile_tokens;
    return kernel;
  }
};

template <class F, Side S, Arrangement A>
constexpr SideKernels float_kernels() {
  constexpr bool keys = S == Side::keys;
  constexpr bool along = is_summed_along(S, A);
  using Score = std::conditional_t<along, ScoreAlong<F>, ScoreAcross<F, A == Arrangement::tiled>>;
  using Accumulate = std::conditional_t<along, AccumulateAlong<F>, AccumulateAcross<F>>;
  using Products =
      std::conditional_t<(FastestProducts<F>::depth > 1) && !along, MatrixBFloats, MatrixFloats>;
  const TileKernel* const direct = &described<std::conditional_t<keys, Score, Accumulate>>;
  SideKernels kernels{direct, keys == along ? direct : nullptr,
                      &described<FloatMatrixKernel<F, S, along, Products>>,
                      &described<FloatMatrixKernel<F, S, along, RelaxedProducts<S>>>};
  if constexpr (Products::depth > 1) kernels.relaxed = kernels.matrix;  // nothing is to be gained
  // int16 has the rate of bf16, and about the precision of f16.
  if constexpr (keys && std::is_same_v<F, F16Traits> && simd::has_word_dots) {
    kernels.ranking =
        &described<MatrixKernel<S, MatrixWords, FloatPacker<F, S, along, MatrixWords>, 32>>;
  }
  if constexpr (simd::has_byte_dots) {
    using Coarse = FloatMatrixKernel<F, S, along, MatrixBytes>;
    kernels.coarse_matrix =
        &described<std::conditional_t<(Products::depth > 1), ForLargeJobs<Coarse>, Coarse>>;
  }
  return kernels;
}

template <class F, Side S, Arrangement A, bool Widens = false>
constexpr SideKernels integer_kernels() {
  constexpr bool keys = S == Side::keys;
  using Loader = QuadLoader<S, A>;
  SideKernels kernels{
      &described<std::conditional_t<keys, IntegerScore<F, Loader>, IntegerAccumulate<F, Loader>>>};
  if (A == Arrangement::dim_innermost) kernels.listed = kernels.direct;
  // 4-bit keys have byte products, which no matrix kernel beats.
  if constexpr (simd::has_word_dots && (!keys || F::per_cell == 1)) {
    const auto matrix = []<class Products>(Products) {
      return &described<MatrixKernel<S, Products, CodePacker<F, S, Loader, Products, Widens>>>;
    };
    kernels.matrix = matrix(MatrixWords{});
    kernels.relaxed = matrix(RelaxedProducts<S>{});
    if constexpr (simd::has_byte_dots) kernels.coarse_matrix = matrix(MatrixBytes{});
  }
  return kernels;
}

template <class F, Side S, Arrangement A>
constexpr SideKernels vector_kernels() {
  constexpr bool keys = S == Side::keys;
  using Loader = QuadLoader<S, A>;
  SideKernels kernels;
  if constexpr (F::coding == Coding::floats) {
    kernels = float_kernels<F, S, A>();
  } else if constexpr (F::coding == Coding::by_token) {
    kernels = integer_kernels<F, S, A>();
    // Not for keys: a real model's are biased, and making up for that costs what int8 queries save.
    if constexpr (simd::has_byte_dots && !keys && F::has_offsets &&
                  A != Arrangement::token_innermost) {
      kernels.coarse_direct = &described<IntegerAccumulate<F, Loader, /*InBytes=*/true>>;
    }
  } else if constexpr (F::coding == Coding::by_channel && keys) {
    kernels.direct = &described<ChannelScore<F, Loader>>;
    if constexpr (A == Arrangement::dim_innermost) {
      kernels.listed = &described<ListedChannelScore<F>>;
    }
  } else if constexpr (F::coding == Coding::compact && A == Arrangement::tiled && keys) {
    kernels.direct = &described<Rotated<F, S, ChannelScore<ByChannelTraits<U4Traits>, Loader>>>;
  } else if constexpr (F::coding == Coding::compact && A == Arrangement::tiled) {
    kernels = integer_kernels<U4Traits, S, A, F::packing.needs_widening()>();
    kernels.direct = &described<Rotated<F, S, IntegerAccumulate<U4Traits, Loader>>>;
  }
  return kernels;
}

template <class F, Side S, Arrangement A>
constexpr SideKernels pick_kernels() {
  SideKernels kernels = vector_kernels<F, S, A>();
#ifdef KVATTN_MATRIX_UNIT
  constexpr bool has_kernels = F::coding == Coding::compact
                                   ? A == Arrangement::tiled
                                   : F::coding != Coding::by_channel || S == Side::keys;
  if constexpr (has_kernels) kernels.on_unit = &unit_table<F, S, A, vector_kernels<F, S, A>>;
#endif
  return kernels;
}

/// Each I stands for one of the two sides, with one of the three arrangements that have kernels.
template <class F, unsigned Sides, unsigned Arrangements, int... I>
constexpr Kernels make_kernels(std::integer_sequence<int, I...>) {
  using ByCoding = std::tuple<FloatCodec<F>, IntegerCodec<F>, ChannelCodec<F>, CompactCodec<F>>;
  using Codec = std::tuple_element_t<static_cast<std::size_t>(F::coding), ByCoding>;
  Kernels kernels{lanes, nullptr, nullptr, Codec::decode};
  if constexpr (info_of<F>.stripe() == 1) {
    kernels.encode = Codec::encode;
  } else {
    kernels.encode_tile = Codec::encode_tile;
  }
  const auto add = [&]<int S, int A>(Constant<S>, Constant<A>) {
    if constexpr ((Sides & only(S)) != 0 && (Arrangements & only(A)) != 0) {
      kernels.tiles[S][A] = pick_kernels<F, Side{S}, Arrangement{A}>();
    }
  };
  (add(Constant<I / 3>{}, Constant<I % 3>{}), ...);
  return kernels;
}

/// A format's kernels for some sides and arrangements. Only those are compiled.
template <class F, unsigned Sides = every, unsigned Arrangements = every>
inline constexpr Kernels store_table = [] {
  Kernels kernels = make_kernels<F, Sides, Arrangements>(std::make_integer_sequence<int, 6>{});
  constexpr unsigned rows = only(Arrangement::dim_innermost);
  if constexpr (F::exact.size() > 0) kernels.exact = &store_table<F16Traits, Sides, rows>;
  return kernels;
}();

/// Every program compiles the kernels for decoded tiles, and decoding takes most of their time. So
/// the direct ones have two sizes of panel only.
template <Side S>
struct Decoded {
  using Kernel =
      std::conditional_t<S == Side::keys, ScoreAlong<F32Traits>, AccumulateAcross<F32Traits>>;
  template <class Products>
  using Matrix = MatrixKernel<S, Products, FloatPacker<F32Traits, S, S == Side::keys, Products>>;

  static constexpr TileKernel describe() {
    return {.product = FloatProducts<F32Traits>::name,
            .shape = {.panel_rows = 4, .job_panels = 12},
            .panels = panels_of<Kernel, 1, 1, 1, 4>};
  }
  static constexpr SideKernels on_vectors() {
    return {&described<Decoded>, &described<Decoded>, &described<Matrix<MatrixFloats>>,
            &described<Matrix<RelaxedProducts<S>>>};
  }
  static constexpr SideKernels kernels() {
    SideKernels all = on_vectors();
#ifdef KVATTN_MATRIX_UNIT
    all.on_unit = &unit_table<F32Traits, S, Arrangement::dim_innermost, on_vectors>;
#endif
    return all;
  }
};

inline constexpr RowKernels row_table = {
    .isa = simd::isa_name,
#ifdef KVATTN_MATRIX_UNIT
    .unit_failure = unit_failure,
    .base_isa = MatrixUnit::base_isa,
#else
    .unit_failure = []() -> const char* { return nullptr; },
#endif
    .lanes = lanes,
    .decoded = {Decoded<Side::keys>::kernels(), Decoded<Side::values>::kernels()},
    .load_rows = load_rows,
    .store_rows = store_rows,
    .is_within = is_within,
    .gather_scales = gather_scales,
    .clear = clear_softmax,
    .weigh = weigh,
    .merge = merge_softmax,
    .totals = total_weights,
    .choose_blocks = BlockChoice::choose,
    .move_block = BlockChoice::move,
    .hide_scores = hide_scores,
    .cap_scores = cap_scores,
    .slope_scores = slope_scores,
    .bias_scores = bias_scores,
    .load_mask = load_mask,
    .load_tile_bias = load_tile_bias,
    .exponentiate = exponentiate,
    .sum_heads = sum_heads,
    .count_above = count_above,
    .untile = untile_block};

}  // namespace kvattn::detail::inline KVATTN_ABI
