// Scores a tile of by-channel keys, on the same kernels as any other.
#pragma once

#include <kvattn/attention/tile_source.hpp>
#include <kvattn/view/channels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class ChannelScores {
 public:
  ChannelScores() = default;
  ChannelScores(const StoreView& keys, Arithmetic arithmetic)
      : tail_(tail_store(keys, nullptr), Side::keys, arithmetic) {}

  /// For so many queries, beside what `TileSource::apply` needs.
  static constexpr Index scratch_floats(Index rows, Index query_stride) {
    return rows * query_stride + round_up(rows, most_lanes) + most_lanes;
  }

  struct Scratch {
    float* own;
    float* decoded;
  };

  /// `tile` is located in `codes`, and starts at position `at.keys.first`.
  [[gnu::noinline]] void apply(const TileSource& codes, const Cursor& at, const Tile& tile,
                               const Panel& queries, Index rows, Scratch scratch) const {
    const StoreView& store = codes.store();
    const ChannelKeys keys(store, *at.sequence);
    Planes blocks[tile_blocks];
    if (at.keys.first >= finished_tokens(at.sequence->extent.length)) {
      for (Index b = 0; b < tile_blocks; ++b) {
        blocks[b] = keys.tail_planes(at.keys.first + b * block_tokens, at.head);
      }
      return tail_.apply({tile.tokens, blocks, tile.ahead}, queries, rows, scratch.decoded);
    }

    const Panel scaled{scratch.own, queries.stride, queries.scores, queries.rounded};
    float* const sums = scratch.own + rows * queries.stride;
    keys.locate(at.keys.first, at.head, blocks);
    store.channels->fold(store.geometry(), blocks, queries, rows, scaled.rows, sums);
    codes.prepare(scaled, rows);
    for (Index b = 0; b < tile_blocks; ++b) {
      blocks[b] = {tile.blocks[b].codes, as_plane(ones), as_plane(zeros)};
    }
    codes.apply({tile.tokens, blocks, tile.ahead}, scaled, rows, scratch.decoded);
    store.channels->shift(queries, rows, tile.tokens, sums);
  }

 private:
  // A block's scales and offsets, as four halves to a word.
  static constexpr std::uint64_t four_ones = 0x3c003c003c003c00;
  static constexpr std::uint64_t ones[] = {four_ones, four_ones, four_ones, four_ones};
  static constexpr std::uint64_t zeros[4] = {};

  static std::byte* as_plane(const std::uint64_t* halves) {
    return reinterpret_cast<std::byte*>(const_cast<std::uint64_t*>(halves));
  }

  TileSource tail_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
