// One tile of a request's bias, as floats. It is loaded once, both to see whether the tile can be
// skipped and to be added to its scores.
#pragma once

#include <kvattn/attention/split.hpp>
#include <kvattn/attention/tile_keys.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

struct alignas(cache_line) BiasRow {
  float own[tile_tokens + most_lanes];
  const float* values;  // its own or an earlier row's; null if all are zero, as in most of a mask
  bool hides;           // whether it hides some key
};

/// Where the bias for one head of one query starts.
inline std::byte* bias_row(const Bias& bias, Index query, Index head) {
  const ConstRows& array = bias.array;
  const Index size = bias.boolean ? 1 : element_bytes(array.precision);
  auto* const data = static_cast<std::byte*>(const_cast<void*>(array.data));
  return data + size * (query * array.token_stride + head * array.head_stride);
}

/// Loads that `row` for up to a tile of `keys`, and leaves alone those before the array's first.
inline void load_bias(const Bias& bias, std::byte* row, Range keys, float* to) {
  const Range biased = keys.within({bias.first_key, keys.end});
  if (biased.empty()) return;
  const Index size = bias.boolean ? 1 : element_bytes(bias.array.precision);
  const Index stride = size * bias.array.dim_stride;
  std::byte* const from = row + (biased.first - bias.first_key) * stride;
  float* const values = to + (biased.first - keys.first);
  if (bias.boolean) return kernels().load_mask(from, stride, biased.size(), values);
  kernels().load_rows({&from, 1, bias.array.precision, stride}, biased.size(), 1, values, 0);
}

struct TileBias {
  BiasRow* rows;  // one for each row of the job, unless it `is_zero`
  bool is_zero;
  Range shown_rows;  // unless it `is_zero`: from the first row that sees a key to the last

  /// For one that `is_zero` so far. Returns whether any row sees any of the tile's keys.
  KVATTN_NOINLINE bool load(const Split& split, const TileKeys& tile) {
    const Bias& bias = split.job->request->bias;
    KVATTN_ASSERT(split.heads == 1 || bias.array.head_stride == 0);
    if (tile.position(tile.tokens.size() - 1) < bias.first_key) return true;

    const Index keys = std::popcount(tile.keys());
    shown_rows = {};
    bool shows = false;  // of the row that was loaded last
    std::byte* source = nullptr;
    for_rows(split.of_head(0), [&](SplitRow row) {
      BiasRow& to = rows[row.number];
      std::byte* const own = bias_row(bias, row.query, row.head);
      if (std::exchange(source, own) == own) {
        to.values = rows[row.number - 1].values;
        to.hides = rows[row.number - 1].hides;
        if (shows) shown_rows.end = row.number + 1;
        return;
      }
      std::memset(to.own, 0, sizeof to.own);
      tile.for_ranges([&](Index t, Range some) { load_bias(bias, own, some, to.own + t); });
      to.values = kernels().is_within(float_row(to.own), tile_tokens, 0) ? nullptr : to.own;
      const Index hidden = to.values == nullptr ? 0 : kernels().count_hidden(to.own);
      to.hides = hidden > 0;
      shows = hidden < keys;
      if (shows) shown_rows = {shown_rows.empty() ? row.number : shown_rows.first, row.number + 1};
      is_zero = is_zero && to.values == nullptr;
    });
    return !shown_rows.empty();
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
