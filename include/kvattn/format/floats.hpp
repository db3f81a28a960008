// The float formats. Each cell is one value, rounded to nearest with ties to even.
#pragma once

#include <kvattn/core/half.hpp>
#include <kvattn/format/traits.hpp>

namespace kvattn::detail {

/// What follows from a float format's precision and the type of its cells.
template <Precision P, class Cell>
struct FloatTraits {
  static constexpr Precision precision = P;
  static constexpr Coding coding = Coding::floats;
  static constexpr Packing packing = {.bits = 8 * sizeof(Cell)};
  static constexpr ExactTokens exact = {};
  static constexpr Hint hint = {P};
};

struct F32Traits : FloatTraits<Precision::f32, float> {
  static constexpr Index file_number = 0;
  static constexpr const char* name = "f32";
  static constexpr const char* aliases = "fp32 float32 float";
  static constexpr float largest = 0x1.fffffep127F;
  static constexpr std::uint32_t not_finite = 0x7f800000;
  KVATTN_INLINE static float encode(float value) { return value; }
  KVATTN_INLINE static float decode(float cell) { return cell; }
};

struct F16Traits : FloatTraits<Precision::f16, Half> {
  static constexpr Index file_number = 1;
  static constexpr const char* name = "f16";
  static constexpr const char* aliases = "fp16 float16 half";
  static constexpr float largest = 65504;
  static constexpr std::uint32_t not_finite = 0x7c00;
  KVATTN_INLINE static Half encode(float value) { return Half(value); }
  KVATTN_INLINE static float decode(Half cell) { return static_cast<float>(cell); }
};

struct BF16Traits : FloatTraits<Precision::bf16, BFloat16> {
  static constexpr Index file_number = 2;
  static constexpr const char* name = "bf16";
  static constexpr const char* aliases = "bfloat16";
  static constexpr float largest = 0x1.fep127F;
  static constexpr std::uint32_t not_finite = 0x7f80;
  KVATTN_INLINE static BFloat16 encode(float value) { return BFloat16(value); }
  KVATTN_INLINE static float decode(BFloat16 cell) { return static_cast<float>(cell); }
};

}  // namespace kvattn::detail

namespace kvattn {

struct F32 : detail::FormatTag<detail::F32Traits> {};
struct F16 : detail::FormatTag<detail::F16Traits> {};
struct BF16 : detail::FormatTag<detail::BF16Traits> {};

}  // namespace kvattn
