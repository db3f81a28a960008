// Chooses, when planning, all that differs from one job's pipeline to another's: its kernels, how
// tiles are loaded for them, and how many rows and tiles go together.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/attention/tile_reader.hpp>
#include <kvattn/simd/cpu.hpp>

#include <numeric>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Side both_sides[] = {Side::keys, Side::values};

/// An array with an element for each side.
template <class T>
struct BySide {
  T keys;
  T values;

  KVATTN_INLINE T& operator[](Side side) { return side == Side::keys ? keys : values; }
  KVATTN_INLINE const T& operator[](Side side) const { return side == Side::keys ? keys : values; }
};

/// The readers of one side. Only the body's and the coarse one may need packed queries.
struct SideReaders {
  const TileReader* body = nullptr;
  const TileReader* exact = nullptr;  // if the side has exact tokens
  /// If the body's kernel reads whole blocks, and the caller's memory may end within one.
  const TileReader* partial_block = nullptr;
  /// In int8, for the body's tiles that lie far from the queries.
  const TileReader* coarse = nullptr;
};

struct Recipe {
  BySide<SideReaders> readers;
  bool is_listed = false;               // its tiles have single tokens that lie anywhere
  bool is_matrix = false;               // some side packs each tile, for many rows
  Index panel_rows = 1;                 // rows are cut at multiples of this
  Index job_rows = INT64_MAX;           // the most in a job
  Index least_matrix_rows = INT64_MAX;  // a request with so many takes the matrix recipe
  Index pass_scores = 0;  // the most in a pass, for each head; 0 if a pass is one tile
  /// The larger of what the `KernelShape`s of its coarse readers ask for.
  Index least_coarse_rows = 0;
  Index least_coarse_keys = 0;

  /// Whether a job takes the coarse readers, for so many `rows` and `keys` before its queries.
  bool is_coarse(Index rows, Index keys) const {
    return (readers.keys.coarse != nullptr || readers.values.coarse != nullptr) &&
           rows >= least_coarse_rows && keys >= least_coarse_keys;
  }

  /// How many tiles a job scores before it weighs them. It must not depend on the other jobs, or on
  /// the threads, as it changes the last bits of a result.
  Index pass_tiles(Index rows) const {
    return greater(1, lesser(most_pass_tiles, pass_scores / tile_tokens / rows));
  }
};

/// The floats of a query or an output. With kernels in a rotated basis, it has two parts.
struct RowLayout {
  Index dim = 0;
  Index plain_start = 0;
  void (*rotate)(Index dim, const Panel&) = nullptr;

  Index floats() const { return plain_start + padded_dim(dim); }
};

/// The recipes of one call, which are made as its requests need them.
class Recipes {
 public:
  /// `floats` are those of a query and an output.
  void reset(const CacheView& view, Arithmetic arithmetic, Index floats, bool may_use_unit = true) {
    may_use_unit_ = may_use_unit;
    thread_set_up_ = nullptr;
    const bool gains = arithmetic != Arithmetic::relaxed || simd::multiplies_int16_faster();
    arithmetic_ = gains ? arithmetic : Arithmetic::fast;
    floats_ = floats;
    indexer_.reset();
    stores_.reset(4);
    readers_.reset(2 * (2 * kinds + 2));
    recipes_.reset(kinds);
    reset_side(Side::keys, view.keys);
    reset_side(Side::values, view.values);
  }

  /// For an indexer, whose jobs have whole queries of so many `heads`, and at most `most_queries`.
  /// They would not start where a matrix unit's panels do.
  void reset_for_indexer(const CacheView& view, Arithmetic arithmetic, Index heads,
                         Index most_queries) {
    reset(view, arithmetic, view.keys.dim(), /*may_use_unit=*/false);
    indexer_ = {heads, most_queries};
  }

  /// For so many `rows` that read the same tiles.
  const Recipe& choose(bool is_listed, Index rows) {
    const Recipe& direct = find(is_listed, /*is_matrix=*/false);
    return rows < direct.least_matrix_rows ? direct : find(is_listed, /*is_matrix=*/true);
  }

