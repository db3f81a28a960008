// Copies codes and scales as they are stored, between any two layouts of one format.
#pragma once

#include <kvattn/view/store_view.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

/// Some tokens of one head, all in one block of a store.
struct BlockOf {
  const StoreView& store;
  Planes planes;

  BlockOf(const StoreView& owner, const Planes& start) : store(owner), planes(start) {}
  /// The block that holds a token.
  BlockOf(const StoreView& owner, Index slot, Index token, Index head)
      : BlockOf(owner, owner.block_at(slot, token / block_tokens, head)) {}
};

/// One token's cells. Every fourth column is equally far from the last, in quads or not.
template <Index Size>
void copy_columns(const Geometry& to_layout, std::byte* to, const Geometry& from_layout,
                  const std::byte* from) {
  const auto abut = [](const Geometry& g) { return g.group_stride == g.columns * g.column_stride; };
  const Index runs = abut(to_layout) && abut(from_layout) ? 1 : to_layout.groups;
  const Index columns = to_layout.columns * to_layout.groups / runs;
  const Index to_step = 4 * to_layout.column_stride;
  const Index from_step = 4 * from_layout.column_stride;
  const auto in_fours = [](const Geometry& g) {
    return g.quads == Quads::columns || g.column_stride == Size;
  };
  const bool fours = in_fours(to_layout) && in_fours(from_layout) && columns % 4 == 0;
  for (Index run = 0; run < runs; ++run) {
    for (Index i = 0; i < lesser(fours ? 1 : 4, columns); ++i) {
      std::byte* const target = to + column_offset(to_layout, run, i);
      const std::byte* const source = from + column_offset(from_layout, run, i);
      if (fours) {
        copy_cells<4 * Size>(target, to_step, source, from_step, columns / 4);
      } else {
        copy_cells<Size>(target, to_step, source, from_step, ceil_div(columns - i, 4));
      }
    }
  }
}

inline void copy_token(const BlockOf& to, const BlockOf& from, Index token) {
  const Geometry& a = to.store.geometry();
  const Geometry& b = from.store.geometry();
  const Planes target = to.store.token_in(to.planes, token);
  const Planes source = from.store.token_in(from.planes, token);
  const PrecisionTraits format = traits(to.store.precision);
  const auto copy = format.cell_bytes() == 1   ? copy_columns<1>
                    : format.cell_bytes() == 2 ? copy_columns<2>
                                               : copy_columns<4>;
  copy(a, target.codes, b, source.codes);
  const auto copy_plane = [&](std::byte* Planes::*plane) {
    copy_cells<scale_bytes>(target.*plane, a.scale_group_stride, source.*plane,
                            b.scale_group_stride, a.groups);
  };
  if (format.scaled) copy_plane(&Planes::scales);
  if (format.offset) copy_plane(&Planes::offsets);
}

/// Copies a block's first `tokens`, or all of it if those are more. Both stores hold keys, or both
/// values.
inline void copy_block(const BlockOf& to, const BlockOf& from, Index tokens) {
  const Geometry& geometry = to.store.geometry();
  if (tokens >= block_tokens && geometry.arrangement == Arrangement::tiled &&
      from.store.geometry().arrangement == Arrangement::tiled) {
    const Precision precision = to.store.precision;
    std::memcpy(to.planes.codes, from.planes.codes,
                to_size(tiled_code_bytes(precision, geometry) +
                        block_scale_bytes(precision, geometry.groups)));
    return;
  }
  for (Index token = 0; token < lesser(tokens, block_tokens); ++token) copy_token(to, from, token);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
