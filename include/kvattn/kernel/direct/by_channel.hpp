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
#include <kvattn/kernel/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Scores up to four rows with the `by_token` kernel. `Panel::packed` is scratch here: first what
/// that kernel needs, and then the scaled queries.
KVATTN_KERNEL KVATTN_NOINLINE inline void score_channels(const TileKernel& by_token,
                                                         const Geometry& geometry, const Tile& tile,
                                                         const Panel& queries) {
  const Index dim = geometry.dim;
  const Panel from = queries;  // a copy, which the stores below cannot alias
  const Index rows = from.rows;
  std::byte* const spare = from.packed + set_slices * by_token.packed_query_bytes(geometry);
  const Panel scaled{rows, reinterpret_cast<float*>(spare), padded_dim(dim), from.scores,
                     from.packed};
  Floats sums[set_slices] = {simd::zero(), simd::zero(), simd::zero(), simd::zero()};
  for (Index d = 0; d < dim; d += lanes) {
    Scaling by = load_channels(tile.blocks, {round_down(d, lanes), dim});
    unroll<set_slices>([&](int r) KVATTN_LAMBDA {
      if (r >= rows) return;
      const Floats query = simd::load_floats(from.data + r * from.stride + d);
      simd::store_floats(scaled.data + r * scaled.stride + d, query * by.scale);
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
  const Tile codes{tile.tokens, blocks, tile.offsets, tile.ahead};
  by_token.pack_queries(geometry, scaled);
  by_token.first_of(rows).multiply(geometry, codes, scaled);

  for (Index r = 0; r < rows; ++r) {
    for (Index t = 0, end = tile.tokens; t < end; t += lanes) {
      add_to(from.scores + r * tile_tokens + t, simd::splat(offset_terms[r]));
    }
  }
}

template <class F, class Loader, class Unit = void>
struct ChannelScore {
  static constexpr TileKernel by_token =
      IntegerScore<typename F::ByToken, Loader, Unit>::describe();

  /// The queries are rounded anew for each tile, so there is nothing to pack. That costs most where
  /// few rows read a tile. Prompts pay too, unless a matrix unit takes them.
  static constexpr TileKernel describe() {
    TileKernel kernel = by_token;
    kernel.panels = panels;
    kernel.pack_queries = nullptr;
    kernel.packed_query_bytes = [](const Geometry& keys) {
      return by_token.packed_query_bytes(keys) + padded_dim(keys.dim) * Index{sizeof(float)};
    };
    return kernel;
  }

  static void multiply(const Geometry& keys, const Tile& tile, const Panel& queries) {
    score_channels(by_token, keys, tile, queries);
  }
  static constexpr PanelKernel panels[] = {{set_slices, multiply}};
};

/// For listed keys with the dim innermost. Each has the scales of its own tile, so that no rounded
/// query serves two of them, and they are dequantized in registers. A token's offset leads from the
/// scales of the four blocks to those of its tile.
template <class F>
struct ListedChannelScore {
  static constexpr TileKernel describe() {
    return {.product = FloatProducts<F32Traits>::name,
            .shape = {.panel_rows = 4, .job_panels = 12},
            .panels = panels_of<ListedChannelScore, 1, 1, 1, 4>,
            .reads_scales_in_place = true};
  }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& keys, const Tile& tile, const Panel& panel) {
    const Index columns = keys.columns;
    for (Index t = 0, done = 0; t < tile.tokens; ++t) {
      const std::byte* const cells = tile.codes_of(t);
      const Index to_scales = tile.offsets->scales[t];
      Planes own[tile_blocks];
      unroll<tile_blocks>([&](int b)
                              KVATTN_LAMBDA { own[b] = moved(tile.blocks[b], 0, to_scales); });
      FloatSums<FloatProducts<F32Traits>, R, 1> sums;
      for (Index column = 0; column < columns; column += lanes) {
        keep_pace<8 * lanes>(*tile.ahead, done++);  // most of what it reads are scales
        const Ints both = simd::load_bytes(cells + column);
        unroll<F::per_cell>([&](int nibble) KVATTN_LAMBDA {
          const Index d = nibble * columns + column;
          const Scaling by = load_channels(own, {d, keys.dim});
          const Floats code = simd::to_floats(unsigned_codes<F>(both, nibble));
          sums.add(
              [&](int r)
                  KVATTN_LAMBDA { return simd::load_floats(panel.data + r * panel.stride + d); },
              [&](int) KVATTN_LAMBDA { return simd::fma(code, by.scale, by.offset); });
        });
      }
      sums.reduce([&](int r, int, float total)
                      KVATTN_LAMBDA { panel.scores[r * tile_tokens + t] = total; });
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
