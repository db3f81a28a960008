// Gathers kernels into tables: one for each precision, side and arrangement.
#pragma once

#include <kvattn/kernel/codec.hpp>
#include <kvattn/kernel/float_kernels.hpp>
#include <kvattn/kernel/integer_mix.hpp>
#include <kvattn/kernel/integer_score.hpp>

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
    return {.dot = RoundedQueries<P>::Dot::name,
            .reads_whole_blocks = true,
            .fits = Score::fits,
            .rounded_bytes = RoundedQueries<P>::bytes,
            .prepare = {RoundedQueries<P>::template prepare<R>...},
            .run = {Score::template score<R>...}};
  } else if constexpr (A == Arrangement::dim_innermost) {
    return {.dot = "f32", .run = {FloatKernels<P>::template score_along<R>...}};
  } else {
    return {.dot = "f32", .run = {FloatKernels<P>::template score_across<R>...}};
  }
}

template <Precision P, Arrangement A, int... R>
constexpr TileKernels value_kernels(std::integer_sequence<int, R...>) {
  if constexpr (traits(P).scaled) {
    using Mix = IntegerMix<P, ReaderFor<A, Arrangement::token_innermost>>;
    return {.dot = RoundedWeights<P>::Dot::name,
            .reads_whole_blocks = true,
            .fits = Mix::fits,
            .run = {Mix::template mix<R>...}};
  } else if constexpr (A == Arrangement::token_innermost) {
    return {.dot = "f32", .run = {FloatKernels<P>::template mix_along<R>...}};
  } else {
    return {.dot = "f32", .run = {FloatKernels<P>::template mix_across<R>...}};
  }
}

/// Sets of sides and of arrangements, as bits.
template <class Enum>
constexpr unsigned only(Enum member) {
  return 1U << static_cast<int>(member);
}
inline constexpr unsigned every = ~0U;

/// The tables for some sides and arrangements. Only those are compiled; the others stay empty.
template <Precision P, unsigned Sides, unsigned Arrangements>
constexpr Kernels make_kernels() {
  using Codec = std::conditional_t<traits(P).scaled, IntegerCodec<P>, FloatCodec<P>>;
  Kernels kernels{lanes, Codec::encode, Codec::decode, {}, {}};
  const auto add = [&]<Arrangement A>() {
    if constexpr ((Arrangements & only(A)) != 0) {
      constexpr std::integer_sequence<int, 1, 2, 3, 4> rows;
      static_assert(rows.size() == panel_rows);
      constexpr int i = static_cast<int>(A);
      if constexpr ((Sides & only(Side::keys)) != 0) kernels.keys[i] = key_kernels<P, A>(rows);
      if constexpr ((Sides & only(Side::values)) != 0)
        kernels.values[i] = value_kernels<P, A>(rows);
    }
  };
  add.template operator()<Arrangement::tiled>();
  add.template operator()<Arrangement::dim_innermost>();
  add.template operator()<Arrangement::token_innermost>();
  return kernels;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
