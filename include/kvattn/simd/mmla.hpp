// Arm's bfmmla and usmmla as a matrix unit. matrix_unit.hpp says what each member means.
//
// Each multiplies two rows by two results, over two steps. Its operands are 64 bits of each of
// those, and its sums [row][result]. They are in assembly for the reason that neon.hpp gives.
#pragma once

#include <kvattn/core/loops.hpp>
#include <kvattn/simd/simd.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

struct MatrixUnit {
  static constexpr const char* base_isa = "neon_bf16";
  static constexpr int rows = 6;
  static constexpr int width = 4;
  static constexpr Index steps = 4;
  static constexpr Index job_rows = 288;
  static constexpr bool is_in_vectors = true;

  static const char* ask() { return nullptr; }

  /// From two steps of four results, to both steps of the first two and of the last two.
  KVATTN_INLINE static void join_steps(Ints& a, Ints& b) {
    const int32x4_t first = vzip1q_s32(a, b);
    b = vzip2q_s32(a, b);
    a = first;
  }

  /// From two rows, to the first halves of both and their second halves; or back.
  KVATTN_INLINE static void join_rows(Ints& a, Ints& b) {
    const int64x2_t x = vreinterpretq_s64_s32(a);
    const int64x2_t y = vreinterpretq_s64_s32(b);
    a = vreinterpretq_s32_s64(vzip1q_s64(x, y));
    b = vreinterpretq_s32_s64(vzip2q_s64(x, y));
  }

  /// Each two lanes of `a`, and then of `b`, make one: the first plus 256 times the second.
  KVATTN_INLINE static Ints join_bytes(Ints a, Ints b) {
    const int32x4_t shifts = {0, 8, 0, 8};
    return vpaddq_s32(vshlq_s32(a, shifts), vshlq_s32(b, shifts));
  }

  /// Rounds two rows of `count` floats, a multiple of eight, to joined rows of bf16.
  KVATTN_INLINE static void round_pair(const float* first, const float* second, Index count,
                                       float* to, Index stride) {
    KVATTN_UNROLL_BY(4)
    for (Index i = 0; i < count; i += 2 * lanes) {
      unroll<2>([&](int half) KVATTN_LAMBDA {
        float32x4_t both;
        asm("bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s"
            : "=&w"(both)
            : "w"(vld1q_f32(first + i + half * lanes)), "w"(vld1q_f32(second + i + half * lanes)));
        store_floats(to + half * stride + i / 2, both);
      });
    }
  }

  /// Two steps of each of two rows that were not joined.
  KVATTN_INLINE static Ints load_rows(const float* first, const float* second) {
    return vreinterpretq_s32_f32(vcombine_f32(vld1_f32(first), vld1_f32(second)));
  }

  /// All vectors are given as their bits. Of bytes, those of `a` are unsigned.
  template <bool InBytes>
  KVATTN_INLINE static Ints multiply(Ints sum, Ints a, Ints b) {
    int32x4_t native = sum;
    if constexpr (InBytes) {
      asm("usmmla %0.4s, %1.16b, %2.16b" : "+w"(native) : "w"(int32x4_t(a)), "w"(int32x4_t(b)));
    } else {
      asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(native) : "w"(int32x4_t(a)), "w"(int32x4_t(b)));
    }
    return native;
  }

  /// `Pairs` of rows by N vectors.
  template <bool InBytes, int N, int Pairs = rows / 2>
  class Sums {
   public:
    KVATTN_INLINE void clear() {
      unroll<Pairs, N>([&](int p, int n) KVATTN_LAMBDA { at_[p][n][0] = at_[p][n][1] = splat(0); });
    }
    KVATTN_INLINE void load(const float* from, Index stride) {
      unroll<Pairs, N>([&](int p, int n) KVATTN_LAMBDA {
        unroll<2>([&](int i) KVATTN_LAMBDA {
          at_[p][n][i] = load_ints(from + (2 * p + i) * stride + n * lanes);
        });
        join_rows(at_[p][n][0], at_[p][n][1]);
      });
    }
    KVATTN_INLINE void store(float* to, Index stride) const {
      unroll<2 * Pairs, N>([&](int r, int n) KVATTN_LAMBDA {
        store_ints(to + r * stride + n * lanes, of_row(r, n));
      });
    }
    KVATTN_INLINE Ints of_row(int r, int n) const {
      Ints both[2] = {at_[r / 2][n][0], at_[r / 2][n][1]};
      join_rows(both[0], both[1]);
      return both[r % 2];
    }

    KVATTN_INLINE void add(const float* factors, Index stride, const float* cells,
                           Index cell_stride, Index count) {
      const float* const end = factors + count;
      do {
        unroll<2>([&](int half) KVATTN_LAMBDA {
          add_two([&](int p) KVATTN_LAMBDA { return load_ints(factors + (2 * p + half) * stride); },
                  [&](int n, Ints& a, Ints& b) KVATTN_LAMBDA {
                    a = load_ints(cells + 2 * half * cell_stride + n * lanes);
                    b = load_ints(cells + (2 * half + 1) * cell_stride + n * lanes);
                  });
        });
        // Or else each row and each step would get a pointer of its own to move.
        cells = opaque(cells + steps * cell_stride);
        factors = opaque(factors + steps);
      } while (factors < end);
    }

    /// Two steps: of the joined rows `pair(p)`, and the joined cells that `cells(n, a, b)` gives.
    template <class Pair, class Cells>
    KVATTN_INLINE void add_two(Pair pair, Cells cells) {
      Ints by[Pairs];
      unroll<Pairs>([&](int p) KVATTN_LAMBDA { by[p] = pair(p); });
      unroll<N>([&](int n) KVATTN_LAMBDA {
        Ints two[2];
        cells(n, two[0], two[1]);
        unroll<2, Pairs>([&](int i, int p) KVATTN_LAMBDA {
          at_[p][n][i] = multiply<InBytes>(at_[p][n][i], by[p], two[i]);
        });
      });
    }

   private:
    Ints at_[Pairs][N][2];
  };
};

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
