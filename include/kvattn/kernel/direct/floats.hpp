// Scores and accumulates float cells.
//
//   scores[r][t]   = sum over d of queries[r][d] * key[t][d]        queries, outputs: [R][D]
//   outputs[r][d] += sum over t of weights[r][t] * value[t][d]      scores, weights:  [R][64]
//
// There are two ways to do either. If adjacent cells belong to different results, a vector lies
// *across* the sums, and each lane keeps its own. If they belong to one result, a vector lies
// *along* the sum, and its lanes are added up at the end.
#pragma once

#include <kvattn/kernel/direct/lone_row.hpp>
#include <kvattn/kernel/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Panels have six rows, unless that would leave one or two by themselves. With 48 rows in a job,
/// reading a tile costs little beside the arithmetic, and their queries and sums still stay near.
template <class Kernel, class Products>
inline constexpr TileKernels float_entry = {
    Products::name, panels_of<Kernel, 1, 2, 3, 4, 4, 6, 4, 4, 6>, /*job_rows=*/48};

// Below, a trailing `count` is the number of cells in a partial vector.

/// For token-innermost keys, as `Tiled` has them.
template <class F>
struct ScoreAcross {
  using Products = FastestProducts<F>;
  static constexpr Index depth = Products::depth;
  static constexpr Index size = FloatCells<F>::size;

  static constexpr TileKernels entry() {
    TileKernels kernels = float_entry<ScoreAcross, Products>;
    if constexpr (depth > 1) {
      kernels.prepared_bytes = [](const Geometry& keys) { return 4 * padded_dim(keys.dim); };
      kernels.prepare = [](const Geometry& keys, const Panel& panel, Index rows) {
        auto* const packed = reinterpret_cast<float*>(panel.prepared);
        Products::pack(panel.rows, packed, panel.stride, rows, keys.dim);
      };
    }
    return kernels;
  }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& keys, const Tile& tile, const Panel& panel) {
    const float* const queries = depth > 1 ? reinterpret_cast<float*>(panel.prepared) : panel.rows;
    const Index row_stride = panel.stride;
    float* const scores = panel.scores;
    constexpr int per_block = block_tokens / lanes;
    const Index stride = keys.column_stride;
    const Index dim = keys.dim;
    const Index readable = keys.whole_blocks ? round_up(tile.tokens, block_tokens) : tile.tokens;
    for_all_vectors<panel_width(R), 2>(readable, [&]<int N>(Constant<N>, Index token,
                                                            auto... count) KVATTN_LAMBDA {
      const std::byte* cells[N];
      unroll<N>([&](int n) KVATTN_LAMBDA {
        cells[n] = tile.blocks[block_of(token) + to_size(n / per_block)].codes +
                   (within_block(token) + n % per_block * lanes) * size;
      });
      constexpr int chains = R == 1 ? LoneRow::score_chains : 1;
      constexpr Index together = chains * depth;
      FloatSums<Products, R, N> sums[chains];
      const auto add = [&](int chain, Index i, Index next) KVATTN_LAMBDA {
        sums[chain].add_splat(queries + i, row_stride, [&](int n) KVATTN_LAMBDA {
          return Products::load(cells[n] + i * depth * stride, next, count...);
        });
      };
      if (dim >= together) {
        for_steps<together * N * lanes * size>(tile, dim / together, [&](Index i) KVATTN_LAMBDA {
          unroll<chains>([&](int chain) KVATTN_LAMBDA { add(chain, i * chains + chain, stride); });
        });
      }
      // A last dim that has no partner is read twice, and once meets a zero.
      for (Index d = round_down(dim, together); d < dim; d += depth) {
        add(0, d / depth, d + 1 < dim ? stride : 0);
      }
      unroll<R, N>([&](int r, int n) KVATTN_LAMBDA {
        if (chains > 1) sums[0].at[r][n] += sums[chains - 1].at[r][n];
        simd::store_floats(scores + r * tile_tokens + token + n * lanes, sums[0].at[r][n]);
      });
    });
  }
};

/// For dim-innermost values, as `Tiled` has them.
template <class F>
struct AccumulateAcross {
  using Products = FastestProducts<F>;
  static constexpr Index depth = Products::depth;
  static constexpr Index size = FloatCells<F>::size;

