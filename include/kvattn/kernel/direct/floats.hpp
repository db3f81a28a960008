// Scores and accumulates float cells.
//
//   scores[r][t]   = sum over d of queries[r][d] * key[t][d]        queries, outputs: [R][D]
//   outputs[r][d] += sum over t of weights[r][t] * value[t][d]      scores, weights:  [R][64]
//
// There are two ways to do either. If adjacent cells belong to different results, a vector lies
// *across* the sums, and each lane keeps its own. If they belong to one result, a vector lies
// *along* the sum, and its lanes are added up at the end.
#pragma once

#include <kvattn/kernel/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Panels have six rows, unless that would leave one or two by themselves. With eight in a job,
/// reading a tile costs little beside the arithmetic, and their queries and sums still stay near.
template <class Kernel, class Products>
inline constexpr TileKernel float_kernel = {.product = Products::name,
                                            .shape = {.panel_rows = 6, .job_panels = 8},
                                            .panels = panels_of<Kernel, 1, 2, 3, 4, 4, 6, 4, 4, 6>};

/// A lone row takes so many vectors at a time, on both sides, which spares it an eighth of its
/// time.
inline constexpr int lone_row_vectors = 8;

/// The sums of R rows by N vectors, across which cells lie. Eight sums hide the latency of a
/// multiply-add. With fewer vectors, a lone row adds to several chains by turns, which gains a
/// short sequence a tenth or more.
template <class Products, int R, int N>
class AcrossSums {
 public:
  static constexpr int chains = R == 1 ? (N >= 8 ? 1 : N >= 4 ? 2 : 4) : 1;
  static constexpr Index depth = Products::depth;

  /// Adds `count` indices of the summed axis, for which `Bytes` are read in all N vectors. Index i
  /// meets `factors[i / depth]` of each row, and vector n of `load(i, partner, n)`. A last index
  /// that has no partner is its own, and there meets a zero.
  template <Index Bytes, class Load>
  KVATTN_STEP void add(PrefetchQueue& ahead, Index count, const float* factors, Index stride,
                       Load load) {
    constexpr int steps = chains * repeats;
    constexpr Index together = steps * depth;
    const auto add_one = [&](int chain, Index step, Index partner) KVATTN_LAMBDA {
      const auto cells = [&](int n) KVATTN_LAMBDA {
        return load(step * depth, step * depth + partner, n);
      };
      if constexpr (R > 1) {
        sums_.add_splat(factors + step, stride, cells);
      } else {  // it needs no registers for the cells
        const Floats by = simd::splat(factors[step]);
        Floats(&sums)[N] = sums_.at[chain];
        unroll<N>([&](int n) KVATTN_LAMBDA { sums[n] = Products::add(by, cells(n), sums[n]); });
      }
    };
    const auto add_together = [&](Index i) KVATTN_LAMBDA {
      unroll<steps>([&](int k) KVATTN_LAMBDA { add_one(k % chains, i * steps + k, depth - 1); });
    };
    if constexpr (repeats > 1) {
      read_at_pace<together * Bytes, false>(ahead, floor_div(count, together), add_together);
    } else {
      read_at_pace<together * Bytes>(ahead, floor_div(count, together), add_together);
    }
    for (Index i = round_down(count, together); together > 1 && i < count; i += depth) {
      add_one(0, i / depth, i + 1 < count ? depth - 1 : 0);
    }
  }

  KVATTN_STEP Floats total(int r, int n) const {
    Floats sum = sums_.at[r][n];
    unroll<chains - 1>([&](int k) KVATTN_LAMBDA { sum += sums_.at[k + 1][n]; });
    return sum;
  }

 private:
  /// With more rows, several steps at once would run out of registers.
  static constexpr int repeats = simd::has_short_steps && R > 1 && R <= 4 ? 4 : 1;

  FloatSums<Products, R * chains, N> sums_;
};

template <class Unit, int R, int N>
class UnitAcrossSums;  // in unit/direct.hpp

