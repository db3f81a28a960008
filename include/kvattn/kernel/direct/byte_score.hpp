// Scores 8-bit keys with int8 queries, which halves the products.
//
// Rounding a query moves a score in proportion to the query's unit and the key's scale. So a tile
// in which those are large, as with biased keys, takes the int16 queries after all.
#pragma once

#include <kvattn/kernel/direct/integer_score.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A packed panel has the largest scale that it allows, the int8 queries, and the int16 ones.
template <class F, class Loader>
class ByteScore {
 public:
  static constexpr TileKernel describe() {
    TileKernel kernel = Words::describe();
    kernel.product = ByteDot::name;
    kernel.panels = panels_of<ByteScore, 1, 2, 3, 4>;
    kernel.pack_queries = pack_queries;
    kernel.packed_query_bytes = [](const Geometry& keys) {
      return words_start(keys) / set_slices + Words::describe().packed_query_bytes(keys);
    };
    return kernel;
  }

  /// For a full tile.
  template <int R>
  static void multiply(const Geometry& keys, const Tile& tile, const Panel& panel) {
    if (has_small_scales(keys, tile, *reinterpret_cast<const float*>(panel.packed))) {
      return Bytes::template multiply<R>(keys, tile, from(panel, cache_line));
    }
    Words::template multiply<R>(keys, tile, from(panel, words_start(keys)));
  }

 private:
  using Words = IntegerScore<F, Loader>;
  using Bytes = IntegerScore<F, Loader, /*InBytes=*/true>;
  using Rounded = RoundedQueries<F, ByteDot>;

  /// At this product of a unit and a scale, rounding moves a weight by about 1%, if a head has 64
  /// dims.
  static constexpr float most_product = 2e-4F;

  static Index words_start(const Geometry& keys) {
    return cache_line + set_slices * Rounded::bytes(keys);
  }
  static Panel from(Panel panel, Index start) {
    panel.packed += start;
    return panel;
  }

  KVATTN_KERNEL static void pack_queries(const Geometry& keys, const Panel& panel) {
    Rounded::pack(keys, from(panel, cache_line));
    round_queries<F>(keys, from(panel, words_start(keys)));
    Ints tops = simd::as_ints(simd::splat(0x1p-100F));
    for (Index r = 0; r < panel.rows; ++r) {
      for (Index d = 0; d < keys.dim; d += lanes) {
        tops =
            simd::max(tops, simd::magnitude(simd::load_floats(panel.data + r * panel.stride + d)));
      }
    }
    const float unit =
        simd::reduce(simd::as_floats(tops), simd::max_ints) / ByteDot::largest_factor;
    *reinterpret_cast<float*>(panel.packed) =
        most_product / unit * scalar::sqrt(64 / static_cast<float>(keys.dim));
  }

  KVATTN_KERNEL static bool has_small_scales(const Geometry& keys, const Tile& tile, float limit) {
    Ints tops = simd::splat(0);
    for (Index group = 0; group < keys.groups; ++group) {
      unroll<tile_blocks, block_tokens / lanes>([&](int b, int v) KVATTN_LAMBDA {
        const Index at = group * keys.scale_group_stride + v * lanes * scale_bytes;
        tops = simd::max(tops, simd::magnitude(load_halves(tile.blocks[b].scales + at)));
      });
    }
    return !simd::any_less(simd::splat(limit), simd::as_floats(tops));
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
