// Keeps a prompt and the generated tokens in caches of different formats and layouts. A step
// attends over each, and merges the two results.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

using namespace kvattn;

int main() try {
  constexpr Index heads = 4;
  constexpr Index dim = 64;
  constexpr Index prompt = 90;
  // The prompt is written once and read often, and the other cache is appended to in every step.
  DenseCache<Store<U8<32>>> prefill({heads, dim}, {.capacity = prompt});
  DenseCache<Store<F16, Order<1, 2, 0, 3>>> decode({heads, dim}, {.capacity = 256});

  const std::vector<float> ones(prompt * heads * dim, 1);
  prefill.append(0, rows(ones.data(), prompt, heads, dim), rows(ones.data(), prompt, heads, dim));

  const std::vector<float> elevens(heads * dim, 11);
  const std::vector<float> zeros(heads * dim);
  const ConstRows token = rows(elevens.data(), 1, heads, dim);
  const ConstRows query = rows(zeros.data(), 1, heads, dim);
  std::vector<float> out(heads * dim);
  std::vector<float> newer_out(heads * dim);
  const Rows result = rows(out.data(), 1, heads, dim);
  const Rows newer = rows(newer_out.data(), 1, heads, dim);
  std::vector<float> lse(heads);
  std::vector<float> newer_lse(heads);

  for (Index step = 0; step < 10; ++step) {
    decode.append(0, token, token);
    // The query lies past the prompt's end. Saying where keeps windows and ALiBi right.
    attend(prefill, {{.position = prompt + step}}, query, result, {.lse = lse});
    // This cache counts from its own start, so with a window it must keep no first tokens.
    attend(decode, 0, query, newer, {.keep_first = 0, .lse = newer_lse});
    merge({{result, lse}, {newer, newer_lse}}, result);
  }

  std::printf("the mean of 90 ones and 10 elevens is %.3f\n", static_cast<double>(out[0]));
  return std::abs(out[0] - 2) < 1e-3F ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
