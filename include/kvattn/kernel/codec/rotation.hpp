// The rotation of the compact formats, which spreads each dim of a head over all the others.
//
// A head has D = m * p dims, with m odd and p a power of two. It is m parts of p dims:
//
//   S   flips the sign of dim d if bit 31 of d * d * 2654435761 is set
//   R   is the Hadamard transform of each part, and then, if m > 1, x - 2 * (the mean of the parts)
//
// R is symmetric, and R R = p. The signs keep a bias that all dims share from landing in one.
//
//   stored = R S x / D        x = m S R stored        query . x = (m R S query) . stored
//
// No stored number is larger than the largest of x, so f16 scales and offsets cannot overflow.
// Every instruction set does the same operations in the same order, and so stores the same bits.
#pragma once

#include <kvattn/kernel/panels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Its arrays of floats are padded as `padded_dim` says. What lies past the last dim has no effect
/// on the others, and stays zero if it is.
class Rotation {
 public:
  explicit Rotation(Index dim) : dim_(dim), p_(dim & -dim), m_(dim / p_) {
    KVATTN_ASSERT(dim <= most_compact_dims);
  }

  KVATTN_STEP void to_stored(float* head) const {
    forward(head, head, 1 / static_cast<float>(dim_));
  }

  KVATTN_STEP void to_plain(float* head) const {
    transform(head);
    for (Index d = 0; d < dim_; d += lanes) {
      simd::store_floats(head + d, signed_at(head, d) * simd::splat(static_cast<float>(m_)));
    }
  }

  KVATTN_STEP void to_query(const float* plain, float* to) const {
    forward(plain, to, static_cast<float>(m_));
  }

  /// S, for a vector that has dim `d` of several heads.
  KVATTN_STEP static Floats with_sign(Floats x, Index d) {
    return simd::as_floats(simd::as_ints(x) ^ simd::splat(bits_as<std::int32_t>(signs.bits[d])));
  }

 private:
  struct Signs {
    std::uint32_t bits[most_compact_dims];
  };
  static constexpr Signs signs = [] {
    Signs all{};
    for (std::uint32_t d = 0; d < most_compact_dims; ++d) {
      all.bits[d] = d * d * 2654435761U & 0x80000000U;
    }
    return all;
  }();

  KVATTN_STEP static Floats flipped(Floats x, const std::uint32_t* sign_bits) {
    return simd::as_floats(simd::as_ints(x) ^ simd::load_ints(sign_bits));
  }
  KVATTN_STEP static Floats signed_at(const float* head, Index d) {
    return flipped(simd::load_floats(head + d), signs.bits + d);
  }

  /// The factor comes last, where no compiler can fuse it with an addition.
  KVATTN_STEP void forward(const float* from, float* to, float factor) const {
    for (Index d = 0; d < dim_; d += lanes) simd::store_floats(to + d, signed_at(from, d));
    transform(to);
    for (Index d = 0; d < dim_; d += lanes) {
      simd::store_floats(to + d, simd::load_floats(to + d) * simd::splat(factor));
    }
  }

  /// head = R head. A butterfly turns two numbers that are `distance` apart into a + b and a - b.
  KVATTN_KERNEL KVATTN_NOINLINE void transform(float* head) const {
    const Index dim = dim_;  // copies, which the stores below cannot alias
    const Index p = p_;
    for (Index d = 0; d < dim; d += lanes) {
      simd::store_floats(head + d, butterflies_within<1>(simd::load_floats(head + d), p));
    }
    for (Index distance = lanes; distance < p; distance *= 2) {
      for (Index d = 0; d < dim; d = (d + lanes + distance) & ~distance) {
        const Floats a = simd::load_floats(head + d);
        const Floats b = simd::load_floats(head + d + distance);
        simd::store_floats(head + d, a + b);
        simd::store_floats(head + d + distance, a - b);
      }
    }
    if (m_ > 1) reflect(head);
  }

  /// Those whose distance is less than a vector, from `Distance` on.
  template <int Distance>
  KVATTN_STEP static Floats butterflies_within(Floats x, Index p) {
    if constexpr (Distance < lanes) {
      if (Distance >= p) return x;
      std::uint32_t seconds[lanes];
      unroll<lanes>([&](int i) KVATTN_LAMBDA { seconds[i] = (i & Distance) != 0 ? 1U << 31 : 0; });
      return butterflies_within<2 * Distance>(simd::swap_lanes<Distance>(x) + flipped(x, seconds),
                                              p);
    }
    return x;
  }

  /// A Householder reflection across the m parts.
  KVATTN_STEP void reflect(float* head) const {
    for (Index i = 0; i < p_; i += lanes) {
      Floats sum = simd::zero();
      for (Index d = i; d < dim_; d += p_) sum = sum + simd::load_floats(head + d);
      const Floats twice_mean = simd::divide(sum, simd::splat(static_cast<float>(m_) / 2));
      for (Index d = i; d < dim_; d += p_) {
        const Floats x = simd::load_floats(head + d);
        simd::store_floats(head + d, simd::keep_first(x - twice_mean, p_, x));
      }
    }
  }

  Index dim_;
  Index p_;
  Index m_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
