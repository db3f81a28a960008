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

/// The cells of `Tokens` tokens, 1 or an aligned 4, as squares of four columns: within such a
/// square, and from one to the next, every layout has constant strides, as its groups abut.
template <Index Size, int Tokens>
KVATTN_KERNEL void copy_codes(const Geometry& a, std::byte* to, const Geometry& b,
                              const std::byte* from) {
  const Index to_token = token_offset(a, 1);
  const Index from_token = token_offset(b, 1);
  const Index to_column = column_offset(a, 0, 1);
  const Index from_column = column_offset(b, 0, 1);
  const Index to_square = 4 * a.column_stride;
  const Index from_square = 4 * b.column_stride;
  const auto copy = [&](int t, Index c, Index cells) KVATTN_LAMBDA {
    std::memcpy(to + t * to_token + c * to_column, from + t * from_token + c * from_column,
                to_size(cells * Size));
  };
  for (Index rest = a.groups * a.columns;; rest -= 4, to += to_square, from += from_square) {
    if (rest < 4) {
      for (Index c = 0; c < rest; ++c) for_cells<Tokens, 1>([&](int t, int) { copy(t, c, 1); });
    } else if (to_column == Size && from_column == Size) {
      for_cells<Tokens, 1>([&](int t, int) KVATTN_LAMBDA { copy(t, 0, 4); });
    } else {
      for_cells<Tokens, 4>([&](int t, int c) KVATTN_LAMBDA { copy(t, c, 1); });
    }
    if (rest <= 4) break;  // the pointers may not move past the store
  }
}

template <int Tokens>
void copy_tokens(const BlockOf& to, const BlockOf& from, Index first) {
  const Geometry& a = to.store.geometry();
  const Geometry& b = from.store.geometry();
  const Planes target = to.store.token_in(to.planes, first);
  const Planes source = from.store.token_in(from.planes, first);
  const PrecisionTraits format = traits(to.store.precision);
  if (format.cell_bytes() == 1) copy_codes<1, Tokens>(a, target.codes, b, source.codes);
  if (format.cell_bytes() == 2) copy_codes<2, Tokens>(a, target.codes, b, source.codes);
  if (format.cell_bytes() == 4) copy_codes<4, Tokens>(a, target.codes, b, source.codes);
  const auto copy_plane = [&](std::byte* Planes::*plane) {
    for (Index group = 0; group < a.scale_rows; ++group) {
      copy_cells<scale_bytes>(target.*plane + group * a.scale_group_stride, a.scale_token_stride,
                              source.*plane + group * b.scale_group_stride, b.scale_token_stride,
                              Tokens);
    }
  };
  if (format.scaled) copy_plane(&Planes::scales);
  if (format.offset) copy_plane(&Planes::offsets);
}

/// Whether those tokens of a block are the same run of bytes in both stores.
inline bool is_plain_copy(const BlockOf& to, const BlockOf& from, Index tokens) {
  const Geometry& geometry = to.store.geometry();
  // Unused cells stay as they are: in a cache and in a file, zero.
  const bool padded =
      geometry.quads == Quads::columns && geometry.groups * geometry.columns % 4 != 0;
  return tokens >= block_tokens && !padded && geometry.arrangement == Arrangement::tiled &&
         from.store.geometry().arrangement == Arrangement::tiled;
}

/// Copies a block's first `tokens`, or all of it if those are more. Both stores hold keys, or both
/// values.
inline void copy_block(const BlockOf& to, const BlockOf& from, Index tokens) {
  if (is_plain_copy(to, from, tokens)) {
    const Geometry& geometry = to.store.geometry();
    const Precision precision = to.store.precision;
    std::memcpy(to.planes.codes, from.planes.codes,
                to_size(tiled_code_bytes(precision, geometry) +
                        block_scale_bytes(precision, geometry.scale_rows)));
    return;
  }
  const Index end = lesser(tokens, block_tokens);
  Index token = 0;
  for (; token + 4 <= end; token += 4) copy_tokens<4>(to, from, token);
  for (; token < end; ++token) copy_tokens<1>(to, from, token);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
