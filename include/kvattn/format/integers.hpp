// The integer formats: value = level * scale + offset, with an f16 scale and offset for each group.
//
// A level is a whole number from `lowest` to `highest`, and a cell stores (level - lowest) ^ flip.
// A format with offsets spreads each group's range over its levels, from 0 up. One without has
// levels around 0, and gives the level `peak` to the group's value of the largest magnitude.
#pragma once

#include <kvattn/format/floats.hpp>

namespace kvattn::detail {

/// What follows from an integer format's precision, its width, and whether it has offsets.
template <Precision P, int Bits, bool Offsets>
struct IntegerTraits {
  static constexpr Precision precision = P;
  static constexpr Coding coding = Coding::by_token;
  static constexpr Packing packing = {.bits = Bits, .scale_planes = Offsets ? 2 : 1, .quads = true};
  static constexpr float largest = F16Traits::largest;
  static constexpr std::uint32_t not_finite = 0;
  static constexpr ExactTokens exact = {};
  static constexpr Hint hint = {P};

  static constexpr bool has_offsets = Offsets;
  static constexpr int per_cell = packing.per_cell();
  static constexpr int centre = 1 << (Bits - 1);  // the middle of the unsigned codes
  static constexpr int lowest = Offsets ? 0 : -centre;
  static constexpr int highest = lowest + 2 * centre - 1;
  static constexpr int peak = highest;
  static constexpr int flip = 0;

  /// The level, before it is clamped and rounded to nearest. A number is a float or a vector.
  template <class Number>
  KVATTN_INLINE static Number encode(Number value, Number scale, Number offset) {
    return (value - offset) / scale;
  }
  /// The product is exact, so it does not matter whether the compiler fuses the addition.
  template <class Number>
  KVATTN_INLINE static Number decode(Number level, Number scale, Number offset) {
    return level * scale + offset;
  }
};

struct U8Traits : IntegerTraits<Precision::u8, 8, true> {
  static constexpr Index file_number = 3;
  static constexpr const char* name = "u8";
  static constexpr const char* aliases = "uint8";
};

struct S8Traits : IntegerTraits<Precision::s8, 8, false> {
  static constexpr Index file_number = 4;
  static constexpr const char* name = "s8";
  static constexpr const char* aliases = "i8 int8 q8_0";
  static constexpr int flip = 0x80;  // which makes a cell an int8
};

struct U4Traits : IntegerTraits<Precision::u4, 4, true> {
  static constexpr Index file_number = 5;
  static constexpr const char* name = "u4";
  static constexpr const char* aliases = "uint4 q4_1";
  /// Keys suffer more from 4 bits than values do.
  static constexpr Hint hint = {.keys = Precision::u8, .group = 32};
};

struct S4Traits : IntegerTraits<Precision::s4, 4, false> {
  static constexpr Index file_number = 6;
  static constexpr const char* name = "s4";
  static constexpr const char* aliases = "i4 int4 q4_0";
  static constexpr Hint hint = {.keys = Precision::u8};
  static constexpr int peak = lowest;  // -8, the level without an opposite; so scales have a sign
};

/// The same codes, with a scale and an offset for each dim of a tile. A tile has no codes until it
/// is finished, so it waits in the tail. With 4 bits the tile before it is read there too, so that
/// no query meets coarse codes among its nearest keys, nor scales that a draft's other branches
/// have set. One more tile makes a rollback of up to 64 tokens lossless.
template <class T>
struct ByChannelTraits : T {
  using ByToken = T;
  static constexpr Coding coding = Coding::by_channel;
  static constexpr Index lag = T::packing.bits < 8 ? tile_tokens : 0;
  static constexpr ExactTokens exact = {.tail = lag + 2 * tile_tokens, .lag = lag};
};

}  // namespace kvattn::detail

namespace kvattn {

/// value = code * scale + offset, with an f16 scale and offset for each `Group` dims of a token.
template <Index Group>
struct U8 : detail::FormatTag<detail::U8Traits, Group> {};
template <Index Group>
struct U4 : detail::FormatTag<detail::U4Traits, Group> {};

/// value = code * scale, the code being an int8. S8<32> means what ggml's q8_0 does.
template <Index Group>
struct S8 : detail::FormatTag<detail::S8Traits, Group> {};

/// value = (code - 8) * scale, and the scale has a sign. S4<32> means what ggml's q4_0 does.
template <Index Group>
struct S4 : detail::FormatTag<detail::S4Traits, Group> {};

}  // namespace kvattn
