// Decodes with one layer's cache: a prompt, then a token at a time.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

using namespace kvattn;

// The two lines that the tuner prints.
using Keys = Store<U8<32>, Tiled>;
using Values = Store<U8<32>, Tiled>;

int main() try {
  constexpr Index query_heads = 32;
  constexpr Index heads = 8;
  constexpr Index dim = 128;
  constexpr Index prompt = 1000;
  DenseCache<Keys, Values> cache({.heads = heads, .key_dim = dim}, {.capacity = 4096});

  // In an engine these come from the model's projections.
  const std::vector<float> ones(prompt * heads * dim, 1.0F);
  cache.append(0, rows(ones.data(), prompt, heads, dim), rows(ones.data(), prompt, heads, dim),
               OpenMP{});

  // One token's fused projection: its queries, then its keys, then its values.
  const std::vector<float> qkv((query_heads + 2 * heads) * dim, 1.0F);
  const float* const q = qkv.data();
  const float* const k = q + query_heads * dim;
  const float* const v = k + heads * dim;
  std::vector<float> out(query_heads * dim);

  for (int step = 0; step < 16; ++step) {
    cache.append(0, rows(k, 1, heads, dim), rows(v, 1, heads, dim));
    attend(cache, 0, rows(q, 1, query_heads, dim), rows(out.data(), 1, query_heads, dim), OpenMP{});
  }

  std::printf("%s kernels, %lld tokens, first output %.3f\n", isa(),
              static_cast<long long>(cache.length(0)), static_cast<double>(out[0]));
  return std::abs(out[0] - 1) < 1e-3F ? 0 : 1;  // every value is 1, and so is any average of them
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
