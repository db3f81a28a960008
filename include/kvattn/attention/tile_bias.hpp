// One tile of a request's bias, as floats. It is loaded once, both to see whether the tile can be
// skipped and to be added to its scores.
#pragma once

#include <kvattn/attention/split.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

struct alignas(cache_line) BiasRow {
  float own[tile_tokens + most_lanes];
  const float* values;  // its own or an earlier row's; null if all are zero, as in most of a mask
  bool hides;           // whether it hides some key
};

struct TileBias {
  BiasRow* rows;        // with room for those of a split
  Index head_rows = 0;  // from one KV head's rows to the next one's
  bool is_zero = true;
  Range shown_rows = {};  // unless it `is_zero`: from the first row that sees a key to the last

  /// For a row of the band's head `i`, unless the bias `is_zero`.
  const BiasRow& of(Index i, Index row) const { return rows[i * head_rows + row]; }

  /// For the `keys` of a tile that begins at position `start`. Returns whether any row sees any.
  [[gnu::noinline]] bool load(const Split& split, Index start, Range keys) {
    const Bias& bias = split.job->request->bias;
    const ConstRows& array = bias.array;
    const Range biased = keys.within({bias.first_key, keys.end});
    is_zero = true;
    if (biased.empty()) return true;
    head_rows = array.head_stride == 0 ? 0 : split.job->rows;  // one KV head may stand for all

    const Index size = bias.boolean ? 1 : element_bytes(array.precision);
    const Index stride = size * array.dim_stride;
    auto* const data = static_cast<std::byte*>(const_cast<void*>(array.data));
    shown_rows = {};
    bool shows = false;  // of the row that was loaded last
    std::byte* source = nullptr;
    for_rows(head_rows == 0 ? split.of_head(0) : split, [&](SplitRow row) {
      BiasRow& to = rows[row.number];
      const Index at = size * (row.query * array.token_stride + row.head * array.head_stride);
      std::byte* const from = data + at + (biased.first - bias.first_key) * stride;
      if (std::exchange(source, from) == from) {
        to.values = rows[row.number - 1].values;
        to.hides = rows[row.number - 1].hides;
        if (shows) shown_rows.end = row.number + 1;
        return;
      }
      std::memset(to.own, 0, sizeof to.own);
      float* const values = to.own + (biased.first - start);
      if (bias.boolean) {
        kernels().load_mask(source, stride, biased.size(), values);
      } else {
        kernels().load_rows({&source, 1, array.precision, stride}, biased.size(), 1, values, 0);
      }
      to.values = kernels().is_within(float_row(to.own), tile_tokens, 0) ? nullptr : to.own;
      const Index hidden = to.values == nullptr ? 0 : kernels().count_hidden(to.own);
      to.hides = hidden > 0;
      shows = hidden < keys.size();
      if (shows) shown_rows = {shown_rows.empty() ? row.number : shown_rows.first, row.number + 1};
      is_zero = is_zero && to.values == nullptr;
    });
    return !shown_rows.empty();
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
