// The compact formats: integer codes of rotated heads, between an exact head and an exact tail.
//
// A rotation spreads a head's large channels over all of its dims; kernel/codec/rotation.hpp
// defines it. Rotated keys are then coded by channel, and rotated values by token. A model attends
// most to its first and its latest tokens, so those are read in f16, and are not rotated.
#pragma once

#include <kvattn/format/integers.hpp>

namespace kvattn::detail {

inline constexpr Index compact_value_group = 64;  // or the whole head, if this does not divide it
inline constexpr Index most_compact_dims = 1024;  // the codec keeps a block on the stack

template <Precision P, int Bits>
struct CompactTraits : IntegerTraits<P, Bits, true> {
  static constexpr Coding coding = Coding::compact;
  /// The unfinished tile and the one before it are read from the tail. A third tile makes a
  /// rollback of up to 64 tokens lossless.
  static constexpr ExactTokens exact = {
      .head = block_tokens, .tail = 3 * tile_tokens, .lag = tile_tokens};
  static constexpr const char* aliases = "";
};

struct Compact4Traits : CompactTraits<Precision::compact4, 4> {
  static constexpr Index file_number = 7;
  static constexpr const char* name = "compact4";
};

struct Compact3Traits : CompactTraits<Precision::compact3, 3> {
  static constexpr Index file_number = 8;
  static constexpr const char* name = "compact3";
};

}  // namespace kvattn::detail

namespace kvattn {

/// 4.5 and 3.5 bits for each value, and some f16 tokens for each sequence. They need `Tiled`.
struct Compact4 : detail::FormatTag<detail::Compact4Traits> {};
struct Compact3 : detail::FormatTag<detail::Compact3Traits> {};

}  // namespace kvattn
