// Intel's AMX as a matrix unit. matrix_unit.hpp says what each member means.
//
// Of its eight tile registers, 0 to 3 hold a panel's sums as [half of the rows][vector], 4 and 5
// the halves of its rows, and 6 and 7 the cells. All instructions are in assembly that names
// memory: g++ drops the stores before the intrinsics that load a tile or a configuration.
#pragma once

#include <kvattn/core/loops.hpp>
#include <kvattn/core/saved_state.hpp>
#include <kvattn/simd/cpu.hpp>
#include <kvattn/simd/simd.hpp>

namespace kvattn::detail::inline KVATTN_ABI::simd {

class MatrixUnit {
 public:
  static constexpr const char* base_isa = "avx512_vnni";
  static constexpr int rows = 32;
  static constexpr int width = 2;
  static constexpr Index steps = 16;
  static constexpr Index job_rows = 576;
  static constexpr bool is_in_vectors = false;

  /// After this, Linux refuses a signal stack that is too small for the tiles.
  static const char* ask() {
    constexpr long request_permission = 0x1023;
    if (!X86Cpu::has_tiles()) return "the CPU has no AMX";
    if (!X86Cpu::saves_tiles()) return "this Linux offers no AMX; that takes 5.16, and arch_prctl";
    if (syscall(SYS_arch_prctl, request_permission, X86Cpu::tile_data) == 0) return nullptr;
    return "Linux refused to let the program use AMX; a seccomp filter or a small sigaltstack does";
  }

  /// Other libraries configure a thread's tiles once, and count on finding them so.
  static void set_up(SavedState& saved) {
    static constexpr Config own = [] {
      Config all{.palette = 1};
      for (int t = 0; t < tiles; ++t) {
        all.bytes[t] = row_bytes;
        all.rows[t] = tile_rows;
      }
      return all;
    }();
    Config found{};
    asm volatile("sttilecfg %0" : "=m"(found));
    std::memcpy(saved.bytes, &found, sizeof found);
    for_used(found, [&]<int T>(Constant<T>) { store<T>(saved.bytes + place_of(T), row_bytes); });
    asm volatile("ldtilecfg %0" : : "m"(own) : "memory");
  }

  static void tear_down(const SavedState& saved) {
    Config found{};
    std::memcpy(&found, saved.bytes, sizeof found);
    asm volatile("ldtilecfg %0" : : "m"(found) : "memory");  // palette 0 releases the tiles
    for_used(found, [&]<int T>(Constant<T>) { load<T>(saved.bytes + place_of(T), row_bytes); });
  }

  template <bool InBytes, int N>
  struct Sums {
    KVATTN_INLINE void clear() {
      for_sums([]<int T>(Constant<T>) KVATTN_LAMBDA {
        asm volatile("tilezero {%%|}tmm%c0" : : "i"(T));
      });
    }
    KVATTN_INLINE void load(const float* from, Index stride) {
      for_sums([&]<int T>(Constant<T>)
                   KVATTN_LAMBDA { MatrixUnit::load<T>(from + start_of(T, stride), 4 * stride); });
    }
    KVATTN_INLINE void store(float* to, Index stride) const {
      for_sums([&]<int T>(Constant<T>)
                   KVATTN_LAMBDA { MatrixUnit::store<T>(to + start_of(T, stride), 4 * stride); });
    }

    KVATTN_INLINE void add(const float* factors, Index stride, const float* cells,
                           Index cell_stride, Index count) {
      for (Index k = 0; k < count; k += steps, cells += steps * cell_stride) {
        MatrixUnit::load<4>(factors + k, 4 * stride);
        MatrixUnit::load<6>(cells, 4 * cell_stride);
        multiply<0>();
        MatrixUnit::load<5>(factors + tile_rows * stride + k, 4 * stride);
        multiply<2>();
        if constexpr (N > 1) {
          MatrixUnit::load<7>(cells + lanes, 4 * cell_stride);
          multiply<1>();
          multiply<3>();
        }
      }
    }

   private:
    KVATTN_INLINE static Index start_of(int tile, Index stride) {
      return tile / 2 * tile_rows * stride + tile % 2 * lanes;
    }

    template <class Use>
    KVATTN_INLINE static void for_sums(Use use) {
      use(Constant<0>{});
      use(Constant<2>{});
      if constexpr (N > 1) {
        use(Constant<1>{});
        use(Constant<3>{});
      }
    }

    template <int T>
    KVATTN_INLINE static void multiply() {
      if constexpr (InBytes) {
        asm volatile("tdpbusd {%%tmm%c2, %%tmm%c1, %%tmm%c0|tmm%c0, tmm%c1, tmm%c2}"
                     :
                     : "i"(T), "i"(4 + T / 2), "i"(6 + T % 2));
      } else {
        asm volatile("tdpbf16ps {%%tmm%c2, %%tmm%c1, %%tmm%c0|tmm%c0, tmm%c1, tmm%c2}"
                     :
                     : "i"(T), "i"(4 + T / 2), "i"(6 + T % 2));
      }
    }
  };

 private:
  static constexpr int tiles = 8;
  static constexpr Index tile_rows = 16;
  static constexpr Index row_bytes = 64;

  struct alignas(cache_line) Config {
    std::uint8_t palette = 0;
    std::uint8_t start_row_and_reserved[15] = {};
    std::uint16_t bytes[16] = {};
    std::uint8_t rows[16] = {};
  };

  static constexpr Index place_of(int tile) {
    return Index{sizeof(Config)} + tile * tile_rows * row_bytes;
  }
  static_assert(sizeof(Config) + tiles * tile_rows * row_bytes <= sizeof(SavedState));

  /// Only a tile of whole steps can be loaded or stored, so any other holds zeros.
  template <int T = 0, class Use>
  KVATTN_INLINE static void for_used(const Config& config, Use use) {
    if (config.rows[T] != 0 && config.bytes[T] % 4 == 0) use(Constant<T>{});
    if constexpr (T + 1 < tiles) for_used<T + 1>(config, use);
  }

  template <int T>
  KVATTN_INLINE static void load(const void* from, Index stride_bytes) {
    asm volatile("tileloadd {(%1,%2,1), %%tmm%c0|tmm%c0, [%1+%2*1]}"
                 :
                 : "i"(T), "r"(from), "r"(stride_bytes)
                 : "memory");
  }
  template <int T>
  KVATTN_INLINE static void store(void* to, Index stride_bytes) {
    asm volatile("tilestored {%%tmm%c0, (%1,%2,1)|[%1+%2*1], tmm%c0}"
                 :
                 : "i"(T), "r"(to), "r"(stride_bytes)
                 : "memory");
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI::simd
