// Copies codes and scales as they are stored, between any two layouts of one format.
//
// Tokens keep their place within a block. token_bytes.hpp moves them to any place, in one layout.
#pragma once

#include <kvattn/view/store_view.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

/// One block of a store.
struct BlockOf {
  const StoreView& store;
  Planes planes;
};

/// Whether a token's groups follow each other with nothing between them.
inline bool groups_abut(const Geometry& geometry) {
  return geometry.group_stride == geometry.columns * geometry.column_stride;
}

/// Some `columns` of `Tokens` tokens, 1 or an aligned 4, as squares of four columns: within such a
/// square, and from one to the next, every layout has constant strides.
template <Index Size, int Tokens>
KVATTN_KERNEL void copy_squares(const Geometry& a, std::byte* to, const Geometry& b,
                                const std::byte* from, Index columns) {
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
  for (Index rest = columns;; rest -= 4, to += to_square, from += from_square) {
    if (rest < 4) {
      for (Index c = 0; c < rest; ++c) unroll<Tokens>([&](int t) { copy(t, c, 1); });
    } else if (to_column == Size && from_column == Size) {
      unroll<Tokens>([&](int t) KVATTN_LAMBDA { copy(t, 0, 4); });
    } else {
      unroll<Tokens, 4>([&](int t, int c) KVATTN_LAMBDA { copy(t, c, 1); });
    }
    if (rest <= 4) break;  // the pointers may not move past the store
  }
}

/// The scales and offsets of some tokens of a block.
inline void copy_scales(const BlockOf& to, const BlockOf& from, Range tokens) {
  const Geometry& a = to.store.geometry();
  const Geometry& b = from.store.geometry();
  const Planes target = token_in(a, &to.planes, tokens.first);
  const Planes source = token_in(b, &from.planes, tokens.first);
  const bool whole = tokens.size() == block_tokens && a.scale_token_stride == scale_bytes &&
                     b.scale_token_stride == scale_bytes;
  for (const Plane plane : scale_planes(a.packing)) {
    for (Index group = 0; group < a.scale_rows; ++group) {
      std::byte* const into = target.*plane + group * a.scale_group_stride;
      const std::byte* const scales = source.*plane + group * b.scale_group_stride;
      if (whole) {
        std::memcpy(into, scales, block_tokens * scale_bytes);
      } else {
        copy_cells<scale_bytes>(into, a.scale_token_stride, scales, b.scale_token_stride,
                                tokens.size());
      }
    }
  }
}

/// The codes of `Tokens` tokens of a block, from `first` on.
template <int Tokens>
void copy_codes(const BlockOf& to, const BlockOf& from, Index first) {
  const Geometry& a = to.store.geometry();
  const Geometry& b = from.store.geometry();
  const Index size = a.packing.cell_bytes();
  const Index together = groups_abut(a) && groups_abut(b) ? a.groups : 1;
  for (Index group = 0; group < a.groups; group += together) {
    std::byte* const target = to.planes.codes + token_offset(a, first) + group * a.group_stride;
    const auto* const source = from.planes.codes + token_offset(b, first) + group * b.group_stride;
    if (size == 1) copy_squares<1, Tokens>(a, target, b, source, together * a.columns);
    if (size == 2) copy_squares<2, Tokens>(a, target, b, source, together * a.columns);
    if (size == 4) copy_squares<4, Tokens>(a, target, b, source, together * a.columns);
  }
}

/// The fast way from a whole `Tiled` block, as a prompt file has them, to the commonest orders.
inline bool untile(const BlockOf& to, const BlockOf& from) {
  const Geometry& plain = to.store.geometry();
  return from.store.geometry().arrangement == Arrangement::tiled &&
         plain.arrangement == Arrangement::dim_innermost && groups_abut(plain) &&
         kernels().untile(from.store.geometry(), from.planes.codes, to.planes.codes,
                          plain.token_stride);
}

/// Whether those tokens of a block are the same contiguous bytes in both stores.
inline bool is_plain_copy(const BlockOf& to, const BlockOf& from, Index tokens) {
  const Geometry& geometry = to.store.geometry();
  if (geometry.packing.needs_widening()) return true;  // its tokens cannot be taken apart
  // Unused cells stay as they are: in a cache and in a file, zero.
  const bool padded = geometry.quads == Quads::columns && geometry.head_columns() % 4 != 0;
  return tokens >= block_tokens && !padded && geometry.arrangement == Arrangement::tiled &&
         from.store.geometry().arrangement == Arrangement::tiled;
}

/// Copies a block's first `tokens`, up to 16. The two stores must be of the same side.
inline void copy_block(const BlockOf& to, const BlockOf& from, Index tokens) {
  if (const Geometry& tiled = to.store.geometry(); is_plain_copy(to, from, tokens)) {
    const Index bytes = tiled_code_bytes(tiled) + block_scale_bytes(tiled);
    std::memcpy(to.planes.codes, from.planes.codes, to_size(bytes));
    return;
  }
  const Index end = lesser(tokens, block_tokens);
  Index token = end == block_tokens && untile(to, from) ? end : 0;
  for (; token + 4 <= end; token += 4) copy_codes<4>(to, from, token);
  for (; token < end; ++token) copy_codes<1>(to, from, token);
  copy_scales(to, from, {0, end});
}

}  // namespace kvattn::detail::inline KVATTN_ABI
