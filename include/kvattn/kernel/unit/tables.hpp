// Picks the kernels that take the place of a side's own, where the matrix unit works.
#pragma once

#include <kvattn/kernel/described.hpp>
#include <kvattn/kernel/direct/by_channel.hpp>
#include <kvattn/kernel/direct/integer_accumulate.hpp>
#include <kvattn/kernel/matrix/kernel.hpp>
#include <kvattn/kernel/unit/bfloats.hpp>
#include <kvattn/kernel/unit/check.hpp>
#include <kvattn/kernel/unit/direct.hpp>
#include <kvattn/kernel/unit/key_offsets.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// As `MatrixKernel`. `Packer<Products>` packs a tile as for the vectors.
template <Side S, class Products, template <class> class Packer>
class UnitKernel {
 public:
  static constexpr TileKernel describe() {
    TileKernel kernel{.product = Products::name,
                      .shape = {.panel_rows = MatrixUnit::rows,
                                .job_panels = MatrixUnit::job_rows / MatrixUnit::rows,
                                .job_floats = matrix_job_floats,
                                .least_rows = least_matrix_rows},
                      .panels = panels,
                      .pack_tile = pack_tile,
                      .packed_tile_bytes = Tiles::bytes,
                      .thread = unit_set_up()};
    if constexpr (in_bytes) {
      kernel.fits = ByteKeys::fits;
      kernel.packed_query_bytes = ByteKeys::query_bytes<UnitBytes>;
      kernel.pack_queries = ByteKeys::pack_queries<UnitBytes>;
    } else if constexpr (With::leaves_offsets) {
      kernel.packed_query_bytes = [](const Geometry& geometry) {
        return BFloats::query_bytes(geometry) + KeyOffsets<With::coding>::query_bytes(geometry);
      };
      kernel.pack_queries = [](const Geometry& geometry, const Panel& panel) {
        BFloats::pack_queries(geometry, panel);
        KeyOffsets<With::coding>::pack_queries(geometry, panel);
      };
    } else if constexpr (keys) {
      kernel.packed_query_bytes = BFloats::query_bytes;
      kernel.pack_queries = BFloats::pack_queries;
    }
    return kernel;
  }

 private:
  static constexpr bool keys = S == Side::keys;
  static constexpr bool in_bytes = std::is_same_v<Products, MatrixBytes>;
  static_assert(keys || !in_bytes);
  using BFloats = UnitBFloats<std::is_same_v<Products, MatrixTwoBFloats> ? 2 : 1>;
  using With = Packer<Products>;
  using Tiles = PackedTiles<With>;

  static void pack_tile(const Geometry& geometry, const Tile& tile, Planes* to,
                        std::byte* scratch) {
    Tiles::pack(geometry, tile, to, scratch);
    const PackedTile packed = Tiles::at(geometry, tile.tokens, to[0]);
    if constexpr (in_bytes) {
      arrange_cells(packed.cells, packed_key_stride, packed.dim / 4, tile_tokens);
    } else {
      BFloats::template arrange<S>(packed);
    }
  }

  static void multiply(const Geometry& geometry, const Tile& tile, const Panel& panel) {
    const PackedTile packed = Tiles::at(geometry, tile.tokens, tile.blocks[0]);
    if constexpr (in_bytes) {
      ByteKeys::multiply<UnitBytes>(packed, panel, *tile.ahead);
    } else {
      (keys ? BFloats::score : BFloats::accumulate)(packed, panel, *tile.ahead);
    }
    if constexpr (With::leaves_offsets) {
      KeyOffsets<With::coding>::add(geometry, packed.scales, panel);
    }
  }
  static constexpr PanelKernel panels[] = {{INT64_MAX, multiply}};
};

