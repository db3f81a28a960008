// A sparse layer of DeepSeek-V3.2's shape: its indexer, and attention over the keys that it
// chooses, against attention over all.
#include <kvattn/indexer/select_keys.hpp>
#include <kvattn/testing/inputs.hpp>

#include <fmt/format.h>

#include "common/read_limit.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// Each side starts cold.
void sparse_against_dense(benchmark::State& state, const Setup& setup, Index index_heads,
                          int threads) {
  constexpr Index index_dim = 128;
  constexpr Index count = 2048;
  const Workload& workload = setup.workload;
  const Inputs inputs(workload);
  const AnyDenseCache cache = filled_cache(setup, inputs, workload.tokens);
  AnyDenseCache index =
      make_dense_cache({.key_cache_precision = setup.precision, .no_values = true}, {1, index_dim},
                       {1, workload.tokens});
  detail::Random random(1);
  index.append(0, random.tensor(workload.tokens, 1, index_dim));
  const Tensor index_queries = random.tensor(workload.queries, index_heads, index_dim);
  const Tensor head_weights = random.tensor(workload.queries, index_heads, 1);
  std::vector<std::int32_t> entries(detail::to_size(workload.queries * count));
  const Options options = inputs.options(workload.query_heads);
  Tensor outputs(workload.queries, workload.query_heads, workload.shape.value_dim);
  const OpenMP team{threads};
  ReadLimit evictor(0, /*cold=*/true, threads);
  Samples indexer;
  Samples sparse;
  Samples both;
  Samples dense;
  for ([[maybe_unused]] auto round : state) {
    Request request{.queries = workload.queries};
    const auto run = [&] { attend(cache, {request}, inputs.queries(), outputs, options, team); };
    evictor.finish_round(0);
    dense.take(/*cold=*/true, run);
    evictor.finish_round(0);
    indexer.take(/*cold=*/true, [&] {
      request.selection =
          select_keys(index, 0, index_queries, head_weights.data, {entries, count}, {}, team);
    });
    sparse.take(/*cold=*/true, run);
    both.add(indexer.last() + sparse.last());
    state.SetIterationTime(both.last());
  }
  state.counters["indexer_us"] = indexer.median() * 1e6;
  state.counters["attention_us"] = sparse.median() * 1e6;
  state.counters["dense_over_both"] = dense.over(both);
}

}  // namespace

void register_indexer_benchmarks(int threads) {
  for (const Precision precision : {Precision::f16, Precision::u8}) {
    for (const Index index_heads : {32, 64}) {
      for (const Index queries : {1, 64}) {
        Workload workload{
            .name = "mla64", .query_heads = 64, .shape = {1, 576, 512}, .latent = true};
        workload.tokens = 32768;
        workload.queries = queries;
        const Setup setup{workload, precision, Order<0, 2, 1, 3>::layout};
        add_benchmark(
            fmt::format("indexer/{}-heads/{}-queries", index_heads, queries), setup,
            [=](benchmark::State& state) {
              sparse_against_dense(state, setup, index_heads, threads);
            },
            queries == 1 ? 31 : 5);
      }
    }
  }
}

}  // namespace kvattn::bench