/// Those, or else on a matrix `Unit`, which a lone row would half fill.
template <class Unit, class Products, int R, int N>
using AcrossSumsOn = std::conditional_t<std::is_void_v<Unit> || R == 1, AcrossSums<Products, R, N>,
                                        UnitAcrossSums<Unit, R, N>>;

// Below, a trailing `count` is the number of cells in a partial vector.

/// For token-innermost keys. `Tiled` has them so, with a stride that a lone row gains by knowing.
template <class F, bool IsTiled, class Unit = void>
struct ScoreAcross {
  using Products = FastestProducts<F>;
  static constexpr Index size = FloatCells<F>::size;
  static constexpr bool packs = Products::depth > 1;

  static constexpr TileKernel describe() {
    TileKernel kernel = float_kernel<ScoreAcross, Products>;
    if constexpr (packs) {
      kernel.packed_query_bytes = Products::query_bytes;
      kernel.pack_queries = Products::pack_queries;
    }
    return kernel;
  }

  template <int R>
  static constexpr auto multiply =
      ScoreAcross<F, IsTiled && R == 1, std::conditional_t<R == 1, void, Unit>>::template score<R>;

  template <int R>
  KVATTN_KERNEL static void score(const Geometry& keys, const Tile& tile, const Panel& panel) {
    KVATTN_ASSERT(panel.rows == R && (!IsTiled || keys.whole_blocks));
    constexpr int per_block = block_tokens / lanes;
    const float* const queries = packs ? reinterpret_cast<float*>(panel.packed) : panel.data;
    const Index row_stride = packs ? panel.packed_stride / Index{sizeof(float)} : panel.stride;
    const Index stride = IsTiled ? block_tokens * size : keys.column_stride;
    const auto score_vectors = [&]<int N>(Constant<N>, Index token, auto... count) KVATTN_LAMBDA {
      const std::byte* cells[N];
      unroll<N>([&](int n) KVATTN_LAMBDA {
        cells[n] = tile.blocks[block_of(token) + to_size(n / per_block)].codes +
                   ((N < per_block ? within_block(token) : 0) + n % per_block * lanes) * size;
      });
      AcrossSumsOn<Unit, Products, R, N> sums;
      sums.template add<N * lanes * size>(
          *tile.ahead, keys.dim, queries, row_stride,
          [&](Index d, Index partner, int n) KVATTN_LAMBDA {
            return Products::load(cells[n] + d * stride, cells[n] + partner * stride, count...);
          });
      float* const scores = panel.scores + token;
      unroll<R, N>([&](int r, int n) KVATTN_LAMBDA {
        simd::store_floats(scores + r * tile_tokens + n * lanes, sums.total(r, n));
      });
    };
    if constexpr (IsTiled) {
      for_each_vector<lesser(lone_row_vectors, tile_tokens / lanes), 4>(tile.tokens, score_vectors);
    } else {
      const Index readable = keys.whole_blocks ? round_up(tile.tokens, block_tokens) : tile.tokens;
      for_all_vectors<panel_width(R), 2>(readable, score_vectors);
    }
  }
};

/// For dim-innermost values, as `Tiled` has them.
template <class F, class Unit = void>
struct AccumulateAcross {
  using Products = FastestProducts<F>;
  static constexpr Index size = FloatCells<F>::size;

  static constexpr TileKernel describe() { return float_kernel<AccumulateAcross, Products>; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& values, const Tile& tile, const Panel& panel) {
    KVATTN_ASSERT(panel.rows == R && values.column_stride == size);
    if constexpr (Products::depth > 1) Products::pack_weights(panel.scores, R, tile.tokens);
    const auto accumulate = [&]<int N>(Constant<N>, Index dim, auto... count) KVATTN_LAMBDA {
      const std::byte* const start = tile.blocks[0].codes + dim * size;
      const Index* const offsets = tile.offsets->codes;
      AcrossSumsOn<Unit, Products, R, N> sums;
      sums.template add<N * lanes * size>(
          *tile.ahead, tile.tokens, panel.scores, tile_tokens,
          [&](Index t, Index partner, int n) KVATTN_LAMBDA {
            const Index at = n * lanes * size;
            return Products::load(start + offsets[t] + at, start + offsets[partner] + at, count...);
          });
      float* const outputs = panel.data + dim;
      const Index row_stride = panel.stride;
      unroll<R, N>([&](int r, int n) KVATTN_LAMBDA {
        add_to(outputs + r * row_stride + n * lanes, sums.total(r, n));
      });
    };
    for_all_vectors<R == 1 ? lone_row_vectors : panel_width(R), 2>(values.dim, accumulate);
  }
};