/// Sets the kernels for `relaxed`. Keys get two bf16 terms, as one has too few bits for biased
/// keys. Only keys gain by int8: for values, its scales cost the vectors more than one term costs
/// the unit.
template <Side S, template <class> class Packer, bool TakesBytes = true>
constexpr SideKernels relax_on_unit(SideKernels kernels) {
  using Fine = std::conditional_t<S == Side::keys, MatrixTwoBFloats, MatrixBFloats>;
  kernels.relaxed = &described<UnitKernel<S, Fine, Packer>>;
  kernels.coarse_matrix = nullptr;
  if constexpr (S == Side::keys && TakesBytes) {
    kernels.coarse_matrix = &described<UnitKernel<S, MatrixBytes, Packer>>;
  }
  return kernels;
}

/// Takes the vectors' `kernels` for a store of floats.
template <class F, Side S, Arrangement A, class Unit = MatrixUnit>
struct FloatsOnUnit {
  static constexpr bool along = is_summed_along(S, A);
  template <class Products>
  using Packer = FloatPacker<F, S, along, Products>;

  static constexpr SideKernels pick(SideKernels kernels) {
    if constexpr (std::is_same_v<F, BF16Traits>) {
      kernels.matrix = kernels.relaxed = &described<UnitKernel<S, MatrixBFloats, Packer>>;
      kernels.coarse_matrix = nullptr;
      if constexpr (Unit::is_in_vectors && !along && S == Side::keys) {
        kernels.direct = &described<ScoreAcross<F, A == Arrangement::tiled, Unit>>;
      } else if constexpr (Unit::is_in_vectors && !along) {
        kernels.direct = kernels.listed = &described<AccumulateAcross<F, Unit>>;
      }
      return kernels;
    } else {
      return relax_on_unit<S, Packer>(kernels);
    }
  }
};

/// The same for a store of codes. Two terms beat the direct kernels on a unit that is much
/// faster than the vectors. On any other they do so only where those must reorder the codes for
/// each panel, and nothing beats the byte products of 4-bit keys.
template <class Stored, Side S, Arrangement A, class Unit = MatrixUnit>
struct CodesOnUnit {
  static constexpr bool keys = S == Side::keys;
  static constexpr bool is_compact = Stored::coding == Coding::compact;
  using Widened = std::conditional_t<keys, ByChannelTraits<U4Traits>, U4Traits>;
  using F = std::conditional_t<is_compact, Widened, Stored>;
  using Loader = QuadLoader<S, A>;
  template <class Products>
  using Packer = CodePacker<F, S, Loader, Products, Stored::packing.needs_widening()>;

  static constexpr const TileKernel* direct() {
    using Accumulate = IntegerAccumulate<F, Loader, /*InBytes=*/false, Unit>;
    if constexpr (!keys) {
      return &described<std::conditional_t<is_compact, Rotated<Stored, S, Accumulate>, Accumulate>>;
    } else if constexpr (F::coding == Coding::by_channel) {
      return &described<ChannelScore<F, Loader, Unit>>;
    } else {
      return &described<IntegerScore<F, Loader, Unit>>;
    }
  }

  static constexpr SideKernels pick(SideKernels kernels) {
    if constexpr (!Unit::is_in_vectors) {
      kernels.matrix = &described<UnitKernel<S, MatrixTwoBFloats, Packer>>;
      // As on the vectors, 4-bit keys are not rounded again.
      return relax_on_unit<S, Packer, /*TakesBytes=*/F::per_cell == 1>(kernels);
    } else if constexpr (keys && F::per_cell == 2) {
      return kernels;
    } else {
      kernels.direct = direct();
      if (F::coding == Coding::by_token && A == Arrangement::dim_innermost) {
        kernels.listed = direct();
      }
      if constexpr (!Loader::is_tiled) {
        kernels.matrix = &described<UnitKernel<S, MatrixTwoBFloats, Packer>>;
      }
      return relax_on_unit<S, Packer>(kernels);
    }
  }
};

/// For `SideKernels::on_unit`, given the function that picks the vectors' kernels.
template <class F, Side S, Arrangement A, SideKernels (*OnVectors)()>
inline constexpr SideKernels unit_table = std::conditional_t<
    F::coding == Coding::floats, FloatsOnUnit<F, S, A>, CodesOnUnit<F, S, A>>::pick(OnVectors());

}  // namespace kvattn::detail::inline KVATTN_ABI
