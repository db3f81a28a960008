// A batch whose sequences share a prefix reads it once: as one request, with a query for each.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

using namespace kvattn;

int main() try {
  constexpr Index heads = 4;
  constexpr Index dim = 64;
  constexpr Index prefix = 999;
  constexpr Index sequences = 8;
  PagedCache<Store<F16>> cache({heads, dim}, {.pages = 32});

  const std::vector<float> zeros(prefix * heads * dim);
  cache.create(0);
  cache.append(0, rows(zeros.data(), prefix, heads, dim), rows(zeros.data(), prefix, heads, dim));

  // Each fork gets a token of its own, and its request starts after the prefix.
  std::vector<Request> suffixes;
  for (Index id = 1; id <= sequences; ++id) {
    cache.fork(0, id);
    const std::vector<float> token(heads * dim, static_cast<float>(1000 * id));
    cache.append(id, rows(token.data(), 1, heads, dim), rows(token.data(), 1, heads, dim));
    suffixes.push_back({.sequence = id, .first_key = prefix});
  }

  const ConstRows queries = rows(zeros.data(), sequences, heads, dim);
  std::vector<float> out(sequences * heads * dim);
  std::vector<float> suffix_out(out.size());
  const Rows result = rows(out.data(), sequences, heads, dim);
  const Rows suffix = rows(suffix_out.data(), sequences, heads, dim);
  std::vector<float> lse(sequences * heads);
  std::vector<float> suffix_lse(lse.size());

  attend(cache, {{.sequence = 0, .queries = sequences, .causal = false}}, queries, result,
         {.lse = lse});
  attend(cache, suffixes, queries, suffix, {.lse = suffix_lse});
  merge({{result, lse}, {suffix, suffix_lse}}, result);

  std::printf("the last sequence's mean is %.3f\n", static_cast<double>(out.back()));
  return std::abs(out.back() - sequences) < 1e-3F ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
