// The sums of the direct kernels, on a matrix unit that works in vector registers. It takes two
// steps at once, and twice the products of a dot instruction.
#pragma once

#include <kvattn/kernel/direct/dot.hpp>
#include <kvattn/kernel/direct/floats.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// As `TwoByteDot`, for two quads. The low and the high bytes of eight factors lie together, and
/// are the unit's two results. Its two rows are two lanes of codes.
template <class Unit>
struct UnitDot : WordFactors {
  static constexpr Index factor_step = 2;
  static constexpr Index depth = 8;

  /// [lane][low, high], for the first two lanes and the last two.
  struct Sum {
    Ints halves[2];

    Sum() = default;
    /// `start` is the same in all lanes.
    KVATTN_STEP explicit Sum(Ints start) : halves{start, simd::splat(0)} {
      Unit::join_steps(halves[0], halves[1]);
      halves[1] = halves[0];
    }
  };
  struct Operand {
    Ints halves[2];
  };

  KVATTN_STEP static Operand codes(Ints first, Ints second) {
    Unit::join_steps(first, second);
    return {{first, second}};
  }
  KVATTN_STEP static Ints factors(const std::byte* eight) { return simd::load_ints(eight); }
  KVATTN_STEP static Sum add(Sum sum, const Operand& a, Ints b) {
    unroll<2>([&](int i) KVATTN_LAMBDA {
      sum.halves[i] = Unit::template multiply<true>(sum.halves[i], a.halves[i], b);
    });
    return sum;
  }
  KVATTN_STEP static Ints total(Sum sum) { return Unit::join_bytes(sum.halves[0], sum.halves[1]); }

  KVATTN_STEP static Ints pack(const Ints (&x)[4], std::byte* to, int centre, Ints sum) {
    TwoByteDot::Sum bytes;
    simd::split_bytes(x, bytes.low, bytes.high);
    Unit::join_rows(bytes.low, bytes.high);
    simd::store_ints(to, bytes.low);
    simd::store_ints(to + 4 * lanes, bytes.high);
    return sum + ((x[0] + x[1]) + (x[2] + x[3])) * simd::splat(centre);
  }
};

/// As `AcrossSums`, for bf16. An odd last row is paired with itself.
template <class Unit, int R, int N>
class UnitAcrossSums {
 public:
  KVATTN_STEP UnitAcrossSums() { sums_.clear(); }

  template <Index Bytes, class Load>
  KVATTN_STEP void add(PrefetchQueue& ahead, Index count, const float* factors, Index stride,
                       Load load) {
    const auto add_four = [&](Index first, auto index) KVATTN_LAMBDA {
      const auto row = [&](int r) KVATTN_LAMBDA {
        return factors + lesser(r, R - 1) * stride + first / 2;
      };
      sums_.add_two([&](int p)
                        KVATTN_LAMBDA { return Unit::load_rows(row(2 * p), row(2 * p + 1)); },
                    [&](int n, Ints& a, Ints& b) KVATTN_LAMBDA {
                      a = simd::as_ints(load(index(first), index(first + 1), n));
                      b = simd::as_ints(load(index(first + 2), index(first + 3), n));
                      Unit::join_steps(a, b);
                    });
    };
    read_at_pace<4 * Bytes, false>(ahead, floor_div(count, 4), [&](Index i) KVATTN_LAMBDA {
      add_four(4 * i, [](Index own) KVATTN_LAMBDA { return own; });
    });
    if (count % 4 == 0) return;
    // Indices past the last repeat it, and meet zeros.
    add_four(round_down(count, 4), [&](Index own) KVATTN_LAMBDA { return lesser(own, count - 1); });
  }

  KVATTN_STEP Floats total(int r, int n) const { return simd::as_floats(sums_.of_row(r, n)); }

 private:
  typename Unit::template Sums<false, N, (R + 1) / 2> sums_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
