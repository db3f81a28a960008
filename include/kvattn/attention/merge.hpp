// Joins the results of attention over separate sets of keys into the result over all of them.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/view/kernels.hpp>

namespace kvattn {

/// What one call gave: its outputs, and its `Options::lse`.
struct Partial {
  ConstRows outputs = {};
  std::span<const float> lse = {};
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

/// One head of one row. It reads each chunk of dims from every part before it writes them, so the
/// output may be one of the parts. Returns the lse.
inline float merge_row(List<Partial> parts, Index token, Index head, const Rows& outputs) {
  const std::size_t at = to_size(token * outputs.heads + head);
  float top = -0x1.fffffep127F;
  for (const Partial& part : parts) top = part.lse[at] > top ? part.lse[at] : top;

  constexpr Index chunk = 256;
  float total = 0;
  for (Index first = 0; first < outputs.dim; first += chunk) {
    const Index dims = lesser(chunk, outputs.dim - first);
    const auto chunk_of = [&](const ConstRows& rows) {
      const Row row = row_at(rows, token, head);
      return Row{row.data + first * row.stride, row.precision, row.stride};
    };
    float sums[chunk] = {};
    float terms[chunk] = {};
    total = 0;
    for (const Partial& part : parts) {
      if (is_minus_infinity(part.lse[at])) continue;  // whatever its outputs hold
      const float weight = scalar::exp(part.lse[at] - top);
      kernels().load_rows(as_list(chunk_of(part.outputs)), dims, weight, terms, 0);
      for (Index d = 0; d < dims; d += most_lanes) {
        for (Index i = d; i < d + most_lanes; ++i) sums[i] += terms[i];
      }
      total += weight;
    }
    const float factor = total == 0 ? 0 : 1 / total;
    kernels().store_rows(sums, 0, dims, &factor, as_list(chunk_of(outputs)));
  }
  return total == 0 ? minus_infinity : top + scalar::log(total);
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// The parts answer the same queries over keys that do not overlap; at most one of them had the
/// sinks. `outputs` and `lse`, which is optional, may be those of a part. It allocates nothing.
/// Throws ArgumentError, having written nothing. Parts cannot be weighted rightly if all their keys
/// have the lowest finite bias, so hide such keys with minus infinity.
inline void merge(detail::List<Partial> parts, const Rows& outputs, std::span<float> lse = {}) {
  detail::check_range("the number of parts", std::ssize(parts), 1);
  detail::check_range("the outputs' number of heads", outputs.heads, 1);
  detail::check_range("the outputs' dim", outputs.dim, 1);
  detail::check_output_rows("outputs", outputs, outputs.tokens, outputs.heads, outputs.dim);
  const Index rows = detail::checked_product(outputs.tokens, outputs.heads);
  for (const Partial& part : parts) {
    detail::check_rows("a part's outputs", part.outputs, outputs.tokens, outputs.heads,
                       outputs.dim);
    detail::check_range("the size of a part's lse", std::ssize(part.lse), rows);
  }
  if (!lse.empty()) detail::check_range("the size of lse", std::ssize(lse), rows);
  const detail::simd::DefaultFloatMode mode;
  for (Index i = 0; i < rows; ++i) {
    const float merged = detail::merge_row(parts, i / outputs.heads, i % outputs.heads, outputs);
    if (!lse.empty()) lse[detail::to_size(i)] = merged;
  }
}

}  // namespace kvattn::inline KVATTN_ABI
