// Every kernel that scores or accumulates, with its packers, against the formulas of tile.hpp.
//
// Each buffer starts as NaN, and has just the size that the kernel's descriptor states. The page
// after it faults.
#include <cmath>

#include "kernel/stored_tokens.hpp"
#include "support/guarded.hpp"

namespace kvattn::tests::tiles {
namespace {

using detail::Coding;
using detail::padded_dim;
using detail::Panel;
using detail::PanelKernel;
using detail::round_up;
using detail::SideKernels;
using detail::Tile;
using detail::TileKernel;

/// Each entry of the longest list of panels; and for AMX, parts of a panel, one, and more.
constexpr Index row_counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 32, 35};
Index most_rows() { return std::string_view(isa()) == "amx" ? 35 : 9; }
/// Later rows repeat these. The bounds below are for likely errors, which more samples would
/// exceed. No panel's rows are a multiple of it.
constexpr Index factor_rows = 11;

struct Head {
  Index dim;
  Index group;  // for the formats that have groups
};

/// Every kernel fits the first. The others have, for 4, 8 and 16 lanes: each number of vectors that
/// kernels take at once, a partial vector or quad, groups of half a vector of cells, more groups
/// than are rounded together, and groups of several slices.
constexpr Head head_sizes[] = {{32, 32}, {3, 3},   {30, 6},   {20, 4},    {44, 44},  {72, 8},
                               {80, 16}, {90, 90}, {288, 32}, {224, 224}, {251, 251}};

/// The most that each term may be off, if both of its factors are at most 1. The errors of a sum's
/// terms are independent, so n of them get the root of n times this.
double term_error(const TileKernel& kernel) {
  const std::string_view product = kernel.product;
  if (product == "f32") return 0x1p-20;  // it is added to a sum of up to 16
  if (product == "bf16" || product == "i8") return 0x1p-7;
  if (product == "bf16x2") return 0x1p-15;
  EXPECT_EQ(product, "i16");
  // A matrix kernel shares the 15 bits of a word among all the weights of a row.
  return kernel.shape.least_rows > 0 ? 0x1p-10 : 0x1p-14;
}

/// Such a query has one dim that is 16 times any other, and int8 factors must be refined for it.
bool is_spiked(Index row) { return row % factor_rows % 6 == 1; }

/// Queries from -1 to 1, or weights from 0 to 1.
Tensor random_factors(Side side, Index dim) {
  Random random(1);
  const bool keys = side == Side::keys;
  Tensor factors(factor_rows, 1, keys ? dim : tile_tokens);
  for (float& x : factors.data) x = uniform(random, keys ? -1 : 0, 1);
  for (Index r = 0; keys && r < factor_rows; ++r) {
    if (!is_spiked(r)) continue;
    for (float& x : factors.row(r, 0)) x /= 16;
    factors.at(r, 0, dim * 2 / 3) = 1;
  }
  return factors;
}

/// What an output holds before a kernel adds to it.
float earlier_output(Index row, Index d) {
  return static_cast<float>((row % factor_rows + 3 * d) % 8 + 1) / 8;
}

/// A tile, the queries or weights that meet it, and the scores or outputs that must come of that.
struct Case {
  const StoredTokens& store;
  const PickedTile& tile;
  const Tensor& factors;
  bool keys = store.side() == Side::keys;
  Index dim = store.geometry().dim;
  Index results = keys ? tile.tokens() : dim;  // in each row
  Index terms = keys ? dim : tile.tokens();    // in each of those
  std::vector<double> expected = multiply();

