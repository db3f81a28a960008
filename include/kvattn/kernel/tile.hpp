// What kernels are given, and the tables through which they are called.
//
// With R rows, T <= 64 tokens and D dims, the two sides of a tile have one kernel each:
//
//   score:       scores[r][t]   = sum over d of queries[r][d] * key[t][d]
//   accumulate:  outputs[r][d] += sum over t of weights[r][t] * value[t][d]
//
// A row is one query head of one query. layout/geometry.hpp draws the memory of a tile.
#pragma once

#include <kvattn/core/rows.hpp>
#include <kvattn/format/format.hpp>
#include <kvattn/kernel/codec/token_heads.hpp>
#include <kvattn/layout/geometry.hpp>

namespace kvattn::detail {

inline constexpr Index most_lanes = 16;  // in the vectors of any instruction set
inline constexpr Index burst_lines = 4;

/// The floats in a row of queries or packed values: whole vectors, and one for stores to overshoot.
KVATTN_INLINE Index padded_dim(Index dim) { return round_up(dim, most_lanes) + most_lanes; }

/// Four cache lines to prefetch, from `offset` bytes into a plane of one of the next tile's blocks.
struct Burst {
  Index plane;  // where that plane's pointer is, in bytes from the first block's `Planes`
  Index offset;
  Index stride;
};

/// The bursts that are still to be prefetched. Kernels take one for every four lines that they
/// read.
struct PrefetchQueue {
  const Burst* next;
  const Burst* end;
  const Planes* blocks;
  bool into_l1;  // or else into L2
};

/// Up to 64 tokens of one head. All four blocks can be read, but those past the last token may hold
/// anything.
struct Tile {
  Index tokens;
  const Planes* blocks;
  PrefetchQueue* ahead;
};

/// Some rows that read the same KV head.
struct Panel {
  /// [row][dim]: the queries, scaled so that scores come out in base 2, or the outputs. Each row is
  /// padded with at least one vector. A query is zero only up to the end of its last vector.
  float* rows;
  Index stride;
  float* scores;        // [row][64]; by the time that values read them, they are weights
  std::byte* prepared;  // what `TileKernels::prepare` made of the queries
};

/// Scores or accumulates for exactly `rows` rows, whose sums it keeps in registers. Scoring may
/// write garbage after the tile's last token, and accumulating may overwrite the weights.
struct PanelKernel {
  Index rows;
  void (*multiply)(const Geometry&, const Tile&, const Panel&);
};

inline constexpr Index most_packed_stride = tile_tokens + most_lanes;

/// A tile in scratch memory, in the one layout that wide kernels read. unpack.hpp has its shape.
struct PackedTile {
  Index dim = 0;
  Index group = 0;  // if not 0, integer keys keep their codes, in groups of so many dims
  Index tokens = 0;
  float* cells = nullptr;
  float* scales = nullptr;  // for int16 products: [group][scale, offset][64]
};

/// The types in which wide kernels multiply. `codes` is i16 on the stored codes of keys.
enum class Product { f32, bf16, i16, codes, none };

/// So many rows make whole panels, both of four rows and of six.
inline constexpr Index whole_panel_rows = 12;

/// The kernels for packed tiles of one side, in one type of product. They take any number of rows.
struct WideKernels {
  const char* product = nullptr;
  void (*multiply)(const PackedTile&, const Panel&, Index rows, PrefetchQueue&) = nullptr;
  /// The second step of packing, from floats to the type of the products; null for f32.
  void (*round)(const PackedTile&) = nullptr;
  /// As in `TileKernels`.
  Index (*prepared_bytes)(const PackedTile&) = nullptr;
  void (*prepare)(const PackedTile&, const Panel&, Index rows) = nullptr;
  /// A request with fewer rows does not repay the packing.
  Index least_rows = 64;
  /// The most floats in a job's queries and outputs, so that they stay in the second-level cache.
  Index job_floats = 147456;

