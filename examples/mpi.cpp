// Shards one sequence's tokens over MPI ranks. Each attends to its own, and the first merges them.
//
//   mpiexec -n 3 example-mpi
#include <kvattn/kvattn.hpp>

#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

using namespace kvattn;

namespace {

constexpr Index tokens = 5000;
constexpr Index heads = 2;
constexpr Index query_heads = 8;
constexpr Index dim = 64;

/// Stands for a model's projections, which every rank could compute alike.
std::vector<float> numbers(Index seed, Index count) {
  std::mt19937_64 random(static_cast<std::uint64_t>(seed));
  std::normal_distribution<float> normal;
  std::vector<float> all(static_cast<std::size_t>(count));
  for (float& x : all) x = normal(random);
  return all;
}

/// One message: the outputs of every head, then their lse.
struct Result {
  float outputs[query_heads * dim];
  float lse[query_heads];
};

/// Attention over the tokens from `first` to `end`.
Result attend_to(Index first, Index end) {
  DenseCache<Store<F16>> cache({.heads = heads, .key_dim = dim}, {.capacity = tokens});
  for (Index token = first; token < end; ++token) {
    const std::vector<float> kv = numbers(token, 2 * heads * dim);
    cache.append(0, rows(kv.data(), 1, heads, dim), rows(&kv[heads * dim], 1, heads, dim));
  }
  const std::vector<float> query = numbers(tokens, query_heads * dim);
  Result result{};
  // The query's position in this shard lies past its end, on all ranks but the last.
  attend(cache, {{.sequence = 0, .position = tokens - 1 - first}},
         rows(query.data(), 1, query_heads, dim), rows(result.outputs, 1, query_heads, dim),
         {.lse = result.lse});
  return result;
}

/// The largest difference between the merged shards and one process that has all the tokens.
float merge_and_compare(const std::vector<Result>& shards) {
  std::vector<Partial> parts;
  parts.reserve(shards.size());
  for (const Result& shard : shards) {
    parts.push_back({rows(shard.outputs, 1, query_heads, dim), shard.lse});
  }
  Result merged{};
  merge(parts, rows(merged.outputs, 1, query_heads, dim), merged.lse);

  const Result whole = attend_to(0, tokens);
  float worst = 0;
  for (Index i = 0; i < query_heads * dim; ++i) {
    const float difference = std::abs(merged.outputs[i] - whole.outputs[i]) +
                             std::abs(merged.lse[i / dim] - whole.lse[i / dim]);
    worst = std::isnan(difference) ? INFINITY : std::max(worst, difference);
  }
  return worst;
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  const Result own = attend_to(tokens * rank / ranks, tokens * (rank + 1) / ranks);
  std::vector<Result> shards(static_cast<std::size_t>(ranks));
  constexpr int floats = sizeof(Result) / sizeof(float);
  MPI_Gather(&own, floats, MPI_FLOAT, shards.data(), floats, MPI_FLOAT, 0, MPI_COMM_WORLD);
  MPI_Finalize();
  if (rank != 0) return 0;

  const float worst = merge_and_compare(shards);
  std::printf("%d ranks differ from one process by %.1e\n", ranks, static_cast<double>(worst));
  return worst < 1e-5F ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
