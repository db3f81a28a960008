// Scores by-channel keys: key[t][d] = codes[t][d] * scale[d] + offset[d].
//
//   scores[r][t] = sum over d of (queries[r][d] * scale[d]) * codes[t][d]
//                  + sum over d of queries[r][d] * offset[d]
//
// Each tile has its own scales and offsets, [D]; `channel_place` says where. The first term is what
// the by-token kernels compute from the scaled queries, given a scale of 1 and an offset of 0.
#pragma once

#include <kvattn/kernel/direct/integer_score.hpp>
#include <kvattn/kernel/load/channels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Scores up to four `rows` with the `by_token` kernels. `Panel::prepared` is scratch here: first
/// what those kernels need, and then the scaled queries.
KVATTN_KERNEL KVATTN_NOINLINE inline void score_channels(const TileKernels& by_token, Index rows,
                                                         const Geometry& geometry, const Tile& tile,
                                                         const Panel& queries) {
  const Index dim = geometry.dim;
  const Panel from = queries;  // a copy, which the stores below cannot alias
  std::byte* const spare = from.prepared + set_strips * by_token.prepared_bytes(geometry);
  const Panel scaled{reinterpret_cast<float*>(spare), padded_dim(dim), from.scores, from.prepared};
  Floats sums[set_strips] = {simd::zero(), simd::zero(), simd::zero(), simd::zero()};
  for (Index d = 0; d < dim; d += lanes) {
    Scaling by = load_channels(tile.blocks, {round_down(d, lanes), dim});
    unroll<set_strips>([&](int r) KVATTN_LAMBDA {
      if (r >= rows) return;
      const Floats query = simd::load_floats(from.rows + r * from.stride + d);
      simd::store_floats(scaled.rows + r * scaled.stride + d, query * by.scale);
      sums[r] = simd::fma(query, by.offset, sums[r]);
    });
  }
  float offset_terms[lanes];
  simd::store_floats(offset_terms, reduce_rows(sums, simd::add_floats));

  // A block's scales of 1 and offsets of 0, as four halves to a word.
  constexpr std::uint64_t ones = 0x3c003c003c003c00;
  static constexpr std::uint64_t neutral[8] = {ones, ones, ones, ones};
  auto* const halves = reinterpret_cast<std::byte*>(const_cast<std::uint64_t*>(neutral));
  Planes blocks[tile_blocks];
  unroll<tile_blocks>([&](int b) KVATTN_LAMBDA {
    blocks[b] = {tile.blocks[b].codes, halves, halves + block_tokens * scale_bytes};
  });
  by_token.prepare(geometry, scaled, rows);
  by_token.panels[to_size(rows - 1)].multiply(geometry, {tile.tokens, blocks, tile.ahead}, scaled);

  for (Index r = 0; r < rows; ++r) {
    for (Index t = 0, end = tile.tokens; t < end; t += lanes) {
      add_to(from.scores + r * tile_tokens + t, simd::splat(offset_terms[r]));
    }
  }
}

template <class F, class Loader>
struct ChannelScore {
  static constexpr TileKernels by_token = IntegerScore<typename F::ByToken, Loader>::entry();

  /// The queries are rounded anew for each tile, so there is nothing to prepare.
  static constexpr TileKernels entry() {
    TileKernels kernels = by_token;
    kernels.panels = panels_of<ChannelScore, 1, 2, 3, 4>;
    kernels.prepared_bytes = [](const Geometry& geometry) {
      return by_token.prepared_bytes(geometry) + padded_dim(geometry.dim) * Index{sizeof(float)};
    };
    kernels.prepare = nullptr;
    return kernels;
  }

  template <int R>
  static void multiply(const Geometry& geometry, const Tile& tile, const Panel& queries) {
    score_channels(by_token, R, geometry, tile, queries);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
