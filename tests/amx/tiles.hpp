// One thread's tiles, and what each instruction does to them, as Intel's manual describes it.
#pragma once

#include <immintrin.h>

#include <cstdio>
#include <cstdlib>

#include "decode.hpp"
#include "emulator.hpp"

namespace kvattn::tests::amx {

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "kvattn: AMX would fault: %s\n", fault);
  std::abort();
}

class Tiles {
 public:
  void configure(const void* from) {
    Config given;
    std::memcpy(&given, from, sizeof given);
    release();
    if (given.palette == 0) return;
    require(given.palette == 1, "there is no such palette");
    for (const std::uint8_t byte : given.reserved) require(byte == 0, "a reserved byte is set");
    for (int t = 0; t < 16; ++t) {
      require(t < tiles || given.rows[t] + given.bytes[t] == 0, "a reserved byte is set");
      require(given.rows[t] <= 16 && given.bytes[t] <= 64, "a tile is too large");
      require((given.rows[t] == 0) == (given.bytes[t] == 0), "a tile has only rows or only bytes");
    }
    config_ = given;
  }

  void store_config(void* to) const { std::memcpy(to, &config_, sizeof config_); }

  void release() {
    config_ = {};
    std::memset(data_, 0, sizeof data_);
  }

  void zero(int t) {
    require_configured(t);
    std::memset(data_[t], 0, sizeof data_[t]);
    config_.start_row = 0;
  }

  /// Loads or stores a tile. Its other bytes were zeroed with the configuration, and stay so.
  void move(const Instruction& how) {
    const int t = how.tile;
    require_whole_lanes(t);
    require(config_.start_row < config_.rows[t], "the start row is past the tile");
    const __mmask16 used = lanes_of(t);
    for (int r = config_.start_row; r < config_.rows[t]; ++r) {
      void* const row = at_address<void>(how.start + r * how.index);
      if (how.operation == Operation::load) {
        data_[t][r] = Row(_mm512_maskz_loadu_epi32(used, row));
      } else {
        _mm512_mask_storeu_epi32(row, used, __m512i(data_[t][r]));
      }
    }
    config_.start_row = 0;
  }

  /// It changes MXCSR, which the return to the program restores.
  void multiply(const Instruction& how) {
    for (const int t : {how.tile, how.left, how.right}) require_whole_lanes(t);
    require(how.tile != how.left && how.tile != how.right && how.left != how.right,
            "a product names a tile twice");
    require(config_.rows[how.tile] == config_.rows[how.left] &&
                config_.bytes[how.tile] == config_.bytes[how.right] &&
                config_.bytes[how.left] == 4 * config_.rows[how.right],
            "the tiles of a product do not match");
    constexpr unsigned nearest_even_without_subnormals = 0x9fc0;
    _mm_setcsr(nearest_even_without_subnormals);
    for (int r = 0; r < config_.rows[how.tile]; ++r) {
      const Row sums = how.operation == Operation::bf16 ? bf16_sums(how, r) : int8_sums(how, r);
      data_[how.tile][r] = Row(_mm512_maskz_mov_epi32(lanes_of(how.tile), __m512i(sums)));
    }
    config_.start_row = 0;
  }

  /// Changes the last sum of a tile, as a float or as an integer.
  void spoil(int t) { data_[t][config_.rows[t] - 1][config_.bytes[t] / 4 - 1] += 1 << 20; }

 private:
  using Row = std::uint32_t __attribute__((vector_size(64)));
  using SignedRow = std::int32_t __attribute__((vector_size(64)));
  static constexpr int tiles = 8;

  void require_configured(int t) const {
    require(t < tiles && config_.rows[t] != 0, "a tile is not configured");
  }
  void require_whole_lanes(int t) const {
    require_configured(t);
    require(config_.bytes[t] % 4 == 0, "a tile's bytes are no multiple of 4");
  }
  __mmask16 lanes_of(int t) const {
    return static_cast<__mmask16>((1U << config_.bytes[t] / 4) - 1);
  }

  /// The first and the second numbers of the pairs are summed apart, and from zero.
  Row bf16_sums(const Instruction& how, int r) const {
    __m512 firsts{};
    __m512 seconds{};
    for (int k = 0; k < config_.rows[how.right]; ++k) {
      const Row a = Row{} + data_[how.left][r][k];
      const Row b = data_[how.right][k];
      firsts = _mm512_fmadd_ps(__m512(a << 16), __m512(b << 16), firsts);
      seconds = _mm512_fmadd_ps(__m512(a & 0xffff0000U), __m512(b & 0xffff0000U), seconds);
    }
    return Row(__m512(data_[how.tile][r]) + (firsts + seconds));
  }

  Row int8_sums(const Instruction& how, int r) const {
    const auto byte = [](Row x, int i, bool is_signed) {
      const Row top = x << (24 - 8 * i);
      return is_signed ? Row(SignedRow(top) >> 24) : top >> 24;
    };
    Row sums = data_[how.tile][r];
    for (int i = 0; i < 4; ++i) {
      const Row factors = byte(data_[how.left][r], i, how.left_is_signed);
      for (int k = 0; k < config_.rows[how.right]; ++k) {
        sums += factors[k] * byte(data_[how.right][k], i, how.right_is_signed);
      }
    }
    return sums;
  }

  Config config_;
  Row data_[tiles][16] = {};
};

}  // namespace kvattn::tests::amx
