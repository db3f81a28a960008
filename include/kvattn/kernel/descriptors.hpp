// The plain tables through which all kernels are called. tables.hpp fills them in.
#pragma once

#include <kvattn/core/rows.hpp>
#include <kvattn/core/saved_state.hpp>
#include <kvattn/format/format.hpp>
#include <kvattn/kernel/codec/token_heads.hpp>
#include <kvattn/kernel/softmax/state.hpp>

namespace kvattn::detail {

/// Scores or accumulates a panel of up to so many rows. Scoring may write garbage after the tile's
/// last token, and accumulating may overwrite the weights.
struct PanelKernel {
  using Multiply = void (*)(const Geometry&, const Tile&, const Panel&);

  Index rows;
  Multiply multiply;
};

/// The work that suits a kernel.
struct KernelShape {
  /// Rows are best cut at multiples of this, and packed queries can be cut nowhere else.
  Index panel_rows = 1;
  /// The most panels that should read a tile together.
  Index job_panels = 1;
  /// The most floats in the queries and outputs of those, so that they stay in the CPU's caches.
  Index job_floats = INT64_MAX;
  /// A request with fewer rows does not repay the packing of tiles.
  Index least_rows = 0;
  /// The least job that gains by it as a coarse kernel. One with fewer rows waits for memory, and
  /// one with fewer keys before its queries would pack those queries for nothing.
  Index least_coarse_rows = 8;
  Index least_coarse_keys = 4 * tile_tokens;
  /// Whether it reads all of a block, even if only some of its tokens are in the tile.
  bool reads_whole_blocks = false;
};

/// All that attention knows of a kernel that scores or accumulates. It needs the scales of a
/// block's tokens side by side, unless it `reads_scales_in_place`.
struct TileKernel {
  const char* product = nullptr;  // the type in which it multiplies
  KernelShape shape = {};
  /// Entry i is the one to call next when i + 1 rows are left. The last entry serves any more.
  std::span<const PanelKernel> panels = {};
  /// Whether it can read a store; null if it can read any.
  bool (*fits)(const Geometry&) = nullptr;
  bool reads_scales_in_place = false;

  // Its packers. Each is null if the kernel takes that operand as it is.

  /// Packs one panel's queries, once for many tiles.
  void (*pack_queries)(const Geometry&, const Panel&) = nullptr;
  Index (*packed_query_bytes)(const Geometry&) = nullptr;  // for each row of a whole panel
  /// Packs a tile into `scratch`, once for many rows, and points `to` there. `to` may be the tile's
  /// own blocks.
  void (*pack_tile)(const Geometry&, const Tile&, Planes* to, std::byte* scratch) = nullptr;
  Index (*packed_tile_bytes)(const Geometry&) = nullptr;
  /// For a kernel in a rotated basis, as load/rotated.hpp says: makes the queries, or finishes the
  /// outputs.
  void (*rotate)(Index dim, const Panel&) = nullptr;

  /// If it needs one. All kernels of an instruction set that do have the same.
  const ThreadSetUp* thread = nullptr;

  KVATTN_INLINE bool can_read(const Geometry& store) const {
    return fits == nullptr || fits(store);
  }

  KVATTN_INLINE const PanelKernel& first_of(Index rows) const {
    KVATTN_ASSERT(rows > 0);
    return panels[to_size(lesser(rows, static_cast<Index>(panels.size())) - 1)];
  }

