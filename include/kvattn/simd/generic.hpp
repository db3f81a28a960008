// The vector operations for any CPU, on the compiler's own vector types.
//
// This file is also the contract: every other instruction set defines the same names, with the
// same meaning. No pointer need be aligned. What is narrowed or packed must fit its new type.
#pragma once

#include <kvattn/core/half.hpp>
#include <kvattn/core/index.hpp>
#include <kvattn/simd/byte_codes.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI::simd {

inline constexpr Index lanes = 4;  // 4, 8 or 16
inline constexpr int registers = 16;
/// True if dot products have no instruction, which makes `dot_bytes` slower than `dot_words`.
inline constexpr bool emulates_dots = true;

// Floats and Ints have the arithmetic and bitwise operators, lane by lane.
using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint16_t __attribute__((vector_size(8)));  // 16 bits for each lane

using Bytes = std::uint8_t __attribute__((vector_size(4)));
using Unsigned = std::uint32_t __attribute__((vector_size(16)));

template <class Vector>
KVATTN_INLINE Vector load_part(const void* from, Index bytes = sizeof(Vector)) {
  Vector x = {};
  std::memcpy(&x, from, to_size(bytes));
  return x;
}

KVATTN_INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
KVATTN_INLINE Ints splat(std::int32_t x) { return Ints{x, x, x, x}; }
KVATTN_INLINE Floats load_floats(const void* from) { return load_part<Floats>(from); }
KVATTN_INLINE Ints load_ints(const void* from) { return load_part<Ints>(from); }
KVATTN_INLINE Words load_words(const void* from) { return load_part<Words>(from); }
KVATTN_INLINE void store_floats(void* to, Floats x) { std::memcpy(to, &x, sizeof x); }
KVATTN_INLINE void store_ints(void* to, Ints x) { std::memcpy(to, &x, sizeof x); }
KVATTN_INLINE void store_words(void* to, Words x) { std::memcpy(to, &x, sizeof x); }

/// These read only the first `n` lanes, 0 < n <= lanes, and zero the others.
KVATTN_INLINE Floats load_floats(const void* from, Index n) {
  return load_part<Floats>(from, 4 * n);
}
KVATTN_INLINE Words load_words(const void* from, Index n) { return load_part<Words>(from, 2 * n); }

/// Reads half a vector, into both halves.
KVATTN_INLINE Ints load_twice(const void* from) {
  const auto half = load_part<Ints>(from, sizeof(Ints) / 2);
  return Ints{half[0], half[1], half[0], half[1]};
}

