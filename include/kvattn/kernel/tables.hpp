// Gathers kernels into tables: one for each precision, side and arrangement.
#pragma once

#include <kvattn/kernel/channels.hpp>
#include <kvattn/kernel/float_kernels.hpp>
#include <kvattn/kernel/integer_mix.hpp>
#include <kvattn/kernel/integer_score.hpp>
#include <kvattn/kernel/softmax.hpp>
#include <kvattn/kernel/untile.hpp>

#include <type_traits>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

/// The reader for an arrangement, if kernels sum over the axis that is innermost in `Summed`.
template <Arrangement A, Arrangement Summed>
using ReaderFor = std::conditional_t<A == Arrangement::tiled, TiledReader,
                                     std::conditional_t<A == Summed, AlongReader, AcrossReader>>;

template <Precision P, Arrangement A, int... R>
constexpr TileKernels key_kernels(std::integer_sequence<int, R...>) {
  if constexpr (traits(P).scaled) {
    using Score = IntegerScore<P, ReaderFor<A, Arrangement::dim_innermost>>;
    return {.dot = QueryDot<P, 1>::name,
            .reads_whole_blocks = true,
            .fits = Score::fits,
            .rounded_bytes = RoundedQueries<P, QueryDot<P, 1>>::bytes,
            .prepare = round_queries<P>,
            .run = {Score::template score<R>...}};
  } else if constexpr (A == Arrangement::dim_innermost) {
    return {.dot = "f32",
            .run = {FloatKernels<P>::template score_along<R>...},
            .run_wide = FloatKernels<P>::template score_along<wide_rows>};
  } else {
    using Products = typename FloatKernels<P>::Across;
    return {.dot = Products::name,
            .prepare = Products::depth > 1 ? FloatKernels<P>::round_queries : nullptr,
            .run = {FloatKernels<P>::template score_across<R>...},
            .run_wide = FloatKernels<P>::template score_across<wide_rows>};
  }
}

template <Precision P, Arrangement A, int... R>
constexpr TileKernels value_kernels(std::integer_sequence<int, R...>) {
  if constexpr (traits(P).scaled) {
    using Mix = IntegerMix<P, ReaderFor<A, Arrangement::token_innermost>>;
    return {.dot = WordDot<1>::name,
            .reads_whole_blocks = true,
            .fits = Mix::fits,
            .run = {Mix::template mix<R>...}};
  } else if constexpr (A == Arrangement::token_innermost) {
    return {.dot = "f32",
            .run = {FloatKernels<P>::template mix_along<R>...},
            .run_wide = FloatKernels<P>::template mix_along<wide_rows>};
  } else {
    return {.dot = FloatKernels<P>::Across::name,
            .run = {FloatKernels<P>::template mix_across<R>...},
            .run_wide = FloatKernels<P>::template mix_across<wide_rows>};
  }
}

/// A kernel for R rows, from the one for a single row.
template <int R, auto Kernel>
void row_by_row(const Geometry& geometry, const Tile& tile, const Panel& panel) {
  for (Index r = 0; r < R; ++r) {
    Kernel(geometry, tile,
           {panel.rows + r * panel.stride, panel.stride, panel.scores + r * tile_tokens, nullptr});
  }
}

/// For tiles that were decoded. Every program has these and decoding takes most of their time, so
/// they are kept few.
template <auto One, auto Four>
inline constexpr TileKernels two_kernels = {
    .dot = "f32", .run = {One, row_by_row<2, One>, row_by_row<3, One>, Four}};

/// The tables for some sides and arrangements. Only those are compiled; the others stay empty.
template <Precision P, unsigned Sides, unsigned Arrangements>
constexpr Kernels make_kernels() {
  using Codec = std::conditional_t<traits(P).scaled, IntegerCodec<P>, FloatCodec<P>>;
  Kernels kernels{lanes, Codec::encode, Codec::decode, {}, {}};
  const auto add = [&]<Arrangement A>() {
    if constexpr ((Arrangements & only(A)) != 0) {
      using Counts = std::integer_sequence<int, 1, 2, 3, 4>;
      static_assert(Counts::size() == panel_rows);
      constexpr int i = static_cast<int>(A);
      if constexpr ((Sides & only(Side::keys)) != 0) kernels.keys[i] = key_kernels<P, A>(Counts{});
      if constexpr ((Sides & only(Side::values)) != 0) {
        kernels.values[i] = value_kernels<P, A>(Counts{});
      }
    }
  };
  add.template operator()<Arrangement::tiled>();
  add.template operator()<Arrangement::dim_innermost>();
  add.template operator()<Arrangement::token_innermost>();
  return kernels;
}

template <Precision P, unsigned Sides = every, unsigned Arrangements = every>
inline constexpr Kernels store_table = make_kernels<P, Sides, Arrangements>();

template <Precision P, Precision Tail = Precision::f16>
inline constexpr ChannelKernels channel_table = {
    &store_table<Tail, only(Side::keys), only(Arrangement::dim_innermost)>, ChannelCodec<P>::encode,
    ChannelCodec<P>::decode, fold_channels, shift_scores};

using DecodedKernels = FloatKernels<Precision::f32>;

inline constexpr RowKernels row_table = {
    .isa = simd::isa_name,
    .lanes = lanes,
    .decoded = {&two_kernels<DecodedKernels::score_along<1>, DecodedKernels::score_along<4>>,
                &two_kernels<DecodedKernels::mix_across<1>, DecodedKernels::mix_across<4>>},
    .convert_row = convert_row,
    .load_rows = load_rows,
    .store_rows = store_rows,
    .is_within = is_within,
    .weigh = SoftmaxKernels::weigh,
    .merge = SoftmaxKernels::merge,
    .totals = SoftmaxKernels::totals,
    .hide_scores = hide_scores,
    .cap_scores = cap_scores,
    .slope_scores = slope_scores,
    .bias_scores = bias_scores,
    .load_mask = load_mask,
    .count_hidden = count_hidden,
    .exponentiate = exponentiate,
    .untile = Untile::run};

}  // namespace kvattn::detail::inline KVATTN_ABI
