// Turns a layout and its extents into strides and a size: the only truth about a store's bytes.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/precision.hpp>
#include <kvattn/layout/geometry.hpp>
#include <kvattn/layout/layout.hpp>

#include <utility>

namespace kvattn::detail {

/// All that locates a store's cells and scales, given the start of each plane.
struct Addressing {
  Geometry geometry = {};
  BlockStrides codes = {};
  BlockStrides scales = {};
};

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

struct StoreExtents {
  Index slots;
  Index tokens;
  Index heads;
  Index dim;
  Index group;
  Index scale_rows;
};

/// A store within one piece of memory. Its codes come first.
struct Placement {
  Addressing addressing = {};
  Index scales_start = 0;
  Index offsets_start = 0;
  Index bytes = 0;
};

/// Addresses that are a large power of two apart compete for a few sets of the CPU's caches, and
/// evict each other. One more line, at most 1/32 of the stride, spreads them over all sets.
inline Index spread(Index stride) {
  return stride >= 2048 && stride % 1024 == 0 ? stride + cache_line : stride;
}

/// The only arrangement with direct kernels that a layout can have. An order that ends in the slot
/// or head axis has it when that axis has length 1.
constexpr Arrangement direct_arrangement(const Layout& layout) {
  if (layout.tiled) return Arrangement::tiled;
  std::size_t i = 3;
  while (layout.order[i] != dim_axis && layout.order[i] != token_axis) --i;
  return layout.order[i] == dim_axis ? Arrangement::dim_innermost : Arrangement::token_innermost;
}

inline Geometry head_geometry(Precision precision, Index dim, Index group) {
  return {.dim = dim,
          .group = group,
          .groups = dim / group,
          .columns = group / traits(precision).per_cell(),
          .scale_rows = dim / group};
}

/// Addresses a plain array of cells, whose byte `strides` are indexed by axis.
inline Addressing address_cells(Precision precision, Index dim, Index group, const Axes& strides) {
  Geometry geometry = head_geometry(precision, dim, group);
  geometry.token_stride = strides[token_axis];
  geometry.column_stride = strides[dim_axis];
  geometry.group_stride = geometry.columns * strides[dim_axis];
  if (strides[dim_axis] == traits(precision).cell_bytes()) {
    geometry.arrangement = Arrangement::dim_innermost;
  } else if (strides[token_axis] == traits(precision).cell_bytes()) {
    geometry.arrangement = Arrangement::token_innermost;
  }
  return {
      geometry, {strides[slot_axis], block_tokens * strides[token_axis], strides[head_axis]}, {}};
}

/// The bytes of a block's scales and offsets: each is [row][token].
inline Index block_scale_bytes(Precision precision, Index rows) {
  const Index planes = (traits(precision).scaled ? 1 : 0) + (traits(precision).offset ? 1 : 0);
  return checked_product(rows, planes * block_tokens * scale_bytes);
}

/// Strides for [slot][head][block].
inline BlockStrides stack_blocks(Index block_bytes, const StoreExtents& extents) {
  const Index head = spread(checked_product(block_bytes, ceil_div(extents.tokens, block_tokens)));
  return {.slot = checked_product(head, extents.heads), .block = block_bytes, .head = head};
}

/// Keys are [column][token] and values [token][column]; integer codes keep each four of the outer
/// axis together.
inline Geometry tiled_geometry(Precision precision, Side side, Index dim, Index group) {
  const bool scaled = traits(precision).scaled;
  const Index cell = traits(precision).cell_bytes();
  Geometry geometry = head_geometry(precision, dim, group);
  geometry.arrangement = Arrangement::tiled;
  if (side == Side::keys) {
    geometry.quads = scaled ? Quads::columns : Quads::none;
    geometry.token_stride = scaled ? 4 : cell;
    geometry.column_stride = block_tokens * cell;
  } else {
    geometry.quads = scaled ? Quads::tokens : Quads::none;
    geometry.token_stride = checked_product(geometry.groups * geometry.columns, cell);
    geometry.column_stride = scaled ? 4 : cell;
  }
  geometry.group_stride = checked_product(geometry.columns, geometry.column_stride);
  geometry.scale_token_stride = scaled ? scale_bytes : 0;
  geometry.scale_group_stride = block_tokens * scale_bytes;
  return geometry;
}

/// The bytes of such a block's codes.
inline Index tiled_code_bytes(Precision precision, const Geometry& geometry) {
  const Index columns = geometry.groups * geometry.columns;
  return (geometry.quads == Quads::columns ? round_up(columns, 4) : columns) * block_tokens *
         traits(precision).cell_bytes();
}

/// A block holds its codes, then its scales, then its offsets.
inline Placement place_tiled(Precision precision, Side side, const StoreExtents& extents) {
  const Geometry geometry = tiled_geometry(precision, side, extents.dim, extents.group);
  Index trailer = block_scale_bytes(precision, extents.scale_rows);
  if (geometry.quads == Quads::tokens && geometry.columns % 16 != 0) {
    // A vector that starts in the last column must still end within the block.
    trailer = greater(trailer, cache_line);
  }
  const Index code_bytes = tiled_code_bytes(precision, geometry);
  const BlockStrides strides = stack_blocks(round_up(code_bytes + trailer, cache_line), extents);
  return {.addressing = {geometry, strides, strides},
          .scales_start = code_bytes,
          .bytes = checked_product(strides.slot, extents.slots)};
}

/// The order places the codes. Scales follow them in blocks, whatever the order, because a token's
/// few scales would otherwise cost a cache line of their own.
inline Placement place_ordered(Precision precision, const Layout& layout,
                               const StoreExtents& extents) {
  const Axes lengths = {extents.slots, round_up(extents.tokens, block_tokens), extents.heads,
                        extents.dim / traits(precision).per_cell()};
  Axes strides{};
  Index bytes = traits(precision).cell_bytes();
  for (std::size_t i = 4; i-- > 0;) {
    const std::size_t axis = layout.order[i];
    strides[axis] = lengths[axis] > 1 ? spread(bytes) : bytes;
    bytes = checked_product(strides[axis], lengths[axis]);
  }
  Addressing addressing = address_cells(precision, extents.dim, extents.group, strides);
  addressing.scales = stack_blocks(block_scale_bytes(precision, extents.scale_rows), extents);
  addressing.geometry.scale_token_stride = traits(precision).scaled ? scale_bytes : 0;
  addressing.geometry.scale_group_stride = block_tokens * scale_bytes;
  const Index scales_start = round_up(bytes, cache_line);
  return {.addressing = addressing,
          .scales_start = scales_start,
          .bytes = scales_start + checked_product(addressing.scales.slot, extents.slots)};
}

/// If the slot axis is outermost, each slot is complete in itself, scales and all, and its size
/// does not depend on how many there are. That is what makes it a page for any allocator.
[[gnu::cold]] inline Placement place(Precision precision, const Layout& layout, Side side,
                                     StoreExtents extents) {
  const Index runs = is_slot_outermost(layout) ? std::exchange(extents.slots, 1) : 1;
  Placement placement = layout.tiled ? place_tiled(precision, side, extents)
                                     : place_ordered(precision, layout, extents);
  Addressing& addressing = placement.addressing;
  const Index run_bytes = round_up(placement.bytes, cache_line);
  if (is_slot_outermost(layout)) addressing.codes.slot = addressing.scales.slot = run_bytes;
  placement.bytes = checked_product(run_bytes, runs);
  addressing.geometry.whole_blocks = true;
  addressing.geometry.scale_rows = extents.scale_rows;
  if (!traits(precision).scaled) placement.scales_start = 0;
  const Index scales = extents.scale_rows * addressing.geometry.scale_group_stride;
  placement.offsets_start = placement.scales_start + (traits(precision).offset ? scales : 0);
  return placement;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