/// One unsigned byte for each lane.
KVATTN_INLINE Ints load_bytes(const void* from) {
  return __builtin_convertvector(load_part<Bytes>(from), Ints);
}
KVATTN_INLINE void store_bytes(void* to, Ints x) {
  const Bytes bytes = __builtin_convertvector(x, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

/// Returns x, and hints to the compiler that a loaded vector should stay in a register.
KVATTN_INLINE Ints held(Ints x) { return x; }

KVATTN_INLINE Ints as_ints(Floats x) { return __builtin_bit_cast(Ints, x); }
KVATTN_INLINE Floats as_floats(Ints x) { return __builtin_bit_cast(Floats, x); }

/// `fma` need not be fused. With a NaN, `max` and `min` may give either argument.
KVATTN_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
KVATTN_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
KVATTN_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
KVATTN_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

/// Within a relative 1e-6.
KVATTN_INLINE Floats sqrt(Floats x) {
  return Floats{scalar::sqrt(x[0]), scalar::sqrt(x[1]), scalar::sqrt(x[2]), scalar::sqrt(x[3])};
}

/// Shifts fill with zeros.
KVATTN_INLINE Ints shift_left(Ints x, int n) {
  return __builtin_bit_cast(Ints, __builtin_bit_cast(Unsigned, x) << n);
}
KVATTN_INLINE Ints shift_right(Ints x, int n) {
  return __builtin_bit_cast(Ints, __builtin_bit_cast(Unsigned, x) >> n);
}

/// The lanes below `n` from `x`, and the others from `fill`. Any small `n` will do.
KVATTN_INLINE Floats keep_first(Floats x, Index n, Floats fill) {
  return Ints{0, 1, 2, 3} < splat(static_cast<std::int32_t>(n)) ? x : fill;
}

/// Lane i of the result is lane i ^ Distance, for a power of two below `lanes`.
template <int Distance>
KVATTN_INLINE Floats swap_lanes(Floats x) {
  return Floats{x[Distance], x[1 ^ Distance], x[2 ^ Distance], x[3 ^ Distance]};
}

/// The lanes where a < b from `x`, and the others from `y`.
KVATTN_INLINE Floats select_less(Ints a, Ints b, Floats x, Floats y) { return a < b ? x : y; }

/// Whether a < b in some lane.
KVATTN_INLINE bool any_less(Floats a, Floats b) {
  const Ints less = a < b;
  return (less[0] | less[1] | less[2] | less[3]) != 0;
}

/// The nearest whole number, ties to even.
KVATTN_INLINE Floats nearest(Floats x) {
  const Ints sign = as_ints(x) & splat(INT32_MIN);
  const Floats magnitude = as_floats(as_ints(x) ^ sign);
  Floats sum = magnitude + splat(0x1p23F);
  asm("" : "+m"(sum));  // -ffast-math would cancel the addition, which is what rounds
  const Floats rounded = as_floats(as_ints(sum - splat(0x1p23F)) | sign);
  return magnitude < splat(0x1p23F) ? rounded : x;
}

/// `nearest`, converted to an integer. A NaN, or a number that does not fit, gives any integer.
KVATTN_INLINE Ints to_ints(Floats x) {
  const Floats limit = splat(0x1.fffffep30F);
  return __builtin_convertvector(nearest(min(max(x, -limit), limit)), Ints);
}
KVATTN_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

/// Between lanes and unsigned 16-bit numbers.
KVATTN_INLINE Ints widen(Words x) { return __builtin_convertvector(x, Ints); }
KVATTN_INLINE Words narrow(Ints x) { return __builtin_convertvector(x, Words); }

KVATTN_INLINE Floats from_halves(Words halves) {
  const Ints all = widen(halves);
  const Ints magnitude = all & 0x7fff;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  const Ints subnormal = as_ints(to_floats(magnitude) * 0x1p-24F);
  return as_floats((magnitude < 0x400 ? subnormal : normal) | shift_left(all & 0x8000, 16));
}
KVATTN_INLINE Words to_halves(Floats x) {
  return Words{Half(x[0]).bits, Half(x[1]).bits, Half(x[2]).bits, Half(x[3]).bits};
}

/// Lane i of the result, for i below 4, is all lanes of x[i] joined by `op`, in one fixed order.
template <class Op>
KVATTN_INLINE Ints reduce_four(const Ints (&x)[4], Op op) {
  const auto column = [&](int i) { return Ints{x[0][i], x[1][i], x[2][i], x[3][i]}; };
  return op(op(column(0), column(2)), op(column(1), column(3)));
}

/// Reads 16 bytes from `at(l)` for each lane l. Lane l of quads[i] is the i-th four of those.
template <class At>
KVATTN_INLINE void load_transposed(At at, Ints (&quads)[4]) {
  for (int l = 0; l < lanes; ++l) {
    const Ints row = load_ints(at(l));
    for (int i = 0; i < 4; ++i) quads[i][l] = row[i];
  }
}

/// Reads `lanes` bytes from each of `at(0)` to `at(3)`. Byte i of lane l is byte l from `at(i)`.
template <class At>
KVATTN_INLINE Ints load_interleaved(At at) {
  return load_bytes(at(0)) | shift_left(load_bytes(at(1)), 8) | shift_left(load_bytes(at(2)), 16) |
         shift_left(load_bytes(at(3)), 24);
}

/// Bytes 0 and 2, or bytes 1 and 3, of each lane, arranged as `dot_words` wants them.
KVATTN_INLINE Ints even_bytes(Ints x) { return x & 0x00ff00ff; }
KVATTN_INLINE Ints odd_bytes(Ints x) { return even_bytes(shift_right(x, 8)); }

/// The sum of the two int16 in each lane.
KVATTN_INLINE Ints sum_words(Ints x) { return (shift_left(x, 16) >> 16) + (x >> 16); }

/// Adds the 16-bit halves of each lane separately; they wrap around.
KVATTN_INLINE Ints add_words(Ints a, Ints b) {
  return shift_left(shift_right(a, 16) + shift_right(b, 16), 16) |
         (((a & 0xffff) + (b & 0xffff)) & 0xffff);
}

/// Adds to each lane the dot product of two bytes and two int16. `a` comes from `even_bytes` or
/// `odd_bytes`, and `b` has the same pair of int16 in every lane. If `a` holds any other int16,
/// only the total of all lanes is defined.
KVATTN_INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
  return sum + (shift_left(a, 16) >> 16) * (shift_left(b, 16) >> 16) + (a >> 16) * (b >> 16);
}

/// `dot_bytes` adds to each lane the dot product of four codes of this kind and four int8.
inline constexpr ByteCodes byte_codes = ByteCodes::any_unsigned;
KVATTN_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints factors) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (shift_right(codes, shift) & 0xff) * (shift_left(factors, 24 - shift) >> 24);
  }
  return sum;
}

/// The lanes as int8, in order.
KVATTN_INLINE Ints pack_bytes(const Ints (&x)[4]) {
  std::byte bytes[4 * lanes];
  for (int i = 0; i < 4; ++i) store_bytes(bytes + i * lanes, x[i]);
  return load_ints(bytes);
}

/// The lanes as int16, each four in the order 0, 2, 1, 3, to meet even and odd bytes.
KVATTN_INLINE Ints pack_words(Ints a, Ints b) {
  return (Ints{a[0], a[1], b[0], b[1]} & 0xffff) | shift_left(Ints{a[2], a[3], b[2], b[3]}, 16);
}

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
