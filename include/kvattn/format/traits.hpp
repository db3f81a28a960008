// What a format's traits type must state, and the same facts as a run-time value.
//
// A traits type has a static member for each field of `FormatInfo`, and a scalar `encode` and
// `decode` that define what its bits mean. floats.hpp and integers.hpp have the examples.
#pragma once

#include <kvattn/core/planes.hpp>
#include <kvattn/core/precision.hpp>

namespace kvattn {

/// As a group size: one scale for all dims of a head.
inline constexpr Index WholeHead = -1;

/// As a group size, for `U8` or `U4` keys: a scale and offset for each dim of 64 tokens, so that
/// channels which are large or biased cost the others nothing. The newest tokens stay in f16.
inline constexpr Index ByChannel = -2;

}  // namespace kvattn

namespace kvattn::detail {

/// A format as the user names it.
struct Format {
  Precision precision = Precision::f16;
  Index group = WholeHead;

  bool operator==(const Format&) const = default;
};

/// The family of kernels that reads a format.
enum class Coding {
  floats,      // each cell is a value
  by_token,    // integer codes, with a scale for each group of a token's dims
  by_channel,  // integer codes, with a scale for each dim of a tile
  compact,     // integer codes of rotated heads: keys by channel, and values by token
};

/// The tokens that each sequence also keeps in f16. view/runs.hpp draws them.
struct ExactTokens {
  Index head = 0;  // its first tokens: whole blocks
  Index tail = 0;  // room for its latest tokens: whole tiles, the unfinished one among them
  Index lag = 0;   // how many tokens of finished tiles are read from the tail too: whole tiles

  KVATTN_INLINE constexpr Index size() const { return head + tail; }
};

/// What `kv_cache_precision` implies when it names a format. The values get that format itself.
struct Hint {
  Precision keys;   // if it codes by token, it serves only where their group size is named too
  Index group = 0;  // 0 leaves it to the default
};

struct FormatInfo {
  Precision precision;
  Index file_number;    // what prompt files store for the precision; it never changes
  const char* name;     // in configurations and messages
  const char* aliases;  // other spellings, with spaces between them
  Coding coding;
  Packing packing;
  float largest;             // the magnitude up to which it accepts values
  std::uint32_t not_finite;  // a cell with all of these bits is NaN or infinite; 0 if none is
  ExactTokens exact;
  Hint hint;

  KVATTN_INLINE constexpr bool by_channel() const { return coding == Coding::by_channel; }
  KVATTN_INLINE constexpr bool is_compact() const { return coding == Coding::compact; }
  KVATTN_INLINE constexpr bool serves_values() const { return !by_channel(); }
  /// How many tokens are encoded together. They start at a multiple of that number.
  KVATTN_INLINE constexpr Index stripe() const {
    return by_channel() || is_compact() ? tile_tokens : 1;
  }
  /// The format of a store whose groups have that many dims.
  KVATTN_INLINE Format with(Index dims) const {
    return {precision, by_channel() ? ByChannel : is_compact() ? WholeHead : dims};
  }
};

#define KVATTN_STATED(member)                                                   \
  [] {                                                                          \
    static_assert(                                                              \
        requires { T::member; }, "a format's traits must state `" #member "`"); \
    return T::member;                                                           \
  }()

template <class T>
constexpr FormatInfo describe() {
  static_assert(
      requires { T::decode(T::encode(0.0F)); } ||
          requires { T::decode(T::encode(0., 1., 0.), 1., 0.); },
      "a format's traits must state a scalar `encode` and `decode`");
  constexpr FormatInfo info{KVATTN_STATED(precision), KVATTN_STATED(file_number),
                            KVATTN_STATED(name),      KVATTN_STATED(aliases),
                            KVATTN_STATED(coding),    KVATTN_STATED(packing),
                            KVATTN_STATED(largest),   KVATTN_STATED(not_finite),
                            KVATTN_STATED(exact),     KVATTN_STATED(hint)};
  constexpr Index bits = info.packing.bits;
  static_assert(info.coding != Coding::floats || bits == 8 || bits == 16 || bits == 32,
                "the kernels read floats of 8, 16 or 32 bits");
  static_assert(info.coding == Coding::floats || bits == 4 || bits == (info.is_compact() ? 3 : 8),
                "the kernels read integer codes of 4 or 8 bits, and compact ones of 3 or 4");
  static_assert(info.not_finite == 0 ||
                    info.not_finite + (info.not_finite & -info.not_finite) == 1U << (bits - 1),
                "the `not_finite` bits are adjacent, and end just under the sign");
  static_assert(info.exact.size() == 0 || info.largest <= 65504, "exact tokens must fit in f16");
  static_assert(info.exact.head % block_tokens == 0 && info.exact.head < tile_tokens,
                "an exact head is whole blocks, and less than a tile");
  static_assert((info.exact.tail | info.exact.lag) % tile_tokens == 0 &&
                    (info.exact.tail > info.exact.lag || info.exact.lag + info.stripe() == 1),
                "an exact tail is whole tiles, and holds its lag and all tokens without codes");
  return info;
}

#undef KVATTN_STATED

template <class T>
inline constexpr FormatInfo info_of = describe<T>();

/// The base of the types that users name, such as `U8<32>`.
template <class T, Index Group = WholeHead>
struct FormatTag {
  static_assert(Group > 0 || Group == WholeHead ||
                    (Group == ByChannel && T::packing.scale_planes == 2),
                "a group size is positive, WholeHead or, for U8 and U4, ByChannel");
  static_assert(Group < 0 || Group % T::packing.per_cell() == 0, "a 4-bit group size must be even");
  static constexpr Format format{T::precision, Group};
};

}  // namespace kvattn::detail
