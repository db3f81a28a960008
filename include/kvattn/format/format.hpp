// The formats: what the bits of a store mean.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/precision.hpp>

#include <concepts>

namespace kvattn {

/// As a group size: one scale for all dims of a head.
inline constexpr Index WholeHead = -1;

/// As a group size, for `U8` or `U4` keys: a scale and offset for each dim of 64 tokens, so that
/// channels which are large or biased cost the others nothing. The newest tokens stay in f16.
inline constexpr Index ByChannel = -2;

}  // namespace kvattn

namespace kvattn::detail {

/// A format as a run-time value.
struct Format {
  Precision precision = Precision::f16;
  Index group = WholeHead;

  bool operator==(const Format&) const = default;
};

template <Precision P, Index Group>
struct FormatTag {
  static_assert(Group > 0 || Group == WholeHead || (Group == ByChannel && traits(P).offset),
                "a group size is positive, WholeHead or, for U8 and U4, ByChannel");
  static_assert(Group < 0 || Group % traits(P).per_cell() == 0, "a 4-bit group size must be even");
  static constexpr Format format{P, Group};
};

}  // namespace kvattn::detail

namespace kvattn {

struct F32 : detail::FormatTag<Precision::f32, WholeHead> {};
struct F16 : detail::FormatTag<Precision::f16, WholeHead> {};
struct BF16 : detail::FormatTag<Precision::bf16, WholeHead> {};

/// value = code * scale + offset, with an f16 scale and offset for each `Group` dims of a token.
template <Index Group>
struct U8 : detail::FormatTag<Precision::u8, Group> {};
template <Index Group>
struct U4 : detail::FormatTag<Precision::u4, Group> {};

/// value = code * scale, the code being an int8. S8<32> means what ggml's q8_0 does.
template <Index Group>
struct S8 : detail::FormatTag<Precision::s8, Group> {};

/// value = (code - 8) * scale, and the scale has a sign. S4<32> means what ggml's q4_0 does.
template <Index Group>
struct S4 : detail::FormatTag<Precision::s4, Group> {};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
concept FormatType = std::same_as<decltype(T::format), const Format>;

KVATTN_INLINE constexpr bool is_by_channel(Format format) { return format.group == ByChannel; }

[[noreturn]] inline void refuse_values_by_channel() {
  fail({"values cannot be by channel; that is for keys that do not serve as values too"});
}

/// The dims in each group of a head of `dim`. Throws if the format cannot hold such a head. The
/// codes of a by-channel format lie as if the head were one group.
inline Index group_size(const char* name, Format format, Index dim) {
  if (is_by_channel(format) && !traits(format.precision).offset) {
    fail({name, " are ", traits(format.precision).name, "; only u8 and u4 can be by channel"});
  }
  const bool grouped =
      traits(format.precision).scaled && format.group != WholeHead && !is_by_channel(format);
  const Index group = grouped ? format.group : dim;
  if (group < 1 || dim % group != 0) {
    fail({name, " have a group size of ", group, "; it must divide their head size, ", dim});
  }
  if (group % traits(format.precision).per_cell() != 0) {
    fail({name, " have 4-bit groups of ", group, " dims; that number must be even"});
  }
  return group;
}

/// The largest magnitude that a format accepts. Integer formats have f16 scales and offsets.
constexpr float largest_value(Precision precision) {
  if (precision == Precision::f32) return 0x1.fffffep127F;
  return precision == Precision::bf16 ? 0x1.fep127F : 65504.0F;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
