// The kernels that prepare a tile or some rows for others, against scalar formulas.
#include "kernel/rotation.hpp"
#include "support/guarded.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests::loading {
namespace {

using detail::Geometry;
using detail::padded_dim;
using detail::Planes;
using detail::Side;
using detail::tile_blocks;
using detail::tile_tokens;
using detail::TileKernel;

std::vector<std::byte> random_bytes(Index count) {
  Random random(to_size(count));
  std::vector<std::byte> bytes(to_size(count));
  for (std::byte& x : bytes) x = static_cast<std::byte>(random.between(0, 255));
  return bytes;
}

const TileKernel& direct_kernel(const StoreChoice& choice, Side side) {
  constexpr int tiled = static_cast<int>(detail::Arrangement::tiled);
  return *choice.spec().kernels->tiles[static_cast<int>(side)][tiled].direct;
}

/// For tokens whose scales lie before and after those of the first block.
void check_gathering(const Geometry& geometry, Index tokens) {
  std::vector<std::byte> memory = random_bytes(2048);
  const Planes start{memory.data(), &memory[512], &memory[1536]};
  Planes blocks[tile_blocks];
  for (Index b = 0; b < tile_blocks; ++b) blocks[b] = detail::moved(start, b, 0);
  Random random(to_size(tokens));
  detail::TokenOffsets offsets{};
  for (Index& offset : offsets.scales) offset = 2 * random.between(-200, 200);
  const Guarded scratch(geometry.packing.scale_planes * geometry.groups * tile_tokens * 2);
  detail::kernels().gather_scales(geometry, {tokens, blocks, &offsets, nullptr}, blocks,
                                  scratch.data());
  for (Index t = 0; t < tile_tokens; ++t) {
    const Index own = t < detail::round_up(tokens, 16) ? t : t % 16;
    const Planes& block = blocks[t / 16];
    ASSERT_EQ(block.codes, start.codes + own / 16);
    for (const detail::Plane plane : detail::scale_planes(geometry.packing)) {
      for (Index group = 0; group < geometry.groups; ++group) {
        const Index from = offsets.scales[own] + group * geometry.scale_group_stride;
        ASSERT_EQ(std::memcmp(block.*plane + 2 * (16 * group + t % 16), start.*plane + from, 2), 0)
            << "token " << t << " of " << tokens << ", group " << group;
      }
    }
  }
}

TEST(LoadKernels, GatherScalesFromAnywhere) {
  for (const Index tokens : {1, 16, 17, 40, 64}) {
    check_gathering({.packing = {8, 1}, .groups = 1, .scale_group_stride = 32}, tokens);
    check_gathering({.packing = {8, 1}, .groups = 3, .scale_group_stride = 32}, tokens);
    check_gathering({.packing = {4, 2}, .groups = 5, .scale_group_stride = 2}, tokens);
  }
}

void check_rotation(const TileKernel& kernel, Side side, Index dim) {
  const Index plain = padded_dim(dim);
  Tensor given = Random(1).tensor(3, 1, 2 * plain + 16);
  for (Index r = 0; r < 3; ++r) std::fill_n(&given.at(r, 0, plain + dim), plain - dim, 0.0F);
  Tensor rows = given;
  kernel.rotate(dim, {2, rows.data.data(), rows.dim});
  const Index m = dim / (dim & -dim);
  const double tolerance = 2e-6 * std::sqrt(static_cast<double>(dim * m));  // of a typical result
  for (Index i = 0; i < 2 * dim; ++i) {
    const Index r = i / dim;
    const Index d = i % dim;
    double expected = side == Side::keys ? 0 : given.at(r, 0, plain + d);
    for (Index j = 0; j < dim; ++j) {
      expected += side == Side::keys ? rotated(dim, d, j) * given.at(r, 0, plain + j)
                                     : rotated(dim, j, d) * given.at(r, 0, j);
    }
    ASSERT_NEAR(rows.at(r, 0, d), expected, tolerance) << "dim " << d << " of " << dim;
    ASSERT_EQ(rows.at(r, 0, plain + d), given.at(r, 0, plain + d));
  }
  for (Index d = dim; side == Side::keys && d % detail::kernels().lanes != 0; ++d) {
    ASSERT_EQ(rows.at(1, 0, d), 0) << "a query must be zero to the end of its last vector";
  }
  ASSERT_EQ(rows.slice(2, 1).data, given.slice(2, 1).data);
}

TEST(LoadKernels, RotateQueriesAndOutputs) {
  for (const StoreChoice& choice : compact_stores) {
    for (const Side side : {Side::keys, Side::values}) {
      for (const Index dim : {2, 10, 12, 40, 80, 96, 128}) {
        check_rotation(direct_kernel(choice, side), side, dim);
      }
    }
  }
}

/// The cells of a block of 3-bit codes, as three_bits.hpp states them.
std::vector<std::byte> widened(const std::byte* stored, Index quarter) {
  std::vector<std::byte> cells(to_size(4 * quarter));
  for (Index i = 0; i < 3 * quarter; ++i) {
    cells[to_size(i)] = stored[i] & std::byte{0x77};
    cells[to_size(3 * quarter + i % quarter)] |= (stored[i] & std::byte{0x88}) >> (3 - i / quarter);
  }
  return cells;
}

void check_widening(Side side, Index dim) {
  const StoreChoice choice{Compact3::format};
  const TileKernel& kernel = direct_kernel(choice, side);
  const detail::PlacedStore placed(choice.spec(), side, 1, tile_tokens, 1, dim);
  std::vector<std::byte> memory = random_bytes(placed.bytes() + 64);
  const detail::StoreView view = placed.view_at(memory.data());
  Planes blocks[tile_blocks];
  for (Index b = 0; b < tile_blocks; ++b) blocks[b] = view.block_at(0, 3 - b, 0);
  const Guarded scratch(kernel.packed_tile_bytes(view.geometry()));
  kernel.pack_tile(view.geometry(), {tile_tokens, blocks, nullptr, nullptr}, blocks,
                   scratch.data());
  for (Index b = 0; b < tile_blocks; ++b) {
    const Planes stored = view.block_at(0, 3 - b, 0);
    const auto cells = widened(stored.codes, detail::tiled_code_bytes(view.geometry()) / 3);
    EXPECT_EQ(std::memcmp(blocks[b].codes, cells.data(), cells.size()), 0) << dim << " dims";
    EXPECT_EQ(blocks[b].scales, stored.scales);
    EXPECT_EQ(blocks[b].offsets, stored.offsets);
  }
}

TEST(LoadKernels, WidenThreeBitCodes) {
  for (const Index dim : {2, 10, 24, 40, 96, 128, 200}) {
    check_widening(Side::keys, dim);
    check_widening(Side::values, dim);
  }
}

}  // namespace
}  // namespace kvattn::tests::loading