  std::vector<double> multiply() const {
    std::vector<double> all(to_size(factor_rows * results));
    for (Index r = 0; r < factor_rows; ++r) {
      const float* const row = factors.row(r, 0).data();
      double* const sums = &all[to_size(r * results)];
      for (Index d = 0; !keys && d < dim; ++d) sums[d] = earlier_output(r, d);
      for (Index t = 0; t < tile.tokens(); ++t) {
        const float* const token = store.decoded().row(tile.positions[to_size(t)], 0).data();
        for (Index d = 0; d < dim; ++d) sums[keys ? t : d] += double{row[keys ? d : t]} * token[d];
      }
    }
    return all;
  }
};

/// 3-bit codes all lie below the centre that integer kernels count from, and so up to twice as far
/// from it. In values that error is common to all dims, and rotating them back gathers it in one.
double code_reach(const Case& given, const TileKernel& kernel) {
  if (kernel.rotate == nullptr || !given.store.geometry().packing.needs_widening()) return 1;
  return given.keys ? 2 : std::sqrt(static_cast<double>(given.dim));
}

class Fenced {
 public:
  /// So many bytes of NaN, which end where the memory does.
  template <class T = std::byte>
  T* take(Index count) const {
    const Index bytes = count * Index{sizeof(T)};
    EXPECT_LE(bytes, room);
    return static_cast<T*>(std::memset(memory_.data() + room - bytes, 0xff, to_size(bytes)));
  }

 private:
  static constexpr Index room = 1 << 18;
  Guarded memory_{room};
};

/// Calls kernels as their descriptors ask.
class Driver {
 public:
  /// `rotate` is that of the store's direct kernel.
  void check(const Case& given, const Geometry& geometry, const TileKernel& kernel,
             decltype(TileKernel::rotate) rotate) const {
    const detail::BorrowedState borrowed(kernel.thread);
    Planes blocks[tile_blocks];
    std::copy_n(given.tile.blocks, tile_blocks, blocks);
    detail::PrefetchQueue ahead;
    const Tile tile{given.tile.tokens(), blocks, &given.tile.offsets, &ahead};
    load(given, kernel, tile, blocks);
    for (const Index rows : row_counts) {
      if (rows > most_rows() || ::testing::Test::HasFailure()) break;
      // Each size of panel meets a spiked query and others, and a queue that is empty, one that
      // runs out, and one that lasts.
      const Index first = tile.tokens % 3;
      constexpr Index steps[] = {0, 5, 1000};
      ahead.present = {0, steps[(tile.tokens / 3 + rows) % 3], 64, 256};
      const Index stride = (rotate == nullptr ? 1 : 2) * padded_dim(given.dim);
      Panel all{rows, data_.take<float>(rows * stride), stride,
                scores_.take<float>(rows * tile_tokens)};
      given.keys ? fill_queries(given, first, all) : fill_weights(given, first, all);
      if (given.keys && rotate != nullptr) rotate(given.dim, all);
      pack_queries(geometry, kernel, all);
      kernel.for_panels(all, [&](const PanelKernel& one, const Panel& panel) {
        one.multiply(geometry, tile, panel);
      });
      if (!given.keys && rotate != nullptr) rotate(given.dim, all);
      compare(given, kernel, first, all);
    }
  }

 private:
  void load(const Case& given, const TileKernel& kernel, const Tile& tile, Planes* blocks) const {
    const Geometry& geometry = given.store.geometry();
    const Index scales = geometry.packing.scale_planes * geometry.groups * tile_tokens;
    if (given.tile.is_listed && scales > 0 && !kernel.reads_scales_in_place) {
      detail::kernels().gather_scales(geometry, tile, blocks,
                                      gathered_.take(scales * detail::scale_bytes));
    }
    if (kernel.pack_tile == nullptr) return;
    kernel.pack_tile(geometry, tile, blocks, packed_tile_.take(kernel.packed_tile_bytes(geometry)));
  }

  void pack_queries(const Geometry& geometry, const TileKernel& kernel, Panel& all) const {
    if (kernel.packed_query_bytes == nullptr) return;
    all.packed_stride = kernel.packed_query_bytes(geometry);
    all.packed = packed_.take(round_up(all.rows, kernel.shape.panel_rows) * all.packed_stride);
    if (kernel.pack_queries == nullptr) return;
    kernel.for_panels(
        all, [&](const PanelKernel&, const Panel& panel) { kernel.pack_queries(geometry, panel); });
  }

