// The unpackers of ggml's types, against scalar formulas.
#include "support/guarded.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests::unpacking {
namespace {

/// Unpacks some tokens of random bytes, which lie in falling order. Calls `check(stored, cells)`
/// for each.
template <class Check>
void check_unpacker(const detail::Unpacker& unpacker, const detail::Geometry& geometry,
                    Index cell_bytes, Check check) {
  const Index row = geometry.groups * geometry.group_stride;
  for (const Index tokens : {1, 17, 64}) {
    const Guarded stored(tokens * row);
    Random random(to_size(tokens));
    for (Index i = 0; i < tokens * row; ++i) {
      stored.data()[i] = static_cast<std::byte>(random.between(0, 255));
    }
    std::byte* const first = stored.data() + (tokens - 1) * row;
    const detail::Planes block{first, first, first};
    detail::TokenOffsets offsets{};
    for (Index t = 0; t < tokens; ++t) offsets.codes[t] = -t * row;
    const Guarded cells(tokens * geometry.dim * cell_bytes);
    unpacker.unpack(geometry, {tokens, &block, &offsets, nullptr}, cells.data());
    for (Index t = 0; t < tokens; ++t) {
      check(reinterpret_cast<const std::uint8_t*>(first - t * row),
            cells.data() + t * geometry.dim * cell_bytes);
    }
  }
}

/// `code(group, nibble, j)` is that of a group's dim j.
template <class Code>
void check_codes(const detail::Unpacker& unpacker, Index group_bytes, Code code) {
  const detail::Geometry geometry{.dim = 96, .groups = 3, .group_stride = group_bytes};
  check_unpacker(unpacker, geometry, 1, [&](const std::uint8_t* stored, const std::byte* cells) {
    for (Index d = 0; d < geometry.dim; ++d) {
      const std::uint8_t* const nibbles = stored + (d / 32 + 1) * group_bytes - 16;
      const int nibble = nibbles[d % 16] >> (d % 32 / 16 * 4) & 15;
      ASSERT_EQ(static_cast<std::int8_t>(cells[d]), code(nibbles, nibble, d % 32)) << "dim " << d;
    }
  });
}

TEST(Unpackers, JoinFiveBits) {
  const auto joined = [](const std::uint8_t* nibbles, int nibble, Index j) {
    return nibble + 16 * (nibbles[j / 8 - 4] >> j % 8 & 1);
  };
  const detail::GgmlUnpackers& all = *detail::dispatched_kernels().ggml;
  check_codes(all.q5_1, 24, joined);
  check_codes(all.q5_0, 22, [&](const std::uint8_t* nibbles, int nibble, Index j) {
    return joined(nibbles, nibble, j) - 16;
  });
}

TEST(Unpackers, LookUpTheLevelsOfIq4) {
  constexpr int levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                            1,    13,   25,  38,  53,  69,  89,  113};
  check_codes(detail::dispatched_kernels().ggml->iq4_nl, 18,
              [&](const std::uint8_t*, int nibble, Index) { return levels[nibble]; });
}

float e4m3(int bits) {
  const int exponent = bits >> 3 & 15;
  const auto magnitude =
      static_cast<float>(std::ldexp(bits % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10));
  return bits < 128 ? magnitude : -magnitude;
}

TEST(Unpackers, WidenFloatsOfEightBits) {
  const detail::Unpacker& unpacker = detail::dispatched_kernels().ggml->f8_e4m3;
  for (const Index dim : {16, 40, 128}) {
    const auto check = [&](const std::uint8_t* stored, const std::byte* cells) {
      for (Index d = 0; d < dim; ++d) {
        Half half;
        std::memcpy(&half, cells + 2 * d, sizeof half);
        const float value = unpacker.gain * static_cast<float>(half);
        ASSERT_TRUE(stored[d] % 128 == 127 ? std::isnan(value) : value == e4m3(stored[d]))
            << +stored[d];
      }
    };
    check_unpacker(unpacker, {.dim = dim, .groups = 1, .group_stride = dim}, 2, check);
  }
}

}  // namespace
}  // namespace kvattn::tests::unpacking
