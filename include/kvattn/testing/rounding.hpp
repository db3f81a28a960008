// Checks that what a store gives back is within the rounding that the manual allows it.
#pragma once

#include <kvattn/testing/stated.hpp>
#include <kvattn/testing/tensor.hpp>
#include <kvattn/view/store_view.hpp>

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace kvattn::detail::inline KVATTN_ABI {

/// The largest error that storing may cause in `value`, which belongs to this quantization group.
inline float allowed_rounding(Precision precision, std::span<const float> group, float value) {
  const StatedFormat& format = stated(precision);
  if (!format.scaled()) return std::max(std::abs(value) * format.relative, format.absolute);
  const auto [low, high] = std::minmax_element(group.begin(), group.end());
  const float largest = std::max(-*low, *high);
  // Rounding a scale or an offset to f16 moves it by a thousandth at most, or one subnormal.
  const auto outward = [](float x) { return x * (1 + 0x1p-10F) + 0x1p-24F; };
  const float range = *high - *low + outward(std::abs(*low)) - std::abs(*low);
  const float noise = largest * 0x1p-22F;  // of float arithmetic
  const bool clipped = precision == Precision::s4 && std::abs(value) > largest * 7 / 8;
  return outward((format.offset ? range : largest) / format.steps) / (clipped ? 1.0F : 2.0F) +
         noise;
}

/// The values that share a scale with element `i`. There are none in a by-channel tail.
inline std::vector<float> group_of(const StoreView& store, const Tensor& tensor, Index i) {
  if (store.format().group != ByChannel) {
    const Index size = stated(store.info->precision).scaled() ? store.geometry().group : 1;
    const auto first = tensor.data.begin() + (i - i % size);
    return {first, first + size};
  }
  const Index row = tensor.heads * tensor.dim;
  const Index first = round_down(i / row, tile_tokens);
  std::vector<float> channel;
  for (Index t = first; first + tile_tokens <= tensor.tokens && t < first + tile_tokens; ++t) {
    channel.push_back(static_cast<float>(Half(tensor.data[to_size(t * row + i % row)])));
  }
  return channel;
}

/// For a format that is not rotated.
inline void expect_within_plain_rounding(const StoreView& store, const Tensor& stored,
                                         const Tensor& original) {
  ASSERT_EQ(stored.tokens, original.tokens);
  for (std::size_t i = 0; i < original.data.size(); ++i) {
    const float value = original.data[i];
    const std::vector<float> group = group_of(store, original, static_cast<Index>(i));
    float allowed = group.empty() ? 0 : allowed_rounding(store.info->precision, group, value);
    if (store.format().group == ByChannel) {
      allowed += allowed_rounding(Precision::f16, {&value, 1}, value);
    }
    if (!(std::abs(stored.data[i] - original.data[i]) <= allowed)) {
      FAIL() << "element " << i << " was " << original.data[i] << " and reads back as "
             << stored.data[i] << ", more than " << allowed << " away";
    }
  }
}

/// Each head of a tensor times the compact formats' matrix, as prompt/section.hpp specifies it.
inline Tensor rotated(const Tensor& plain) {
  const Index dim = plain.dim;
  const Index p = dim & -dim;
  const double share = dim == p ? 0 : 2.0 * static_cast<double>(p) / static_cast<double>(dim);
  std::vector<double> matrix;
  for (Index i = 0; i < dim * dim; ++i) {
    const Index to = i / dim;
    const auto from = static_cast<std::uint32_t>(i % dim);
    const auto flips =
        to_size(std::popcount(to_size(to % p & from % p))) + (from * from * 2654435761U >> 31);
    const double entry = ((to / p == from / p ? 1 : 0) - share) / static_cast<double>(dim);
    matrix.push_back(flips % 2 == 0 ? entry : -entry);
  }
  Tensor result = plain;
  for (Index i = 0; i < std::ssize(plain.data); ++i) {
    const float* const head = plain.data.data() + (i - i % dim);
    const double* const entries = matrix.data() + i % dim * dim;
    double sum = 0;
    for (Index d = 0; d < dim; ++d) sum += entries[d] * static_cast<double>(head[d]);
    result.data[to_size(i)] = static_cast<float>(sum);
  }
  return result;
}

/// The rotated values that share a scale with element `i` of a compact store.
inline std::vector<float> compact_group_of(Side side, const Tensor& tensor, Index i) {
  if (side == Side::values) {
    const Index size = tensor.dim % 64 == 0 ? 64 : tensor.dim;
    const auto first = tensor.data.begin() + (i - i % size);
    return {first, first + size};
  }
  const Index row = tensor.heads * tensor.dim;
  const Index first = round_down(i / row, 64);
  std::vector<float> channel;
  for (Index t = greater(16, first); t < first + 64; ++t) {
    channel.push_back(tensor.data[to_size(t * row + i % row)]);
  }
  return channel;
}

inline void expect_within_compact_rounding(Precision precision, Side side, const Tensor& stored,
                                           Tensor original) {
  ASSERT_EQ(stored.tokens, original.tokens);
  for (float& x : original.data) x = static_cast<float>(Half(x));
  const Tensor got = rotated(stored);
  const Tensor expected = rotated(original);
  const Range coded{16, round_down(original.tokens, 64) - 64};
  for (Index pair = 0; pair < stored.tokens * stored.heads; ++pair) {
    const Index token = pair / stored.heads;
    const std::span<const float> head = stored.row(token, pair % stored.heads);
    if (!coded.contains(token)) {
      ASSERT_TRUE(std::ranges::equal(head, original.row(token, pair % stored.heads)))
          << "token " << token << " must read back as its f16";
      continue;
    }
    const auto [low, high] = std::minmax_element(head.begin(), head.end());
    const float noise = std::max(-*low, *high) * 0x1p-22F;  // of rotating in float
    for (Index i = pair * stored.dim; i < (pair + 1) * stored.dim; ++i) {
      const float value = expected.data[to_size(i)];
      ASSERT_NEAR(got.data[to_size(i)], value,
                  allowed_rounding(precision, compact_group_of(side, expected, i), value) + noise)
          << "rotated element " << i << ", of token " << token;
    }
  }
}

/// For a store of any format.
inline void expect_within_rounding(const StoreView& store, Side side, const Tensor& stored,
                                   const Tensor& original) {
  const Precision precision = store.info->precision;
  if (!stated(precision).compact) return expect_within_plain_rounding(store, stored, original);
  expect_within_compact_rounding(precision, side, stored, original);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
