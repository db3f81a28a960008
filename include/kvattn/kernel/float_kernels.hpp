// Score and mix on float cells.
//
// Both multiply a few rows by a tile, and there are two ways to do it. If the tile's adjacent cells
// belong to different results, each lane sums its own: that is `across`. If they belong to one
// result, the lanes share a sum and are folded at the end: that is `along`.
#pragma once

#include <kvattn/kernel/products.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

template <Precision P>
class FloatKernels {
 public:
  using Across = FastestProducts<P>;

  /// For `score_across`, if its products take rounded factors.
  static void round_queries(const Geometry& geometry, const Panel& panel, Index rows) {
    for (Index r = 0; r < rows; ++r) Across::round(panel.rows + r * panel.stride, geometry.dim);
  }

  // A trailing `count`, where there is one, is the number of cells in a partial vector.

  /// For token-innermost keys.
  template <int R>
  KVATTN_KERNEL static void score_across(const Geometry& geometry, const Tile& tile,
                                         const Panel& panel) {
    const float* const queries = panel.rows;
    float* const scores = panel.scores;
    const Index row_stride = panel.stride;
    constexpr int per_block = block_tokens / lanes;
    const Index stride = geometry.column_stride;
    const Index dim = geometry.dim;
    const Index readable =
        geometry.whole_blocks ? round_up(tile.tokens, block_tokens) : tile.tokens;
    cover_with_panels<panel_width(R), 2>(readable, [&]<int N>(Constant<N>, Index token,
                                                              auto... count) KVATTN_LAMBDA {
      const std::byte* cells[N];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA {
        cells[n] = tile.blocks[block_of(token) + to_size(n / per_block)].codes +
                   within_block(token) * Cells::size + n % per_block * vector_bytes;
      });
      // One row has too few sums to hide a multiply-add's latency, so its dims take two by turns.
      constexpr int turns = R == 1 ? 2 : 1;
      constexpr Index together = turns * depth;
      Sums<R, N, Across> sums[turns];
      const auto add = [&](int turn, Index i, Index next) KVATTN_LAMBDA {
        sums[turn].add([&](int r)
                           KVATTN_LAMBDA { return simd::splat(queries[r * row_stride + i]); },
                       [&](int n) KVATTN_LAMBDA {
                         return Across::load(cells[n] + i * depth * stride, next, count...);
                       });
      };
      if (dim >= together) {
        for_steps<together * N * vector_bytes>(tile, dim / together, [&](Index i) KVATTN_LAMBDA {
          for_cells<1, turns>([&](int, int turn)
                                  KVATTN_LAMBDA { add(turn, i * turns + turn, stride); });
        });
      }
      // A last dim that has no partner is read twice, and once meets a zero.
      for (Index d = round_down(dim, together); d < dim; d += depth) {
        add(0, d / depth, d + 1 < dim ? stride : 0);
      }
      for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA {
        simd::store(scores + r * tile_tokens + token + n * lanes,
                    turns == 1 ? sums[0].at[r][n] : sums[0].at[r][n] + sums[turns - 1].at[r][n]);
      });
    });
  }

  /// For dim-innermost values.
  template <int R>
  KVATTN_KERNEL static void mix_across(const Geometry& geometry, const Tile& tile,
                                       const Panel& panel) {
    float* const weights = panel.scores;
    float* const outputs = panel.rows;
    const Index row_stride = panel.stride;
    const Index stride = geometry.token_stride;
    const Index tokens = tile.tokens;
    for (Index r = 0; r < R; ++r) Across::round(weights + r * tile_tokens, tokens);
    constexpr int most = R == 1 ? lesser(8, tile_tokens / lanes) : panel_width(R);
    cover_with_panels<most, 2>(geometry.dim, [&]<int N>(Constant<N>, Index dim,
                                                        auto... count) KVATTN_LAMBDA {
      Sums<R, N, Across> sums;
      for (Index first = 0; first < tokens; first += block_tokens) {
        const std::byte* const start = tile.blocks[block_of(first)].codes + dim * Cells::size;
        const Index present = lesser(block_tokens, tokens - first);
        const auto step = [&](Index i) KVATTN_LAMBDA {
          const Index next = i * depth + 1 < present ? stride : 0;  // as for a last dim
          sums.add(
              [&](int r) KVATTN_LAMBDA {
                return simd::splat(weights[r * tile_tokens + first / depth + i]);
              },
              [&](int n) KVATTN_LAMBDA {
                return Across::load(start + i * depth * stride + n * vector_bytes, next, count...);
              });
        };
        for_steps<depth * N * vector_bytes>(tile, ceil_div(present, depth), step);
      }
      for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA {
        add_to(outputs + r * row_stride + dim + n * lanes, sums.at[r][n]);
      });
    });
  }

  /// For dim-innermost keys.
  template <int R>
  KVATTN_KERNEL static void score_along(const Geometry& geometry, const Tile& tile,
                                        const Panel& panel) {
    const float* const queries = panel.rows;
    float* const scores = panel.scores;
    const Index row_stride = panel.stride;
    constexpr int count = panel_width(R);
    Index step = 0;
    for (Index token = 0; token < tile.tokens; token += count) {
      const Index first = within_block(token);
      Index lines[count];
      find_lines(lines, first, first + tile.tokens - token, geometry.token_stride);
      Sums<R, count> sums;
      const std::byte* const start = tile.blocks[block_of(token)].codes;
      for (Index d = 0; d < geometry.dim; d += block_tokens) {
        keep_pace<count * block_tokens * Cells::size>(tile, step++);
        add_along(sums, start + d * Cells::size, lines, geometry.dim - d, queries + d, row_stride);
      }
      sums.fold([&](int r, int n, float total)
                    KVATTN_LAMBDA { scores[r * tile_tokens + token + n] = total; });
    }
  }

  /// For token-innermost values.
  template <int R>
  KVATTN_KERNEL static void mix_along(const Geometry& geometry, const Tile& tile,
                                      const Panel& panel) {
    const float* const weights = panel.scores;
    float* const outputs = panel.rows;
    const Index row_stride = panel.stride;
    constexpr int count = panel_width(R);
    Index step = 0;
    for (Index dim = 0; dim < geometry.dim; dim += count) {
      Index lines[count];
      find_lines(lines, dim, geometry.dim, geometry.column_stride);
      Sums<R, count> sums;
      for (Index first = 0; first < tile.tokens; first += block_tokens) {
        keep_pace<count * block_tokens * Cells::size>(tile, step++);
        add_along(sums, tile.blocks[block_of(first)].codes, lines, tile.tokens - first,
                  weights + first, tile_tokens);
      }
      sums.fold([&](int r, int n, float total)
                    KVATTN_LAMBDA { outputs[r * row_stride + dim + n] += total; });
    }
  }

 private:
  using Cells = FloatCells<P>;
  static constexpr Index vector_bytes = lanes * Cells::size;
  static constexpr Index depth = Across::depth;

  template <int R, int N, class Products = FloatProducts<P>>
  struct Sums {
    Floats at[R][N];

    KVATTN_STEP Sums() {
      for_cells<R, N>([&](int r, int n) KVATTN_LAMBDA { at[r][n] = simd::zero(); });
    }

    /// Adds factor(r) * cells(n) to every sum.
    template <class Factor, class Load>
    KVATTN_STEP void add(Factor factor, Load load) {
      Floats cells[N];
      for_cells<1, N>([&](int, int n) KVATTN_LAMBDA { cells[n] = load(n); });
      for_cells<R, 1>([&](int r, int) KVATTN_LAMBDA {
        Floats by = factor(r);
        for_cells<1, N>([&](int, int n)
                            KVATTN_LAMBDA { at[r][n] = Products::add(by, cells[n], at[r][n]); });
      });
    }

    /// Calls `use(r, n, total)` with the total of each sum's lanes.
    template <class Use>
    KVATTN_STEP void fold(Use use) const {
      KVATTN_UNROLL
      for (int first = 0; first < R * N; first += 4) {
        const auto sum = [&](int i) KVATTN_LAMBDA {
          return simd::as_ints(at[(first + i) / N % R][(first + i) % N]);
        };
        float totals[lanes];
        simd::store(totals, simd::as_floats(
                                simd::fold({sum(0), sum(1), sum(2), sum(3)}, simd::add_floats)));
        for_cells<1, 4>([&](int, int i) KVATTN_LAMBDA {
          if (first + i < R * N) use((first + i) / N, (first + i) % N, totals[i]);
        });
      }
    }
  };

  /// Adds the products of up to 16 adjacent cells of each of N lines with as many of each row.
  template <int R, int N>
  KVATTN_STEP static void add_along(Sums<R, N>& sums, const std::byte* start,
                                    const Index (&lines)[N], Index count, const float* rows,
                                    Index row_stride) {
    const auto step = [&](Index i, auto... n) KVATTN_LAMBDA {
      sums.add([&](int r) KVATTN_LAMBDA { return simd::load_floats(rows + r * row_stride + i); },
               [&](int line) KVATTN_LAMBDA {
                 return Cells::load(start + lines[line] + i * Cells::size, n...);
               });
    };
    if (count >= block_tokens) [[likely]] {
      for_cells<1, block_tokens / lanes>([&](int, int v) KVATTN_LAMBDA { step(v * lanes); });
    } else {
      for (Index i = 0; i < count; i += lanes) step(i, lesser(count - i, lanes));
    }
  }

  /// Offsets of the N lines from `first`. Those beyond `end` repeat the last, and go unused.
  template <int N>
  KVATTN_STEP static void find_lines(Index (&lines)[N], Index first, Index end, Index stride) {
    for_cells<1, N>([&](int, int n)
                        KVATTN_LAMBDA { lines[n] = lesser(first + n, end - 1) * stride; });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