  /// The part of a row that is not rotated.
  static float* plain(const Case& given, const Panel& all, Index r) {
    return all.data + (r + 1) * all.stride - padded_dim(given.dim);
  }

  static void fill_queries(const Case& given, Index first, const Panel& all) {
    for (Index r = 0; r < all.rows; ++r) {
      std::fill_n(plain(given, all, r), round_up(given.dim, detail::kernels().lanes), 0.0F);
      std::copy_n(given.factors.row((first + r) % factor_rows, 0).data(), given.dim,
                  plain(given, all, r));
    }
  }

  static void fill_weights(const Case& given, Index first, const Panel& all) {
    std::fill_n(all.data, all.rows * all.stride, 0.0F);
    for (Index r = 0; r < all.rows; ++r) {
      float* const weights = all.scores + r * tile_tokens;
      std::fill_n(weights, round_up(given.terms, block_tokens), 0.0F);
      std::copy_n(given.factors.row((first + r) % factor_rows, 0).data(), given.terms, weights);
      float* const outputs = plain(given, all, r);
      for (Index d = 0; d < given.dim; ++d) outputs[d] = earlier_output(first + r, d);
    }
  }

  static void compare(const Case& given, const TileKernel& kernel, Index first, const Panel& all) {
    const double error = term_error(kernel) * code_reach(given, kernel) *
                         std::sqrt(static_cast<double>(given.terms));
    const bool refines = given.keys && given.store.geometry().packing.per_cell() == 2 &&
                         kernel.product == std::string_view("i8") && kernel.rotate == nullptr;
    for (Index r = 0; r < all.rows; ++r) {
      const double tolerance = refines && is_spiked(first + r) ? error / 16 : error;
      const float* const got =
          given.keys ? all.scores + r * tile_tokens : all.data + r * all.stride;
      const double* const expected =
          &given.expected[to_size((first + r) % factor_rows * given.results)];
      Index i = 0;
      while (i < given.results && std::abs(got[i] - expected[i]) <= tolerance) ++i;
      if (i == given.results) continue;
      FAIL() << kernel.product << " products of " << given.tile.tokens() << " tokens: result " << i
             << " in row " << r << " of " << all.rows << " is " << got[i] << ", not within "
             << tolerance << " of " << expected[i];
    }
  }

  Fenced data_;
  Fenced scores_;
  Fenced packed_;
  Fenced gathered_;
  Fenced packed_tile_;
};

enum class Reading { whole_blocks, partial_blocks, listed };

class TileKernels : public ::testing::Test {
 protected:
  /// Every format of a coding, on each side and in each arrangement that it can have.
  void check_formats(Coding coding) const {
    for (const Head& head : head_sizes) {
      const Tensor tokens = uneven_tokens(head.dim);
      for (const detail::FormatInfo* info : detail::Formats::infos) {
        if (info->coding != coding || head.group % info->packing.per_cell() != 0) continue;
        for (const Layout& layout : std::span(typical_layouts).first(info->is_compact() ? 1 : 3)) {
          const StoreChoice choice{info->with(head.group), layout};
          check_side(choice, Side::keys, tokens);
          if (info->serves_values()) check_side(choice, Side::values, tokens);
        }
      }
    }
  }

  void check_side(const StoreChoice& choice, Side side, const Tensor& tokens) const {
    const auto arrangement = static_cast<int>(detail::direct_arrangement(choice.layout));
    check_kernels(choice.spec().kernels->tiles[static_cast<int>(side)][arrangement], choice, side,
                  tokens);
  }

  void check_kernels(const SideKernels& kernels, const StoreChoice& choice, Side side,
                     const Tensor& tokens) const {
    check_table(kernels, choice, side, tokens);
    if (kernels.on_unit == nullptr || !isa_fallback().empty()) return;
    SCOPED_TRACE("on the matrix unit");
    check_table(*kernels.on_unit, choice, side, tokens);
  }

