// Makes one call of `attend` on one KV head, between two marks that a trace can find.
//
//   one_call STORES fast|relaxed QUERY-HEADS QUERIES TOKENS
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <vector>

extern "C" [[gnu::noinline]] void trace_mark() { asm volatile("" ::: "memory"); }

namespace {

using namespace kvattn;

struct Call {
  Arithmetic arithmetic;
  Index heads;
  Index queries;
  Index tokens;
};

/// Sums of four uniform numbers, which are nearly normal.
std::vector<float> noise(Index count) {
  std::vector<float> numbers(static_cast<std::size_t>(count));
  std::uint64_t state = 1;
  for (float& x : numbers) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    const auto byte = [&](int i) { return static_cast<int>(state >> (32 + 8 * i) & 255); };
    x = static_cast<float>(byte(0) + byte(1) + byte(2) + byte(3) - 510) / 148;
  }
  return numbers;
}

template <class Keys, class Values = Keys>
void run(const Call& call, Index key_dim = 128, Index value_dim = 128) {
  // Rows overlap, as making numbers would fill the trace.
  const std::vector<float> numbers = noise(call.tokens + (call.queries + call.heads + 1) * key_dim);
  const auto keys = rows(numbers.data(), call.tokens, 1, key_dim, {.token = 1});
  DenseCache<Keys, Values> cache({.heads = 1, .key_dim = key_dim, .value_dim = value_dim},
                                 {.capacity = call.tokens});
  if constexpr (std::is_same_v<Values, SharedWithKeys>) {
    cache.append(0, keys);
  } else {
    cache.append(0, keys, keys);
  }
  std::vector<float> results(static_cast<std::size_t>(call.queries * call.heads * value_dim));
  const auto attend_with = [&](Index queries, std::optional<Index> window) {
    const Options options{.scale = 1 / std::sqrt(static_cast<float>(key_dim)),
                          .window = window,
                          .arithmetic = call.arithmetic};
    attend(cache, 0,
           rows(numbers.data() + call.tokens, queries, call.heads, key_dim, {.token = key_dim}),
           rows(results.data(), queries, call.heads, value_dim), options);
  };
  attend_with(1, 1);  // does what is done only once
  trace_mark();
  attend_with(call.queries, {});
  trace_mark();
}

bool run(std::string_view stores, const Call& call) {
  if (stores == "f16") {
    run<Store<F16>>(call);
  } else if (stores == "bf16") {
    run<Store<BF16>>(call);
  } else if (stores == "u8") {
    run<Store<U8<32>>>(call);
  } else if (stores == "u8-channel") {
    run<Store<U8<ByChannel>>, Store<U8<32>>>(call);
  } else if (stores == "u4") {
    run<Store<U4<32>>>(call);
  } else if (stores == "latent-bf16") {
    run<Store<BF16, Order<0, 2, 1, 3>>, SharedWithKeys>(call, 576, 512);
  } else if (stores == "latent-f16") {
    run<Store<F16, Order<0, 2, 1, 3>>, SharedWithKeys>(call, 576, 512);
  } else if (stores == "latent-u8") {
    run<Store<U8<32>, Order<0, 2, 1, 3>>, SharedWithKeys>(call, 576, 512);
  } else {
    return false;
  }
  return true;
}

}  // namespace

int main(int count, char** words) try {
  const auto number = [&](int i) -> Index { return std::strtol(words[i], nullptr, 10); };
  const bool is_relaxed = count > 2 && std::string_view(words[2]) == "relaxed";
  const Arithmetic arithmetic = is_relaxed ? Arithmetic::relaxed : Arithmetic::fast;
  if (count != 6 || !run(words[1], {arithmetic, number(3), number(4), number(5)})) {
    std::fputs("usage: one_call STORES fast|relaxed QUERY-HEADS QUERIES TOKENS\n", stderr);
    return 2;
  }
  std::puts(isa());
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