  static constexpr TileKernels entry() { return float_entry<AccumulateAcross, Products>; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& values, const Tile& tile, const Panel& panel) {
    float* const weights = panel.scores;
    float* const outputs = panel.rows;
    const Index row_stride = panel.stride;
    const Index stride = values.token_stride;
    const Index tokens = tile.tokens;
    if constexpr (depth > 1) Products::pack(weights, weights, tile_tokens, R, tokens);
    constexpr int width = R == 1 ? LoneRow::value_vectors : panel_width(R);
    for_all_vectors<width, 2>(values.dim, [&]<int N>(Constant<N>, Index dim,
                                                     auto... count) KVATTN_LAMBDA {
      FloatSums<Products, R, N> sums;
      for (Index first = 0; first < tokens; first += block_tokens) {
        const std::byte* const start = tile.blocks[block_of(first)].codes + dim * size;
        const Index present = lesser(block_tokens, tokens - first);
        const auto step = [&](Index i) KVATTN_LAMBDA {
          const Index next = i * depth + 1 < present ? stride : 0;  // an odd last token, as above
          sums.add_splat(weights + first / depth + i, tile_tokens, [&](int n) KVATTN_LAMBDA {
            return Products::load(start + i * depth * stride + n * lanes * size, next, count...);
          });
        };
        for_steps<depth * N * lanes * size>(tile, ceil_div(present, depth), step);
      }
      unroll<R, N>([&](int r, int n) KVATTN_LAMBDA {
        add_to(outputs + r * row_stride + dim + n * lanes, sums.at[r][n]);
      });
    });
  }
};

/// Dot products of R rows with N results, each of which has its cells adjacent.
template <class F, int R, int N = panel_width(R)>
struct AlongSums : FloatSums<FloatProducts<F>, R, N> {
  static constexpr Index step_bytes = N * block_tokens * FloatCells<F>::size;
  Index starts[N];

  /// For the first N of some `results`, which are `stride` bytes apart. Any beyond the last repeat
  /// it, and go unused.
  KVATTN_STEP AlongSums(Range results, Index stride) {
    unroll<N>([&](int n) KVATTN_LAMBDA {
      starts[n] = lesser(results.first + n, results.end - 1) * stride;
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
  static constexpr TileKernels entry() { return float_entry<ScoreAlong, FloatProducts<F>>; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& keys, const Tile& tile, const Panel& given) {
    const Panel panel = given;  // a copy, which the stores below cannot alias
    for (Index token = 0, step = 0; token < tile.tokens; token += panel_width(R)) {
      const Index first = within_block(token);
      AlongSums<F, R> sums({first, first + tile.tokens - token}, keys.token_stride);
      const std::byte* const start = tile.blocks[block_of(token)].codes;
      for (Index d = 0; d < keys.dim; d += block_tokens) {
        keep_pace<AlongSums<F, R>::step_bytes>(tile, step++);
        sums.add_cells(start + d * FloatCells<F>::size, keys.dim - d, panel.rows + d, panel.stride);
      }
      sums.reduce([&](int r, int n, float total)
                      KVATTN_LAMBDA { panel.scores[r * tile_tokens + token + n] = total; });
    }
  }
};

/// For token-innermost values.
template <class F>
struct AccumulateAlong {
  static constexpr TileKernels entry() { return float_entry<AccumulateAlong, FloatProducts<F>>; }

  template <int R>
  KVATTN_KERNEL static void multiply(const Geometry& values, const Tile& tile, const Panel& given) {
    const Panel panel = given;
    for (Index dim = 0, step = 0; dim < values.dim; dim += panel_width(R)) {
      AlongSums<F, R> sums({dim, values.dim}, values.column_stride);
      for (Index t = 0; t < tile.tokens; t += block_tokens) {
        keep_pace<AlongSums<F, R>::step_bytes>(tile, step++);
        sums.add_cells(tile.blocks[block_of(t)].codes, tile.tokens - t, panel.scores + t,
                       tile_tokens);
      }
      sums.reduce([&](int r, int n, float total)
                      KVATTN_LAMBDA { panel.rows[r * panel.stride + dim + n] += total; });
    }
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