  void check_table(const SideKernels& kernels, const StoreChoice& choice, Side side,
                   const Tensor& tokens) const {
    SCOPED_TRACE(detail::join(
        {choice.name(), side == Side::keys ? " keys" : " values", " of ", tokens.dim, " dims"}));
    ASSERT_NE(kernels.direct, nullptr);
    const StoredTokens store(choice, side, tokens);
    if (!kernels.direct->can_read(store.geometry())) {
      ASSERT_NE(tokens.dim, head_sizes[0].dim);
      return;
    }
    check_tiles(kernels, store, Reading::whole_blocks);
    if (kernels.listed != nullptr) {
      const SideKernels alone{kernels.direct, kernels.listed};
      check_tiles(kernels.listed->reads_scales_in_place ? alone : kernels, {choice, side, tokens},
                  Reading::listed);
    } else if (!choice.layout.tiled && !kernels.direct->shape.reads_whole_blocks) {
      check_tiles({kernels.direct}, {choice, side, tokens}, Reading::partial_blocks);
    }
  }

 private:
  /// It spoils the store. The first head size takes every number of tokens, and each other some.
  void check_tiles(const SideKernels& kernels, const StoredTokens& store, Reading reading) const {
    PickedTile tile(store, reading == Reading::listed);
    Geometry geometry = store.geometry();
    geometry.whole_blocks = reading != Reading::partial_blocks;
    const Tensor factors = random_factors(store.side(), geometry.dim);
    const std::pair<const char*, const TileKernel*> all[] = {
        {tile.is_listed ? "listed" : "direct", tile.is_listed ? kernels.listed : kernels.direct},
        {"matrix", kernels.matrix},
        {"relaxed", kernels.relaxed == kernels.matrix ? nullptr : kernels.relaxed}};
    for (; tile.tokens() > 0 && !HasFailure(); tile.drop_last(store)) {
      const bool is_taken =
          tile.tokens() == tile_tokens || (tile.tokens() + geometry.dim) % 29 == 0;
      if (!is_taken && geometry.dim != head_sizes[0].dim) continue;
      const Case given{store, tile, factors};
      for (const auto& [name, kernel] : all) {
        if (kernel != nullptr) driver_.check(given, geometry, *kernel, kernels.direct->rotate);
        ASSERT_FALSE(HasFailure()) << name << (tile.is_listed ? ", on a list" : ", on blocks");
      }
      check_coarse(kernels, given, geometry, tile.tokens());
    }
  }

  void check_coarse(const SideKernels& kernels, const Case& given, const Geometry& geometry,
                    Index tokens) const {
    for (const TileKernel* coarse : {kernels.coarse_direct, kernels.coarse_matrix}) {
      const bool is_direct = coarse == kernels.coarse_direct;
      if (coarse == nullptr || tokens % (is_direct ? block_tokens : tile_tokens) != 0) continue;
      if (!coarse->can_read(geometry)) continue;
      driver_.check(given, geometry, *coarse, kernels.direct->rotate);
      ASSERT_FALSE(HasFailure()) << (is_direct ? "coarse direct" : "coarse matrix");
    }
  }

  Driver driver_;
};

TEST_F(TileKernels, OfFloats) { check_formats(Coding::floats); }
TEST_F(TileKernels, ByToken) { check_formats(Coding::by_token); }
TEST_F(TileKernels, ByChannel) { check_formats(Coding::by_channel); }
TEST_F(TileKernels, OfCompactFormats) { check_formats(Coding::compact); }

TEST_F(TileKernels, OfDecodedTiles) {
  for (const Head& head : head_sizes) {
    for (const Side side : {Side::keys, Side::values}) {
      check_kernels(detail::kernels().decoded[static_cast<int>(side)],
                    {F32::format, Order<0, 2, 1, 3>::layout}, side, uneven_tokens(head.dim));
    }
  }
}

}  // namespace
}  // namespace kvattn::tests::tiles
