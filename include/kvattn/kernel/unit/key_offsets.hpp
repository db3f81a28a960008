// Adds the offsets of integer keys to their scores, in float32. Within the cells, a large bias
// would use up the 16 bits of two terms.
//
//   by token:    scores[r][t] += sum over groups of offset[group][t] * (sum of queries[r] there)
//   by channel:  scores[r][t] += sum over d of offset[d] * queries[r][d]
//
// A packer that leaves the offsets apart has put them in the tile's `scales`.
#pragma once

#include <kvattn/kernel/matrix/unpack.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

template <Coding C>
class KeyOffsets {
 public:
  /// At the end of each packed query: the sum of each group.
  static Index query_bytes(const Geometry& keys) {
    return C == Coding::by_token ? round_up(keys.groups * Index{sizeof(float)}, cache_line) : 0;
  }

  KVATTN_KERNEL static void pack_queries(const Geometry& keys, const Panel& panel) {
    for (Index r = 0; C == Coding::by_token && r < panel.rows; ++r) {
      for (Index group = 0; group < keys.groups; ++group) {
        const float* const own = panel.data + r * panel.stride + group * keys.group;
        Floats sum = simd::zero();
        for (Index d = 0; d < keys.group; d += lanes) {
          sum += simd::keep_first(simd::load_floats(own + d), lesser(keys.group - d, lanes),
                                  simd::zero());
        }
        sums_of(keys, panel, r)[group] = simd::reduce(sum, simd::add_floats);
      }
    }
  }

  KVATTN_KERNEL KVATTN_NOINLINE static void add(const Geometry& geometry, const float* offsets,
                                                const Panel& given) {
    const Geometry keys = geometry;  // copies, which the stores below cannot alias
    const Panel panel = given;
    for (Index r = 0; r < panel.rows; ++r) {
      float* const scores = panel.scores + r * tile_tokens;
      Floats sums[vectors];
      unroll<vectors>([&](int v)
                          KVATTN_LAMBDA { sums[v] = simd::load_floats(scores + v * lanes); });
      if constexpr (C == Coding::by_token) {
        add_groups(sums, sums_of(keys, panel, r), offsets, keys.groups);
      } else {
        add_channels(sums, panel.data + r * panel.stride, offsets, keys.dim);
      }
      unroll<vectors>([&](int v)
                          KVATTN_LAMBDA { simd::store_floats(scores + v * lanes, sums[v]); });
    }
  }

 private:
  static constexpr int vectors = tile_tokens / lanes;

  KVATTN_STEP static float* sums_of(const Geometry& keys, const Panel& panel, Index r) {
    return reinterpret_cast<float*>(panel.packed + (r + 1) * panel.packed_stride -
                                    query_bytes(keys));
  }

  KVATTN_STEP static void add_groups(Floats (&sums)[vectors], const float* factors,
                                     const float* offsets, Index groups) {
    for (Index group = 0; group < groups; ++group, offsets += tile_tokens) {
      const Floats by = simd::splat(factors[group]);
      unroll<vectors>([&](int v) KVATTN_LAMBDA {
        sums[v] = simd::fma(by, simd::load_floats(offsets + v * lanes), sums[v]);
      });
    }
  }

  KVATTN_STEP static void add_channels(Floats (&sums)[vectors], const float* query,
                                       const float* offsets, Index dim) {
    Floats terms = simd::zero();
    for (Index d = 0; d < dim; d += lanes) {
      terms = simd::fma(simd::load_floats(query + d), simd::load_floats(offsets + d), terms);
    }
    const Floats total = simd::splat(simd::reduce(terms, simd::add_floats));
    unroll<vectors>([&](int v) KVATTN_LAMBDA { sums[v] += total; });
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
