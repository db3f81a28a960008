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

inline Index cell_bytes(const Bias& bias) {
  return bias.boolean ? 1 : element_bytes(bias.array.precision);
}
inline Index key_stride(const Bias& bias) { return cell_bytes(bias) * bias.array.dim_stride; }

/// Where the bias for one head of one query starts.
inline std::byte* bias_row(const Bias& bias, Index query, Index head) {
  const ConstRows& array = bias.array;
  auto* const data = static_cast<std::byte*>(const_cast<void*>(array.data));
  return data + cell_bytes(bias) * (query * array.token_stride + head * array.head_stride);
}

/// That `row` from a key on, which must not lie before the array's first.
inline Row bias_from(const Bias& bias, std::byte* row, Index key) {
  return {row + (key - bias.first_key) * key_stride(bias), bias.array.precision, key_stride(bias)};
}

/// Loads that `row` for up to a tile of `keys`, and leaves alone those before the array's first.
inline void load_bias(const Bias& bias, std::byte* row, Range keys, float* to) {
  const Range biased = keys.within({bias.first_key, keys.end});
  if (biased.empty()) return;
  const Row from = bias_from(bias, row, biased.first);
  float* const values = to + (biased.first - keys.first);
  if (bias.boolean) return kernels().load_mask(from.data, from.stride, biased.size(), values);
  kernels().load_rows(as_list(from), biased.size(), 1, values, 0);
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
    const bool is_one_range =
        !tile.is_selected() && greater(tile.first_key, bias.first_key) <= tile.tokens.first;
    shown_rows = {};
    bool shows = false;  // of the row that was loaded last
    std::byte* source = nullptr;
    // A mask for padding is often written out for every query.
    const Index stride = key_stride(bias);
    const Index start = (tile.tokens.first - bias.first_key) * stride;
    const auto repeats = [&](const std::byte* row, const std::byte* last) KVATTN_LAMBDA {
      return row == last || (last != nullptr && is_one_range && bias.array.dim_stride == 1 &&
                             std::memcmp(row + start, last + start, to_size(keys * stride)) == 0);
    };
    for_rows(split.of_head(0), [&](SplitRow row) KVATTN_LAMBDA {
      BiasRow& to = rows[row.number];
      std::byte* const own = bias_row(bias, row.query, row.head);
      if (repeats(own, std::exchange(source, own))) {
        to.values = rows[row.number - 1].values;
        to.hides = rows[row.number - 1].hides;
        if (shows) shown_rows.end = row.number + 1;
        return;
      }
      const auto [biased, hidden] =
          is_one_range ? kernels().load_tile_bias(bias_from(bias, own, tile.tokens.first),
                                                  bias.boolean, keys, to.own)
                       : gather(bias, own, tile, to);
      to.values = biased == 0 ? nullptr : to.own;
      to.hides = hidden > 0;
      shows = hidden < keys;
      if (shows) shown_rows = {shown_rows.empty() ? row.number : shown_rows.first, row.number + 1};
      is_zero = is_zero && to.values == nullptr;
    });
    return !shown_rows.empty();
  }

  KVATTN_NOINLINE static BiasCounts gather(const Bias& bias, std::byte* row, const TileKeys& tile,
                                           BiasRow& to) {
    std::memset(to.own, 0, sizeof to.own);
    tile.for_ranges([&](Index t, Range some) { load_bias(bias, row, some, to.own + t); });
    return kernels().load_tile_bias(float_row(to.own), /*is_mask=*/false, tile_tokens, to.own);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
