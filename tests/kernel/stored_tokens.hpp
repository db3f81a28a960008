// Random tokens in a store of any format and layout, and tiles of them as kernels are given those.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "support/subjects.hpp"

namespace kvattn::tests::tiles {

using detail::block_tokens;
using detail::Geometry;
using detail::Planes;
using detail::Side;
using detail::tile_blocks;
using detail::tile_tokens;

inline float uniform(Random& random, float least, float most) {
  return least + (most - least) * static_cast<float>(random.between(0, 1 << 24)) * 0x1p-24F;
}

/// Three tiles' worth, from -1 to 1. Tokens differ in their range and so do dims, so that no scale
/// or offset can stand in for another.
inline Tensor uneven_tokens(Index dim) {
  Random random(to_size(dim));
  Tensor tokens(3 * tile_tokens, 1, dim);
  for (Index t = 0; t < tokens.tokens; ++t) {
    const float reach = uniform(random, 0.4F, 0.8F);
    const float bias = uniform(random, -0.2F, 0.2F);
    for (Index d = 0; d < dim; ++d) {
      const float gain = 1 - 0.1F * static_cast<float>(d % 5);
      tokens.at(t, 0, d) = gain * (bias + uniform(random, -reach, reach));
    }
  }
  return tokens;
}

/// They are in the second of two heads. All other memory is zero.
class StoredTokens {
 public:
  StoredTokens(const StoreChoice& choice, Side side, Tensor tokens)
      : side_(side),
        placed_(choice.spec(), side, 1, tokens.tokens, 2, tokens.dim),
        bytes_(to_size(placed_.bytes() + 64)),  // a vector may reach too far
        view_(placed_.view_at(bytes_.data())),
        decoded_(std::move(tokens)) {
    for (Index first = 0; first < decoded_.tokens; first += tile_tokens) recode_tile(first);
  }
  StoredTokens(const StoredTokens&) = delete;
  StoredTokens& operator=(const StoredTokens&) = delete;

  Side side() const { return side_; }
  const detail::StoreView& view() const { return view_; }
  const Geometry& geometry() const { return view_.geometry(); }
  const Tensor& decoded() const { return decoded_; }
  Planes token(Index position) const { return token_at(view_, 0, position, 1); }
  /// Whether the tokens of a tile have their scales in common.
  bool shares_scales() const { return side_ == Side::keys && view_.info->stripe() > 1; }

  /// Makes a token NaN, if it has floats or scales of its own.
  void spoil(Index position) const {
    const Geometry& head = geometry();
    const Planes at = token(position);
    for (Index d = 0; head.packing.scale_planes == 0 && d < head.dim; ++d) {
      std::memset(at.codes + d * head.column_stride, 0xff, to_size(head.packing.cell_bytes()));
    }
    for (Index group = 0; !shares_scales() && group < head.groups; ++group) {
      for (const detail::Plane plane : detail::scale_planes(head.packing)) {
        std::memset(at.*plane + group * head.scale_group_stride, 0xff, detail::scale_bytes);
      }
    }
  }

 private:
  /// Encodes its tokens, and replaces them with what they decode to.
  void recode_tile(Index first) {
    const Planes blocks[] = {token(first), token(first + 16), token(first + 32), token(first + 48)};
    detail::Row rows[tile_tokens];
    for (Index t = 0; t < tile_tokens; ++t) {
      rows[t] = detail::float_row(decoded_.row(first + t, 0).data());
      if (view_.info->stripe() == 1) view_.kernels->encode(geometry(), {rows[t], token(first + t)});
    }
    if (view_.info->stripe() > 1) view_.kernels->encode_tile(geometry(), rows, blocks, false);
    for (Index t = 0; t < tile_tokens; ++t) view_.kernels->decode(geometry(), blocks, t, rows[t]);
  }

  Side side_;
  detail::PlacedStore placed_;
  std::vector<std::byte> bytes_;
  detail::StoreView view_;
  Tensor decoded_;
};

/// Some of a store's tokens, and the blocks and offsets that lead to them.
struct PickedTile {
  detail::TokenOffsets offsets = {};
  Planes blocks[tile_blocks] = {};
  std::vector<Index> positions;
  bool is_listed;

  /// Single tokens from all over the store; or else blocks, in any order that the format allows.
  PickedTile(const StoredTokens& store, bool listed) : is_listed(listed) {
    const Index piece = listed ? 1 : std::max(block_tokens, store.view().info->stripe());
    std::vector<Index> pieces(to_size(store.decoded().tokens / piece));
    std::iota(pieces.begin(), pieces.end(), 0);
    std::shuffle(pieces.begin(), pieces.end(), std::minstd_rand(pieces.size()));
    for (Index t = 0; t < tile_tokens; ++t) {
      positions.push_back(pieces[to_size(t / piece)] * piece + t % piece);
    }
    const auto scales_of = [&](Index t, Index block) {
      const Index own = positions[to_size(t)];
      const Index tile = detail::round_down(own, tile_tokens);
      return store.token(store.shares_scales() ? tile + block * block_tokens : own);
    };
    for (Index b = 0; b < tile_blocks; ++b) {
      const Index first = listed ? 0 : b * block_tokens;
      blocks[b] = scales_of(first, b);
      blocks[b].codes = store.token(detail::round_down(positions[to_size(first)], 16)).codes;
    }
    for (Index t = 0; t < tile_tokens; ++t) {
      offsets.codes[t] = store.token(positions[to_size(t)]).codes - blocks[0].codes;
      offsets.scales[t] = scales_of(t, 0).scales - blocks[0].scales;
    }
  }

  Index tokens() const { return std::ssize(positions); }

  /// Leaves NaN in the place of the last token. A list repeats the one before it.
  void drop_last(const StoredTokens& store) {
    store.spoil(positions.back());
    positions.pop_back();
    for (Index t = tokens(); is_listed && t > 0 && t < tile_tokens; ++t) {
      offsets.codes[t] = offsets.codes[t - 1];
      offsets.scales[t] = offsets.scales[t - 1];
    }
  }
};

}  // namespace kvattn::tests::tiles
