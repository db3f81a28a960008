// Selected keys against a short cache, and a draft tree against a plain chunk.
#include <kvattn/attention/attend.hpp>

#include <fmt/format.h>

#include <numeric>
#include <random>

#include "common/machine.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// Both sides are cold: each call selects other keys, or takes another short cache.
void selection_against_short_cache(benchmark::State& state, const Setup& setup, Index block,
                                   int threads) {
  constexpr Index selected = 2048;
  const Workload& workload = setup.workload;
  const Inputs inputs(workload);
  const AnyDenseCache whole = filled_cache(setup, inputs, workload.tokens);
  std::vector<AnyDenseCache> layers;
  do {
    layers.push_back(filled_cache(setup, inputs, selected));
  } while (std::ssize(layers) * layers[0].bytes() < cold_bytes());
  std::vector<std::int32_t> entries(detail::to_size(workload.tokens / block));
  std::iota(entries.begin(), entries.end(), 0);
  std::minstd_rand random(entries.size());
  const Options options = inputs.options(workload.query_heads);
  Tensor outputs(1, workload.query_heads, workload.shape.value_dim);
  Samples sparse;
  Samples plain;
  for ([[maybe_unused]] auto round : state) {
    std::shuffle(entries.begin(), entries.end(), random);
    const Index count = selected / block;
    sparse.take(/*cold=*/true, [&] {
      for (Index i = 0; i < std::ssize(layers); ++i) {
        const std::span own(&entries[detail::to_size(i * count) % entries.size()],
                            detail::to_size(count));
        attend(whole, {{.selection = {own, count, block}}}, inputs.queries(), outputs, options,
               OpenMP{threads});
      }
    });
    plain.take(/*cold=*/true, [&] {
      for (const AnyDenseCache& layer : layers) {
        attend(layer, 0, inputs.queries(), outputs, options, OpenMP{threads});
      }
    });
    state.SetIterationTime(sparse.last() / static_cast<double>(layers.size()));
  }
  state.counters["over_short_cache"] = sparse.over(plain);
}

/// A binary tree, of which `keep` keeps the path to the last node.
void tree_against_chunk(benchmark::State& state, const Setup& setup, int threads) {
  const Workload& workload = setup.workload;
  const Inputs inputs(workload);
  AnyDenseCache cache = filled_cache(setup, inputs, workload.tokens);
  const Index first = workload.tokens - workload.queries;
  std::vector<Index> parents;
  for (Index i = 0; i < workload.queries; ++i) parents.push_back((i + 1) / 2 - 1);
  std::vector<Index> path;
  for (Index i = workload.queries - 1; i >= 0; i = parents[detail::to_size(i)]) {
    path.insert(path.begin(), first + i);
  }
  const Request request{.queries = workload.queries, .parents = parents};
  Tensor outputs = inputs.queries();
  Samples tree;
  Samples chunk;
  Samples keep;
  for ([[maybe_unused]] auto round : state) {
    fill_sequence(cache, inputs, workload.tokens);
    chunk.take(true, [&] { attend(cache, 0, inputs.queries(), outputs, OpenMP{threads}); });
    tree.take(true, [&] { attend(cache, {request}, inputs.queries(), outputs, OpenMP{threads}); });
    keep.take(true, [&] { cache.keep(0, first, path); });
    state.SetIterationTime(tree.last());
  }
  state.counters["over_chunk"] = tree.over(chunk);
  state.counters["keep_over_chunk"] = keep.over(chunk);
}

}  // namespace

void register_sparse_benchmarks(int threads) {
  for (const Precision precision : {Precision::f16, Precision::u8}) {
    const auto add_selection = [&](Workload workload, Index block) {
      workload.tokens = 131072;
      const Setup setup{workload, precision,
                        workload.latent ? Order<0, 2, 1, 3>::layout : Tiled::layout};
      add_benchmark(fmt::format("selection/{}/{}", workload.name, block), setup,
                    [=](benchmark::State& state) {
                      selection_against_short_cache(state, setup, block, threads);
                    });
    };
    Setup llama3{find_workload("llama3-8b"), precision};
    for (const Index block : {16, 1}) add_selection(llama3.workload, block);
    for (const Index heads : {128, 16}) {
      add_selection({.name = fmt::format("mla{}", heads),
                     .query_heads = heads,
                     .shape = {1, 576, 512},
                     .latent = true},
                    1);
    }
    llama3.workload.tokens = 8192;
    llama3.workload.queries = 32;
    add_benchmark("tree/llama3-8b", llama3,
                  [=](benchmark::State& state) { tree_against_chunk(state, llama3, threads); });
  }
}

}  // namespace kvattn::bench
