// Picks the kernels for each format, side and arrangement, and gathers them into tables.
#pragma once

#include <kvattn/kernel/codec/compact.hpp>
#include <kvattn/kernel/codec/untile.hpp>
#include <kvattn/kernel/direct/by_channel.hpp>
#include <kvattn/kernel/direct/floats.hpp>
#include <kvattn/kernel/direct/integer_accumulate.hpp>
#include <kvattn/kernel/matrix/multiply.hpp>
#include <kvattn/kernel/matrix/unpack.hpp>
#include <kvattn/kernel/softmax/softmax.hpp>

#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

template <class F, Side S, bool Along>
constexpr TileKernels pick_float_kernels() {
  constexpr bool keys = S == Side::keys;
  using Score = std::conditional_t<Along, ScoreAlong<F>, ScoreAcross<F>>;
  using Accumulate = std::conditional_t<Along, AccumulateAlong<F>, AccumulateAcross<F>>;
  TileKernels kernels = std::conditional_t<keys, Score, Accumulate>::entry();
  kernels.unpack = unpack_floats<F, S, Along>;
  kernels.wide = FastestProducts<F>::depth > 1 && !Along ? Product::bf16 : Product::f32;
  // In float32, these kernels are the wide ones but for their conversions.
  if (!Along) kernels.least_f32_rows = 192;
  if constexpr (FastestProducts<F>::depth > 1 && (keys || !Along)) {
    kernels.pair = pack_bfloat_pairs<S, Along>;
  }
  return kernels;
}

template <class F, Side S, Arrangement A>
constexpr TileKernels pick_kernels() {
  constexpr bool keys = S == Side::keys;
  // Whether adjacent cells belong to one sum: keys sum over dims, and values over tokens.
  constexpr bool along = A == (keys ? Arrangement::dim_innermost : Arrangement::token_innermost);
  using Loader = std::conditional_t<A == Arrangement::tiled, TiledLoader,
                                    std::conditional_t<along, AlongLoader, AcrossLoader>>;
  TileKernels kernels;
  if constexpr (F::coding == Coding::floats) {
    kernels = pick_float_kernels<F, S, along>();
  } else if constexpr (F::coding == Coding::by_token && keys) {
    kernels = IntegerScore<F, Loader>::entry();
    // 4-bit keys have byte products, which no wide kernel beats.
    if constexpr (simd::has_word_dots && F::per_cell == 1) {
      kernels.unpack = unpack_key_codes<F, Loader>;
      kernels.wide = Product::codes;
    }
  } else if constexpr (F::coding == Coding::by_token) {
    kernels = IntegerAccumulate<F, Loader>::entry();
    if constexpr (simd::has_word_dots) {
      kernels.unpack = unpack_value_codes<F, Loader>;
      kernels.wide = Product::i16;
    }
  } else if constexpr (F::coding == Coding::by_channel && keys) {
    kernels = ChannelScore<F, Loader>::entry();
  } else if constexpr (F::coding == Coding::compact && A == Arrangement::tiled) {
    kernels = pick_kernels<std::conditional_t<keys, ByChannelTraits<U4Traits>, U4Traits>, S, A>();
    kernels.rotate = keys ? rotate_queries : rotate_outputs;
    if (F::packing.needs_widening()) kernels.widen = widen_tile;
  }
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
/// they have two sizes of panel only.
template <class Kernel, Side S>
inline constexpr TileKernels decoded_kernels = {
    .product = "f32",
    .panels = panels_of<Kernel, 1, 1, 1, 4>,
    .job_rows = 48,
    .unpack = unpack_floats<F32Traits, S, S == Side::keys>};

/// The wide kernels of one side, by Product. Only those that the instruction set has are compiled.
template <template <class> class Kernel>
constexpr std::array<WideKernels, 3> wide_kernels() {
  std::array<WideKernels, 3> all = {Kernel<WideFloats>::entry()};
  if constexpr (simd::has_bfloat_dots) all[1] = Kernel<WideBFloats>::entry();
  if constexpr (simd::has_word_dots) all[2] = Kernel<WideWords>::entry();
  return all;
}

inline constexpr RowKernels row_table = {
    .isa = simd::isa_name,
    .lanes = lanes,
    .decoded = {decoded_kernels<ScoreAlong<F32Traits>, Side::keys>,
                decoded_kernels<AccumulateAcross<F32Traits>, Side::values>},
    .wide = {wide_kernels<WideScore>(), wide_kernels<WideAccumulate>()},
    .relaxed = simd::has_bfloat_dots ? Product::bf16
               : simd::has_word_dots ? Product::i16
                                     : Product::f32,
    .load_rows = load_rows,
    .store_rows = store_rows,
    .is_within = is_within,
    .update_softmax = update_softmax,
    .merge = merge_softmax,
    .totals = total_weights,
    .hide_scores = hide_scores,
    .cap_scores = cap_scores,
    .slope_scores = slope_scores,
    .bias_scores = bias_scores,
    .load_mask = load_mask,
    .count_hidden = count_hidden,
    .exponentiate = exponentiate,
    .untile = untile_block};

}  // namespace kvattn::detail::inline KVATTN_ABI