/// Dot products of R rows with N results, each of which has its cells adjacent.
template <class F, int R, int N = panel_width(R)>
struct AlongSums : FloatSums<FloatProducts<F>, R, N> {
  static constexpr Index step_bytes = N * block_tokens * FloatCells<F>::size;
  Index starts[N];

  /// For the first N of some `results`, which start `start_of(result)` bytes on. Any beyond the
  /// last repeat it, and go unused.
  template <class StartOf>
  KVATTN_STEP AlongSums(Range results, StartOf start_of) {
    unroll<N>([&](int n) KVATTN_LAMBDA {
      starts[n] = start_of(lesser(results.first + n, results.end - 1));
    });
  }

  /// Adds the products of `count` cells, but at most 16, with as many factors of each row.
  KVATTN_STEP void add_cells(const std::byte* cells, Index count, const float* rows, Index stride) {
    const auto step = [&](Index i, auto... rest) KVATTN_LAMBDA {
      this->add([&](int r) KVATTN_LAMBDA { return simd::load_floats(rows + r * stride + i); },
                [&](int n) KVATTN_LAMBDA {
                  return load_cells(F{}, cells + starts[n] + i * FloatCells<F>::size, rest...);
                });
    };
    if (count >= block_tokens) [[likely]] {
      unroll<block_tokens / lanes>([&](int v) KVATTN_LAMBDA { step(v * lanes); });
    } else {
      for (Index i = 0; i < count; i += lanes) step(i, lesser(count - i, lanes));
    }
  }
};

/// For dim-innermost keys.
template <class F>
struct ScoreAlong {
  static constexpr TileKernel describe() { return float_kernel<ScoreAlong, FloatProducts<F>>; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& keys, const Tile& tile, const Panel& given) {
    const Panel panel = given;  // a copy, which the stores below cannot alias
    for (Index token = 0, step = 0; token < tile.tokens; token += panel_width(R)) {
      AlongSums<F, R> sums({token, tile.tokens},
                           [&](Index t) KVATTN_LAMBDA { return tile.offsets->codes[t]; });
      const std::byte* const start = tile.blocks[0].codes;
      for (Index d = 0; d < keys.dim; d += block_tokens) {
        keep_pace<AlongSums<F, R>::step_bytes>(*tile.ahead, step++);
        sums.add_cells(start + d * FloatCells<F>::size, keys.dim - d, panel.data + d, panel.stride);
      }
      sums.reduce([&](int r, int n, float total)
                      KVATTN_LAMBDA { panel.scores[r * tile_tokens + token + n] = total; });
    }
  }
};

/// For token-innermost values.
template <class F>
struct AccumulateAlong {
  static constexpr TileKernel describe() { return float_kernel<AccumulateAlong, FloatProducts<F>>; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& values, const Tile& tile, const Panel& given) {
    const Panel panel = given;
    for (Index dim = 0, step = 0; dim < values.dim; dim += panel_width(R)) {
      AlongSums<F, R> sums({dim, values.dim},
                           [&](Index d) KVATTN_LAMBDA { return d * values.column_stride; });
      for (Index t = 0; t < tile.tokens; t += block_tokens) {
        keep_pace<AlongSums<F, R>::step_bytes>(*tile.ahead, step++);
        sums.add_cells(tile.blocks[block_of(t)].codes, tile.tokens - t, panel.scores + t,
                       tile_tokens);
      }
      sums.reduce([&](int r, int n, float total)
                      KVATTN_LAMBDA { panel.data[r * panel.stride + dim + n] += total; });
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