  std::span<const Recipe> all() const { return recipes_.span(); }
  std::span<const TileReader> readers() const { return readers_.span(); }
  const ThreadSetUp* thread_set_up() const { return thread_set_up_; }
  const StoreView& store(Side side) const { return *sides_[side].store; }
  /// Null unless the side has exact tokens.
  const TileReader* exact(Side side) const { return sides_[side].exact; }
  const RowLayout& rows(Side side) const { return sides_[side].rows; }

 private:
  using Load = TileReader::Load;
  /// A recipe is listed or not, and matrix or not.
  static constexpr Index kinds = 4;
  /// 16 KiB of scores for each head, which is half of the smallest first-level cache. The scores of
  /// a split with several heads spill into the second level.
  static constexpr Index pass_scores = 4096;

  /// What a side's recipes have in common.
  struct Common {
    const StoreView* store = nullptr;
    const SideKernels* own = nullptr;  // null if the store is decoded
    RowLayout rows = {};
    const TileReader* exact = nullptr;
    const TileReader* partial_block = nullptr;
  };

  struct IndexerJobs {
    Index heads;
    Index most_queries;
  };

  static const SideKernels& kernels_of(const StoreView& store, Side side) {
    return store.kernels
        ->tiles[static_cast<int>(side)][static_cast<int>(store.geometry().arrangement)];
  }
  static const SideKernels& decoded(Side side) { return kernels().decoded[static_cast<int>(side)]; }

  /// Asking for AMX changes the whole process, so only a recipe that would run on the unit asks.
  const SideKernels& best_of(const SideKernels& own, const Geometry& geometry,
                             bool is_matrix) const {
    const SideKernels* const unit = own.on_unit;
    if (unit == nullptr || !may_use_unit_ || !unit->direct->can_read(geometry)) return own;
    const bool differs =
        unit->direct != own.direct || (is_matrix && matrix_of(*unit) != matrix_of(own));
    return differs && kernels().unit_failure() != nullptr ? own : *unit;
  }

  const TileReader* add_reader(const StoreView& store, const TileKernel& kernel, Load load,
                               Index row_start) {
    if (kernel.thread != nullptr) thread_set_up_ = kernel.thread;
    return &readers_.add_made([&] { return TileReader(store, kernel, load, row_start); });
  }

  KVATTN_NOINLINE void reset_side(Side side, const StoreView& given) {
    const StoreView& store = stores_.add(given);
    const Geometry& geometry = store.geometry();
    Common& common = sides_[side] = {.store = &store, .rows = {geometry.dim}};
    if (store.is_absent()) return;
    const SideKernels& own = kernels_of(store, side);
    const TileKernel* const direct = own.direct;
    if (arithmetic_ != Arithmetic::exact && direct != nullptr && direct->can_read(geometry)) {
      common.own = &own;
      if (direct->rotate != nullptr) {
        common.rows = {geometry.dim, padded_dim(geometry.dim), direct->rotate};
      }
      if (direct->shape.reads_whole_blocks && !geometry.whole_blocks) {
        common.partial_block = add_reader(store, *decoded(side).direct, Load::decoding, 0);
      }
    }
    if (!store.has_exact_tokens()) return;
    // Their products are float32 with any arithmetic.
    const StoreView& exact = stores_.add(exact_store(store, nullptr));
    common.exact =
        add_reader(exact, *kernels_of(exact, side).direct, Load::in_place, common.rows.plain_start);
  }

