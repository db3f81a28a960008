// Gathers each precision's kernels into a table.
#pragma once

#include <kvattn/kernel/codec.hpp>
#include <kvattn/kernel/float_kernels.hpp>
#include <kvattn/kernel/integer_mix.hpp>
#include <kvattn/kernel/integer_score.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

constexpr TileKernels float_table(decltype(TileKernels::score) score,
                                  decltype(TileKernels::mix) mix) {
  return {.dot = "f32",
          .fits_keys = [](const Geometry&) { return true; },
          .fits_values = [](const Geometry&) { return true; },
          .reads_whole_blocks = false,
          .rounded_bytes = [](const Geometry&, Index) { return Index{0}; },
          .prepare = [](const Geometry&, const Queries&) {},
          .score = score,
          .mix = mix};
}

template <Precision P, class KeyReader, class ValueReader>
constexpr TileKernels integer_table() {
  return {.dot = RoundedQueries<P>::Dot::name,
          .fits_keys = IntegerScore<P, KeyReader>::fits,
          .fits_values = IntegerMix<P, ValueReader>::fits,
          .reads_whole_blocks = true,
          .rounded_bytes = RoundedQueries<P>::bytes,
          .prepare = RoundedQueries<P>::prepare,
          .score = IntegerScore<P, KeyReader>::score,
          .mix = IntegerMix<P, ValueReader>::mix};
}

template <Precision P>
constexpr Kernels make_kernels() {
  if constexpr (traits(P).scaled) {
    return {IntegerCodec<P>::encode,
            IntegerCodec<P>::decode,
            {integer_table<P, TiledReader, TiledReader>(),
             integer_table<P, AlongReader, AcrossReader>(),
             integer_table<P, AcrossReader, AlongReader>()}};
  } else {
    using Float = FloatKernels<P>;
    return {FloatCodec<P>::encode,
            FloatCodec<P>::decode,
            {float_table(Float::score_across, Float::mix_across),
             float_table(Float::score_along, Float::mix_across),
             float_table(Float::score_across, Float::mix_along)}};
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
