// Attends over f16 arrays that the engine already has, without copying them.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

using namespace kvattn;

int main() try {
  constexpr Index batch = 2;
  constexpr Index heads = 6;
  constexpr Index capacity = 128;
  constexpr Index dim = 64;

  // Keys are [slot][head][token][dim], and values are transposed: [slot][head][dim][token].
  std::vector<Half> keys(batch * heads * capacity * dim);
  std::vector<Half> values(keys.size());
  std::vector<Index> lengths(batch, 0);
  const WritableCacheView view{
      .keys = store_view<F16, Order<0, 2, 1, 3>>(keys.data(), {batch, heads, capacity, dim}),
      .values = store_view<F16, Order<0, 2, 3, 1>>(values.data(), {batch, heads, dim, capacity}),
      .lengths = lengths};

  const std::vector<float> zeros(batch * heads * dim);
  std::vector<float> out(zeros.size());
  for (Index position = 0; position < 21; ++position) {
    const std::vector<float> value(heads * dim, static_cast<float>(position));
    for (Index sequence = 0; sequence < batch; ++sequence) {
      // Or store the token yourself: attention reads whatever the arrays hold.
      write(view, sequence, position, rows(zeros.data(), 1, heads, dim),
            rows(value.data(), 1, heads, dim));
    }
    lengths.assign(batch, position + 1);
    attend(view, {{.sequence = 0}, {.sequence = 1}}, rows(zeros.data(), batch, heads, dim),
           rows(out.data(), batch, heads, dim));
  }

  std::printf("the mean of 0 to 20 is %.3f\n", static_cast<double>(out.back()));
  return std::abs(out.back() - 10) < 1e-4F ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