  const Recipe& find(bool is_listed, bool is_matrix) {
    for (const Recipe& recipe : all()) {
      if (recipe.is_listed == is_listed && recipe.is_matrix == is_matrix) return recipe;
    }
    Recipe& recipe = recipes_.add({{}, is_listed, is_matrix});
    add_side(Side::keys, recipe);
    if (indexer_) {
      recipe.readers.values = recipe.readers.keys;  // so that tiles end only where the keys' do
      const auto [heads, most_queries] = *indexer_;
      recipe.panel_rows = heads;
      recipe.job_rows = greater(1, lesser(recipe.job_rows / heads, most_queries)) * heads;
      return recipe;
    }
    add_side(Side::values, recipe);
    recipe.job_rows = greater(2, recipe.job_rows / recipe.panel_rows) * recipe.panel_rows;
    // Values that are shared with the keys are best read while their tile is still near.
    if (!is_matrix && !store(Side::values).is_shared_with_keys()) recipe.pass_scores = pass_scores;
    return recipe;
  }

  const TileKernel* matrix_of(const SideKernels& own) const {
    if (indexer_ && own.ranking != nullptr && simd::multiplies_int16_faster()) return own.ranking;
    return arithmetic_ == Arithmetic::relaxed ? own.relaxed : own.matrix;
  }

  KVATTN_NOINLINE void add_side(Side side, Recipe& recipe) {
    const Common& common = sides_[side];
    const bool decodes =
        common.own == nullptr || (recipe.is_listed && common.own->listed == nullptr);
    const Geometry& geometry = common.store->geometry();
    const SideKernels& own =
        best_of(decodes ? decoded(side) : *common.own, geometry, recipe.is_matrix);
    const TileKernel* const direct = recipe.is_listed ? own.listed : own.direct;
    // No packer takes listed keys that each have the scales of their own tile.
    const TileKernel* const matrix = direct->reads_scales_in_place ? nullptr : matrix_of(own);
    const TileKernel& kernel = recipe.is_matrix && matrix != nullptr ? *matrix : *direct;

    const bool gathers = geometry.packing.scale_planes > 0 && !kernel.reads_scales_in_place &&
                         (recipe.is_listed || geometry.scale_token_stride != scale_bytes);
    Load load = gathers ? Load::gathering_scales : Load::in_place;
    if (common.store->unpacker != nullptr) load = Load::unpacking;
    if (decodes) load = Load::decoding;
    recipe.readers[side] = {
        add_reader(*common.store, kernel, load, decodes ? common.rows.plain_start : 0),
        common.exact, recipe.is_listed ? nullptr : common.partial_block};

    const TileKernel* const coarse = &kernel == matrix ? own.coarse_matrix : own.coarse_direct;
    if (arithmetic_ == Arithmetic::relaxed && !indexer_ && coarse != nullptr &&
        coarse->can_read(geometry)) {
      recipe.readers[side].coarse = add_reader(*common.store, *coarse, load, 0);
      recipe.least_coarse_rows = greater(recipe.least_coarse_rows, coarse->shape.least_coarse_rows);
      recipe.least_coarse_keys = greater(recipe.least_coarse_keys, coarse->shape.least_coarse_keys);
    }

    const KernelShape& shape = kernel.shape;
    if (recipe.panel_rows % shape.panel_rows != 0) {
      recipe.panel_rows = std::lcm(recipe.panel_rows, shape.panel_rows);
    }
    if (matrix != nullptr) {
      recipe.least_matrix_rows = lesser(recipe.least_matrix_rows, matrix->shape.least_rows);
    }
    if (recipe.is_matrix && matrix == nullptr) return;  // the other side gains more by large jobs
    recipe.job_rows = lesser(recipe.job_rows, shape.panel_rows * shape.job_panels);
    if (recipe.is_matrix) recipe.job_rows = lesser(recipe.job_rows, shape.job_floats / floats_);
  }

  Arithmetic arithmetic_ = Arithmetic::fast;
  bool may_use_unit_ = false;
  const ThreadSetUp* thread_set_up_ = nullptr;
  Index floats_ = 0;
  std::optional<IndexerJobs> indexer_;
  BySide<Common> sides_;
  // On the heap, so that what points to them stays right when a plan is moved.
  Buffer<StoreView> stores_;
  Buffer<TileReader> readers_;
  Buffer<Recipe> recipes_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
