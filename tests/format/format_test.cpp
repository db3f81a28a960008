#include <numeric>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// One token of one head, as a format stores it in a plain array.
struct Encoded {
  std::vector<int> bytes;
  float scale;
  float offset;
};

Encoded encode(Precision precision, const std::vector<float>& values) {
  const Index dim = std::ssize(values);
  const StoreChoice store{{precision, WholeHead}, Order<0, 1, 2, 3>::layout};
  AnyDenseCache cache = make_cache(store, store, {1, dim}, {.capacity = 1});
  cache.append(0, rows(values.data(), 1, 1, dim), rows(values.data(), 1, 1, dim));
  const detail::Planes planes = cache.view().keys.planes;
  const auto half = [](const std::byte* at) {
    Half x;
    std::memcpy(&x.bits, at, sizeof x.bits);
    return static_cast<float>(x);
  };
  Encoded encoded{{}, half(planes.scales), half(planes.offsets)};
  for (Index i = 0; i < dim / per_cell(precision); ++i) {
    encoded.bytes.push_back(std::to_integer<int>(planes.codes[i]));
  }
  return encoded;
}

TEST(Format, U8IsCodeTimesScalePlusOffset) {
  const Encoded encoded = encode(Precision::u8, {-10, 500, 0, -7.5F});
  EXPECT_EQ(encoded.bytes, std::vector({0, 255, 5, 1}));
  EXPECT_EQ(encoded.scale, 2);
  EXPECT_EQ(encoded.offset, -10);
}

TEST(Format, S8IsAnInt8TimesScale) {
  const Encoded encoded = encode(Precision::s8, {-254, 100, 0, -2});
  EXPECT_EQ(encoded.bytes, std::vector({0x81, 50, 0, 0xff}));
  EXPECT_EQ(encoded.scale, 2);
}

TEST(Format, AByteOfU4HoldsDimsHalfAGroupApart) {
  const Encoded encoded = encode(Precision::u4, {1, 2, 16, 4});
  EXPECT_EQ(encoded.bytes, std::vector({0xf0, 0x31}));
  EXPECT_EQ(encoded.scale, 1);
  EXPECT_EQ(encoded.offset, 1);
}

TEST(Format, S4GivesTheLargestMagnitudeCodeZero) {
  const Encoded encoded = encode(Precision::s4, {16, 0, -16 + 0.5F, 2});
  EXPECT_EQ(encoded.bytes, std::vector({0xf0, 0x78}));
  EXPECT_EQ(encoded.scale, -2);
}

/// What a format's scalar `encode` and `decode` make of a value, in a group with these scales.
template <class F>
float scalar_round_trip(float value, const Encoded& group) {
  if constexpr (F::coding == detail::Coding::floats) {
    return F::decode(F::encode(value));
  } else {
    const float offset = F::has_offsets ? group.offset : 0;
    const float level = std::nearbyint(F::encode(value, group.scale, offset));
    return F::decode(std::clamp<float>(level, F::lowest, F::highest), group.scale, offset);
  }
}

template <class F>
void expect_kernels_follow_the_traits() {
  // One token gets no codes there. Their traits are those of the by-token formats.
  if (F::exact.size() > 0) return;
  SCOPED_TRACE(F::name);
  const StoreChoice store{{F::precision, WholeHead}};
  const Tensor token = Random(5).tensor(1, 1, 202);
  AnyDenseCache cache = make_cache(store, store, {1, 202}, {.capacity = 1});
  cache.append(0, token, token);
  const Encoded group = encode(F::precision, token.data);
  Tensor expected = token;
  for (float& x : expected.data) x = scalar_round_trip<F>(x, group);
  EXPECT_EQ(stored(cache.view(), 0, {0, 1}).keys.data, expected.data);
}

TEST(Format, KernelsEncodeAndDecodeAsTheScalarTraitsDo) {
  []<class... F>(detail::FormatList<F...>) {
    (expect_kernels_follow_the_traits<F>(), ...);
  }(detail::Formats{});
}

TEST(Format, NoTwoPrecisionsShareANumberInFiles) {
  for (const detail::FormatInfo* const a : detail::Formats::infos) {
    for (const detail::FormatInfo* const b : detail::Formats::infos) {
      EXPECT_EQ(a->file_number == b->file_number, a->precision == b->precision) << a->name;
    }
  }
}

TEST(Format, TheLargestValuesFit) {
  for (const StoreChoice& store : stores()) {
    SCOPED_TRACE(store.name());
    const float most = detail::stated(store.format.precision).largest;
    Subject subject = make_subject(store, store, {{1, 32}});
    subject.reset(1, 3);
    Tensor extremes(3, 1, 32, most);
    std::ranges::fill(extremes.row(1, 0), -most);
    extremes.at(2, 0, 7) = -most;
    subject.append(0, {extremes, extremes});
    detail::expect_holds_what_was_appended(subject, 0);
  }
}

TEST(Format, GroupsMustFitTheHead) {
  const auto make = [](Format format, Index dim) {
    return [=] {
      AnyDenseCache(StoreChoice{}.spec(), StoreChoice{format}.spec(), {1, 64, dim}, {1, 1});
    };
  };
  expect_refused("values have a group size of 64; it must divide their head size, 96",
                 make(U8<64>::format, 96));
  expect_refused("must be even", make(U4<WholeHead>::format, 7));
  expect_refused("group size of 0", make({Precision::u8, 0}, 8));
}

TEST(Format, AGroupThatNobodyNamedFitsTheHead) {
  EXPECT_EQ(detail::default_group(Precision::u8, 96), 32);
  EXPECT_EQ(detail::default_group(Precision::u4, 80), 16);
  EXPECT_EQ(detail::default_group(Precision::u8, 6), WholeHead);
  EXPECT_EQ(detail::default_group(Precision::f16, 128), WholeHead);
}

/// A hash of a full cache's memory. Its inputs take no rounding, so they are the same everywhere.
std::uint64_t stored_hash(const StoreChoice& store) {
  Random random(7);
  Tensor tensor(21, 2, 96);
  for (float& x : tensor.data) x = static_cast<float>(random.between(-99999, 99999)) / 4096;
  AnyDenseCache cache = make_cache(store, store, {2, 96}, {.capacity = 21});
  cache.append(0, tensor, tensor);
  const std::byte* const first = cache.view().keys.planes.codes;
  return std::accumulate(first, first + cache.bytes(), std::uint64_t{0}, [](auto hash, auto byte) {
    return (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3U;
  });
}

TEST(Format, StoredBytesAreTheSameOnEveryInstructionSet) {
  std::uint64_t hash = 0;
  for (const StoreChoice& store : stores()) hash = hash * 31 + stored_hash(store);
  EXPECT_EQ(hash, 4781342128776548426U);
}

}  // namespace
}  // namespace kvattn::tests
