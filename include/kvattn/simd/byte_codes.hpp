// The one way in which the dot products of instruction sets differ.
#pragma once

#include <kvattn/core/abi.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

/// The codes that `dot_bytes` can take.
enum class ByteCodes {
  any_unsigned,
  any_signed,
  nibbles,       // below 16
  nibbles_split  // the same, and a lane holds an int16 sum for each pair of bytes, which wraps
};

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