  /// Calls `visit(kernel, panel)` for each of the panels that it cuts some rows into.
  template <class Visit>
  KVATTN_INLINE void for_panels(const Panel& all, Visit visit) const {
    for (Index first = 0; first < all.rows;) {
      const PanelKernel& kernel = first_of(all.rows - first);
      const Index rows = lesser(kernel.rows, all.rows - first);
      visit(kernel, all.part({first, first + rows}));
      first += rows;
    }
  }
};

/// The kernels for one side of a store, in one arrangement. Any may be null. The direct kernel's
/// `fits` and `rotate` hold for all of them.
struct SideKernels {
  const TileKernel* direct = nullptr;   // for few rows, whose sums it keeps in registers
  const TileKernel* listed = nullptr;   // the same, for tokens that lie anywhere
  const TileKernel* matrix = nullptr;   // for many rows, and as accurate; null if no faster
  const TileKernel* relaxed = nullptr;  // in its place, for `Arithmetic::relaxed`
  const TileKernel* ranking = nullptr;  // in the place of both, for an indexer
  /// Beside `direct` and `relaxed`, in int8. They take no tile with a hidden key. The first takes
  /// any whole blocks, and the second only full tiles.
  const TileKernel* coarse_direct = nullptr;
  const TileKernel* coarse_matrix = nullptr;
  /// In the place of all these, if the instruction set has a matrix unit, and that works.
  const SideKernels* on_unit = nullptr;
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
  SideKernels tiles[2][4] = {};    // by Side and Arrangement
  const Kernels* exact = nullptr;  // for its exact tokens, if it has any
};

/// Rows that differ only in where they start.
struct RowList {
  std::byte* const* starts;
  Index count;
  Precision precision;
  Index stride;
};

/// The products of a tile's keys with some heads of an indexer's query, and how they add up.
struct HeadScores {
  const float* scores;  // [head][64]
  Index heads;
  const float* weights;  // null for ones
  const float* bias;     // null for zeros
  bool relu;
};

/// Of a tile's keys: how many have a bias that is not zero, and how many of those it hides.
struct BiasCounts {
  Index biased;
  Index hidden;
};

/// The kernels that are the same for every store. Their headers in load/, softmax/ and codec/, and
/// ranking.hpp, say what each does.
struct RowKernels {
  const char* isa;
  /// Why its matrix unit is not used, or null if it is or there is none; and the set that is left.
  const char* (*unit_failure)();
  const char* base_isa = nullptr;
  Index lanes;
  SideKernels decoded[2];  // by Side, for tiles that were decoded to floats

  void (*load_rows)(const RowList& from, Index dim, float factor, float* to, Index stride);
  void (*store_rows)(const float* from, Index stride, Index dim, const float* factors,
                     const RowList& to);
  bool (*is_within)(const Row&, Index dim, float limit);
  void (*gather_scales)(const Geometry&, const Tile&, Planes* to, std::byte* scratch);

  void (*clear)(const Softmax&);
  void (*weigh)(const Softmax&, const Scores&);
  void (*merge)(const Softmax& into, const Softmax& from);
  void (*totals)(const Softmax&, float* to);
  std::uint64_t (*choose_blocks)(BlockSample&);
  void (*move_block)(const BlockSample&, Index from, Index to);

  void (*hide_scores)(float* scores, Range hidden);
  void (*cap_scores)(float* scores, Index tokens, float cap);
  void (*slope_scores)(float* scores, Index tokens, float slope, Index distance);
  void (*bias_scores)(float* scores, Index tokens, const float* bias);
  void (*load_mask)(const std::byte* mask, Index stride, Index count, float* bias);
  BiasCounts (*load_tile_bias)(const Row& from, bool is_mask, Index count, float* bias);
  void (*exponentiate)(float* scores, Index count, float maximum, float factor);

  void (*sum_heads)(const HeadScores&, float* to);
  Index (*count_above)(const std::int32_t* numbers, Index count, std::int32_t threshold);

  bool (*untile)(const Geometry&, const std::byte* from, std::byte* to, Index stride);
};

/// Brings cells that another program has packed in its own way into one of our formats.
struct Unpacker {
  /// Writes the cells of a tile's tokens to `to`, as [token][dim].
  void (*unpack)(const Geometry& stored, const Tile&, std::byte* to);
  float gain = 1;  // the stored numbers are so many times the unpacked ones
};

/// load/ggml_types.hpp has them.
struct GgmlUnpackers {
  Unpacker q5_0;
  Unpacker q5_1;
  Unpacker iq4_nl;
  Unpacker f8_e4m3;
};

/// All the tables of one instruction set. Those of formats that were not built are null.
struct KernelSet {
  const RowKernels* rows;
  const GgmlUnpackers* ggml;
  const Kernels* stores[Formats::infos.size()];
};

KVATTN_INLINE Row float_row(float* data) {
  return {reinterpret_cast<std::byte*>(data), Precision::f32, sizeof(float)};
}

/// A list of one row, which must outlive it.
KVATTN_INLINE RowList as_list(const Row& row) { return {&row.data, 1, row.precision, row.stride}; }

}  // namespace kvattn::detail
