// Joins a store's way of packing a tile and a type of products into one matrix kernel.
#pragma once

#include <kvattn/kernel/load/three_bits.hpp>
#include <kvattn/kernel/matrix/byte_keys.hpp>
#include <kvattn/kernel/matrix/byte_values.hpp>
#include <kvattn/kernel/matrix/word_keys.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

// A packer's `pack` fills a `PackedTile` for some products, and may use so many `spare_bytes`.

template <Side S, class Products>
void round_tile(const PackedTile& tile) {
  if constexpr (std::is_same_v<Products, MatrixBytes>) {
    S == Side::keys ? ByteKeys::round(tile) : ByteValues::round(tile);
  } else if constexpr (Products::depth > 1) {
    S == Side::keys ? Products::round_keys(tile) : Products::round_values(tile);
  }
}

struct Packer {
  static constexpr bool keeps_codes = false;
  static constexpr bool leaves_offsets = false;  // to unit/key_offsets.hpp
  static Index spare_bytes(const Geometry&) { return 0; }
};

template <class F, Side S, bool Along, class Products>
struct FloatPacker : Packer {
  static void pack(const Geometry& geometry, const Tile& tile, const PackedTile& to, std::byte*) {
    if constexpr (std::is_same_v<Products, MatrixBFloats> && std::is_same_v<F, BF16Traits> &&
                  (S == Side::keys || !Along)) {
      if (tile.tokens == tile_tokens && within_block(geometry.dim) == 0) {
        return pack_bfloat_pairs<S, Along>(geometry, tile, to);
      }
    }
    if constexpr (std::is_same_v<Products, MatrixWords> && std::is_same_v<F, F16Traits> &&
                  S == Side::keys) {
      if (WordKeys::takes(geometry)) {
        if constexpr (Along) return WordKeys::pack_along(tile, to);
        if constexpr (!Along) return WordKeys::pack_across(geometry, tile, to);
      }
    }
    unpack_floats<F, S, Along>(geometry, tile, to);
    round_tile<S, Products>(to);
  }
};

/// With `Widens`, the store has 3-bit codes, and F is their widened format.
template <class F, Side S, class Loader, class Products, bool Widens>
struct CodePacker : Packer {
  static constexpr bool keeps_codes = S == Side::keys && std::is_same_v<Products, MatrixWords>;
  static constexpr bool leaves_offsets = S == Side::keys && F::has_offsets && requires {
    Products::takes_offsets_apart;
  };
  static constexpr Coding coding = F::coding;

  static Index spare_bytes(const Geometry& geometry) {
    return Widens ? widened_tile_bytes(geometry) : 0;
  }

  static void pack(const Geometry& geometry, Tile tile, const PackedTile& to, std::byte* spare) {
    Planes widened[tile_blocks];
    if constexpr (Widens) {
      widen_tile(geometry, tile, widened, spare);
      tile.blocks = widened;
    }
    if constexpr (S == Side::values) {
      unpack_value_codes<F, Loader>(geometry, tile, to);
    } else if constexpr (F::coding == Coding::by_channel) {
      unpack_channel_codes<F, Loader, leaves_offsets>(geometry, tile, to);
    } else {
      unpack_key_codes<F, Loader, leaves_offsets>(geometry, tile, to);
    }
    if constexpr (!keeps_codes) round_tile<S, Products>(to);
  }
};

/// A packer, as a kernel's descriptor has it.
template <class With>
struct PackedTiles {
  static Index bytes(const Geometry& geometry) {
    return PackedTile::bytes(geometry.dim) + With::spare_bytes(geometry);
  }

  static void pack(const Geometry& geometry, const Tile& tile, Planes* to, std::byte* scratch) {
    const Planes planes{scratch, scratch + PackedTile::cell_bytes(geometry.dim), scratch};
    With::pack(geometry, tile, at(geometry, tile.tokens, planes),
               scratch + PackedTile::bytes(geometry.dim));
    to[0] = planes;
  }

  static PackedTile at(const Geometry& geometry, Index tokens = 0, const Planes& planes = {}) {
    return {geometry.dim, With::keeps_codes ? geometry.group : 0, tokens,
            reinterpret_cast<float*>(planes.codes), reinterpret_cast<float*>(planes.scales)};
  }
};

/// A job's queries and outputs stay in the second-level cache.
inline constexpr Index matrix_job_floats = 147456;
inline constexpr Index least_matrix_rows = 64;

template <Side S, class Products, class With, Index LeastRows = least_matrix_rows>
class MatrixKernel {
 public:
  static constexpr TileKernel describe() {
    TileKernel kernel{.product = Products::name,
                      .shape = {.panel_rows = matrix_panel_rows,
                                .job_panels = 48,
                                .job_floats = matrix_job_floats,
                                .least_rows = LeastRows},
                      .panels = panels,
                      .pack_tile = Tiles::pack,
                      .packed_tile_bytes = Tiles::bytes};
    if constexpr (keys && in_bytes) {
      kernel.fits = ByteKeys::fits;
      kernel.packed_query_bytes = ByteKeys::query_bytes<VectorBytes>;
      kernel.pack_queries = ByteKeys::pack_queries<VectorBytes>;
    } else if constexpr (keys && std::is_same_v<Products, MatrixWords>) {
      kernel.packed_query_bytes = [](const Geometry& geometry) {
        return Products::query_bytes(Tiles::at(geometry));
      };
      kernel.pack_queries = [](const Geometry& geometry, const Panel& panel) {
        Products::round_queries(Tiles::at(geometry), panel);
      };
    } else if constexpr (keys && Products::depth > 1) {
      kernel.packed_query_bytes = Products::query_bytes;
      kernel.pack_queries = Products::pack_queries;
    }
    return kernel;
  }

 private:
  static constexpr bool keys = S == Side::keys;
  static constexpr bool in_bytes = std::is_same_v<Products, MatrixBytes>;
  using Tiles = PackedTiles<With>;

  static void multiply(const Geometry& geometry, const Tile& tile, const Panel& panel) {
    const PackedTile packed = Tiles::at(geometry, tile.tokens, tile.blocks[0]);
    if constexpr (in_bytes && keys) {
      ByteKeys::multiply<VectorBytes>(packed, panel, *tile.ahead);
    } else if constexpr (in_bytes) {
      ByteValues::multiply(packed, panel, *tile.ahead);
    } else {
      using Product = std::conditional_t<keys, MatrixScore<Products>, MatrixAccumulate<Products>>;
      Product::multiply(packed, panel, *tile.ahead);
    }
  }
  static constexpr PanelKernel panels[] = {{INT64_MAX, multiply}};
};

}  // namespace kvattn::detail::inline KVATTN_ABI
