// What kernels are given, and the tables through which they are called.
#pragma once

#include <kvattn/core/rows.hpp>
#include <kvattn/layout/geometry.hpp>

namespace kvattn::detail {

/// Where a block, or one token of it, starts in each plane. A plane that the format lacks
/// points somewhere in the store too, and is never used.
struct Planes {
  std::byte* codes;
  std::byte* scales;
  std::byte* offsets;
};

inline constexpr Index most_lanes = 16;  // in the vectors of any instruction set
inline constexpr Index burst_lines = 4;

/// Four cache lines of the next tile, from `offset` bytes into a plane of one of its blocks.
struct Burst {
  Index plane;  // where that plane's pointer is, in bytes from the first block's `Planes`
  Index offset;
  Index stride;
};

/// The bursts that are still to be prefetched. Kernels take one for every four lines that they
/// read.
struct Lookahead {
  const Burst* next;
  const Burst* end;
  const Planes* blocks;
  bool into_l1;  // or else into L2
};

/// Up to 64 tokens of one head, in four blocks that need not be near each other. Those past its end
/// can be read as well as the others, but may hold anything.
struct Tile {
  Index tokens;
  const Planes* blocks;
  Lookahead* ahead;
};

/// The most rows that share one pass over a tile, and the rows of a wide panel, which fills more of
/// the registers with sums.
inline constexpr int panel_rows = 4;
inline constexpr int wide_rows = 6;

/// Some rows that read one KV head: query heads, of one query or of several.
struct Panel {
  /// Queries for keys, scaled so that scores come out in base 2, and outputs for values. Each row
  /// is padded with at least one vector. A query is zero to the end of its last vector only.
  float* rows;
  Index stride;
  float* scores;       // [row][64]; for values, they have become weights
  std::byte* rounded;  // what `prepare` made of the queries
};

/// The attention kernels for one precision, side and arrangement. `run` has one for every
/// number of rows, from 1. They need the scales of a group's tokens side by side.
struct TileKernels {
  const char* dot = nullptr;  // the type of their products; null if there are no kernels
  /// Whether they read all of a block, even if only some of its tokens are in the tile.
  bool reads_whole_blocks = false;
  /// Whether they can read a store; null if they can read any.
  bool (*fits)(const Geometry&) = nullptr;
  /// `prepare` rounds the queries, once for many tiles: into `Panel::rounded`, if there are
  /// `rounded_bytes`, and else in place. It is null if nothing is rounded.
  Index (*rounded_bytes)(const Geometry&) = nullptr;
  void (*prepare)(const Geometry&, const Panel&, Index rows) = nullptr;
  /// Keys write the scores of the tile's tokens, and may write garbage after them. Values sum
  /// weight times value over the tile's tokens, add that to the outputs, and may spoil the weights.
  void (*run[panel_rows])(const Geometry&, const Tile&, const Panel&) = {};
  /// The same for a wide panel; null if there is none, as for integer kernels.
  void (*run_wide)(const Geometry&, const Tile&, const Panel&) = nullptr;
};

/// The kernels for one precision.
struct Kernels {
  Index lanes;  // in their vectors, by which their arguments must be padded
  void (*encode)(const Geometry&, const Row& from, const Planes& token);
  void (*decode)(const Geometry&, const Planes& token, const Row& to);
  TileKernels keys[4];  // by Arrangement
  TileKernels values[4];
};

/// What by-channel keys need beside those. `blocks` are all four of a finished tile.
struct ChannelKernels {
  const Kernels* tail;  // for f16 keys with the dim innermost
  void (*encode)(const Geometry&, const Row (&from)[tile_tokens], const Planes* blocks);
  void (*decode)(const Geometry&, const Planes* blocks, Index token, const Row& to);
  /// Multiplies `rows` queries by the scales, into `scaled`, and by the offsets, into a sum each.
  void (*fold)(const Geometry&, const Planes* blocks, const Panel& queries, Index rows,
               float* scaled, float* sums);
  /// Adds each row's sum to its scores.
  void (*shift)(const Panel& queries, Index rows, Index tokens, const float* sums);
};

/// Rows that differ only in where they start.
struct RowList {
  std::byte* const* starts;
  Index count;
  Precision precision;
  Index stride;
};

/// The memory of a `Softmax`.
struct SoftmaxRows {
  float* memory;
  Index rows;
  Index stride;
};

/// The kernels that no store has a say in. cells.hpp, softmax.hpp, scores.hpp and untile.hpp say
/// what each does.
struct RowKernels {
  const char* isa;
  Index lanes;
  const TileKernels* decoded[2];  // by Side, for tiles that were decoded to floats

  void (*convert_row)(Row from, Row to, Index dim);
  void (*load_rows)(const RowList& from, Index dim, float factor, float* to, Index stride);
  void (*store_rows)(const float* from, Index stride, Index dim, const float* factors,
                     const RowList& to);
  bool (*is_within)(const Row&, Index dim, float limit);

  void (*weigh)(const SoftmaxRows&, float* scores, Index tokens);
  void (*merge)(const SoftmaxRows& into, const SoftmaxRows& from);
  void (*totals)(const SoftmaxRows&, float* to);

  void (*hide_scores)(float* scores, Range hidden);
  void (*cap_scores)(float* scores, Index tokens, float cap);
  void (*slope_scores)(float* scores, Index tokens, float slope, Index distance);
  void (*bias_scores)(float* scores, Index tokens, const float* bias);
  void (*load_mask)(const std::byte* mask, Index stride, Index count, float* bias);
  Index (*count_hidden)(const float* bias);
  void (*exponentiate)(float* scores, Index count, float maximum, float factor);

  bool (*untile)(const Geometry&, Index size, const std::byte* from, std::byte* to, Index stride);
};

/// All the tables of one instruction set, by Precision. Those that were not built are null.
struct KernelSet {
  const RowKernels* rows;
  const Kernels* stores[std::size(precision_table)];
  const ChannelKernels* channels[std::size(precision_table)];
};

}  // namespace kvattn::detail