  /// The most rows in a job, if a query and an output have so many `floats`: from 24 to 288.
  KVATTN_INLINE Index job_rows(Index floats) const {
    assume(floats > 0);
    return whole_panel_rows * greater(2, lesser(24, job_floats / whole_panel_rows / floats));
  }
};

/// The kernels for one format, side and arrangement, and the shape of the work that suits them.
/// They need the scales of a block's tokens side by side.
struct TileKernels {
  const char* product = nullptr;  // the type in which they multiply; null if there are no kernels
  /// Entry i is the kernel to call next when i + 1 rows are left. The last entry serves any more.
  std::span<const PanelKernel> panels = {};
  /// The most rows that should pass over a tile together.
  Index job_rows = 0;
  /// Whether they read all of a block, even if only some of its tokens are in the tile.
  bool reads_whole_blocks = false;
  /// Whether they can read a store; null if they can read any.
  bool (*fits)(const Geometry&) = nullptr;
  /// The size of `Panel::prepared`, for each row. Any panel may use as much as the widest does.
  Index (*prepared_bytes)(const Geometry&) = nullptr;
  /// Packs a panel's queries, once for many tiles; null if they are read as they are.
  void (*prepare)(const Geometry&, const Panel&, Index rows) = nullptr;
  /// The first step of packing a tile, to floats.
  void (*unpack)(const Geometry&, const Tile&, const PackedTile& to) = nullptr;
  /// The fastest wide product that is as accurate as these kernels; `none` if they are faster.
  Product wide = Product::none;
  /// Packs stored bf16 straight into pairs, in place of `unpack` and `WideKernels::round`. It takes
  /// only a full tile whose head size is a multiple of 16. Null for other formats.
  void (*pair)(const Geometry&, const Tile&, const PackedTile& to) = nullptr;
  /// The rows of a request that repay packing it for float32 products.
  Index least_f32_rows = 64;
  /// For kernels in a rotated basis, whose rows have plain twins: makes the queries, or finishes
  /// the outputs. compact.hpp has this and the next.
  void (*rotate)(Index dim, const Panel&, Index rows) = nullptr;
  /// For 3-bit codes: points a tile's `blocks` to 4-bit cells in `scratch`, for all the above.
  void (*widen)(const Geometry&, Planes* blocks, std::byte* scratch) = nullptr;
};

/// The kernels for one format. The codec counts `token` from the first of `blocks`, which start
/// with a stripe of the format.
struct Kernels {
  Index lanes;  // in their vectors, by which their arguments must be padded
  void (*encode)(const Geometry&, const TokenHeads&);
  /// In its place, if a stripe is a tile: takes a row for each token. `again` bounds the error of
  /// those that were decoded from codes, as scale.hpp describes.
  void (*encode_tile)(const Geometry&, const Row* from, const Planes* blocks, bool again);
  void (*decode)(const Geometry&, const Planes* blocks, Index token, Row to);
  TileKernels tiles[2][4] = {};    // by Side and Arrangement
  const Kernels* exact = nullptr;  // for its exact tokens, if it has any
};

/// Rows that differ only in where they start.
struct RowList {
  std::byte* const* starts;
  Index count;
  Precision precision;
  Index stride;
};

/// The state of an online softmax: attention over some tokens, not yet divided by the sum of the
/// weights. A weight is 2^(score - maximum). With V = 16 floats, the widest vector, each row is:
///
///   | outputs, to a multiple of V | V of padding | V that add up to the sum | maximum, in V |
///
/// For rotated values, the first two parts come twice.
struct Softmax {
  float* memory;
  Index rows;
  Index stride;

  KVATTN_INLINE static Index row_floats(Index outputs) { return outputs + 2 * most_lanes; }
  KVATTN_INLINE float* output(Index row) const { return memory + row * stride; }
  KVATTN_INLINE float* sums(Index row) const { return output(row + 1) - 2 * most_lanes; }
  KVATTN_INLINE float& maximum(Index row) const { return sums(row)[most_lanes]; }
};

/// The kernels that are the same for every store. convert.hpp, softmax.hpp, scores.hpp and
/// untile.hpp say what each does.
struct RowKernels {
  const char* isa;
  Index lanes;
  TileKernels decoded[2];  // by Side, for tiles that were decoded to floats
  /// By Side and Product. Those that this instruction set lacks are empty.
  std::array<WideKernels, 3> wide[2];
  Product relaxed;  // the fastest of those products

  void (*load_rows)(const RowList& from, Index dim, float factor, float* to, Index stride);
  void (*store_rows)(const float* from, Index stride, Index dim, const float* factors,
                     const RowList& to);
  bool (*is_within)(const Row&, Index dim, float limit);

  void (*update_softmax)(const Softmax&, float* scores, Index tokens);
  void (*merge)(const Softmax& into, const Softmax& from);
  void (*totals)(const Softmax&, float* to);

  void (*hide_scores)(float* scores, Range hidden);
  void (*cap_scores)(float* scores, Index tokens, float cap);
  void (*slope_scores)(float* scores, Index tokens, float slope, Index distance);
  void (*bias_scores)(float* scores, Index tokens, const float* bias);
  void (*load_mask)(const std::byte* mask, Index stride, Index count, float* bias);
  Index (*count_hidden)(const float* bias);
  void (*exponentiate)(float* scores, Index count, float maximum, float factor);

  bool (*untile)(const Geometry&, const std::byte* from, std::byte* to, Index stride);
};

/// All the tables of one instruction set. Those of formats that were not built are null.
struct KernelSet {
  const RowKernels* rows;
  const Kernels* stores[Formats::infos.size()];
};

}  // namespace kvattn::detail
