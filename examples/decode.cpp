// Decodes with one layer's cache: a prompt, then a token at a time.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

using namespace kvattn;

// The two lines that the tuner prints.
using Keys = Store<U8<ByChannel>, Tiled>;
using Values = Store<U8<32>, Tiled>;

int main() try {
  constexpr Index query_heads = 32;
  constexpr Index heads = 8;
  constexpr Index dim = 128;
  constexpr Index prompt = 1000;
  DenseCache<Keys, Values> cache({.heads = heads, .key_dim = dim}, {.capacity = 4096});

  // A step's fused projection. Each token has its queries, then its keys, then its values.
  constexpr RowStrides fused{.token = (query_heads + 2 * heads) * dim};
  const std::vector<float> qkv(prompt * *fused.token, 1.0F);
  const float* const q = qkv.data();
  const float* const k = q + query_heads * dim;
  const float* const v = k + heads * dim;
  std::vector<float> out(prompt * query_heads * dim);

  const auto step = [&](Index n) {
    append_and_attend(cache, 0, rows(k, n, heads, dim, fused), rows(v, n, heads, dim, fused),
                      rows(q, n, query_heads, dim, fused), rows(out.data(), n, query_heads, dim),
                      OpenMP{});
  };
  step(prompt);
  for (int token = 0; token < 16; ++token) step(1);

  std::printf("%s kernels, %lld tokens, first output %.3f\n", isa(),
              static_cast<long long>(cache.length(0)), static_cast<double>(out[0]));
  return std::abs(out[0] - 1) < 1e-3F ? 0 : 1;  // every value is 1, and so is any average of them
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
