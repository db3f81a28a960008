// One thread's buffers, within a plan's workspace.
#pragma once

#include <kvattn/attention/problem.hpp>
#include <kvattn/attention/tile_bias.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// There is room for the widest band, so that a growing sequence does not come to allocate.
struct Scratch {
  Index bytes = 0;
  Panel queries;        // those of a split, by KV head
  Index prepared_size;  // of each KV head's prepared queries
  float* states;        // three `Softmax`: for a band, a split and a segment
  std::byte** starts;   // of a split's rows, in the queries or the outputs
  float* inverses;      // of their sums of weights
  BiasRow* biases[2];   // for this tile and the next
  float* copies;        // for `TileReader::read`
  std::byte* clean;     // for a `Guard`

  /// Without `memory`, it only counts its bytes.
  Scratch(const Problem& problem, std::byte* memory) {
    const auto take = [&]<class T>(T*& buffer, Index count) {
      buffer = memory == nullptr ? nullptr : reinterpret_cast<T*>(memory + bytes);
      bytes += round_up(count * Index{sizeof(T)}, cache_line);
    };
    const Index band = problem.schedule.most_heads();
    const Index rows = band * problem.schedule.most_rows();
    const Index key_dim = problem.keys.body.dim();
    const Index value_dim = problem.values.body.dim();
    queries.stride = padded_dim(key_dim);
    prepared_size = problem.keys.body.usual().prepared_size(problem.schedule.most_rows());
    take(queries.rows, rows * queries.stride);
    take(queries.prepared, band * prepared_size);
    take(queries.scores, rows * tile_tokens);
    take(starts, rows);
    take(inverses, rows + most_lanes);
    take(states, 3 * rows * Softmax::row_floats(value_dim));
    for (BiasRow*& each : biases) take(each, problem.has_bias ? rows : 0);
    take(copies, tile_tokens * greater(key_dim, value_dim));
    take(clean, problem.values.body.store().guard == nullptr ? 0 : guard_bytes(value_dim));
  }

  /// The queries of a band's head `i`, if each has so many `rows`.
  Panel panel(Index i, Index rows) const {
    return {queries.rows + i * rows * queries.stride, queries.stride, queries.scores,
            queries.prepared + i * prepared_size};
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
