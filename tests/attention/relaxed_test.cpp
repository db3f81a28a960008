// `Arithmetic::relaxed` on sequences that are long enough for its int8 products.
#include <cmath>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

bool has_byte_products() {
  const std::string_view name = isa();
  return name.ends_with("vnni") || name == "avx512_bf16" || detail::has_matrix_unit();
}

/// So many queries at the end of some tokens.
struct RelaxedCall {
  Tokens tokens;
  Tensor queries;

  RelaxedCall(Index length, Index dim, Index count, Index heads) {
    Random random(to_size(length + dim));
    tokens = random.tokens(length, {1, dim});
    queries = random.tensor(count, heads, dim);
  }

  AnyDenseCache cache(const StoreChoice& store) const {
    AnyDenseCache filled = make_cache(store, store, {1, queries.dim}, {1, tokens.size(), false});
    append(filled, 0, tokens);
    return filled;
  }

  Tensor outputs(const CacheView& view, Arithmetic arithmetic, Request request = {},
                 detail::ExecutorRef executor = {}) const {
    Tensor all = queries;
    request.queries = queries.tokens;
    attend(view, {request}, queries, all, {.arithmetic = arithmetic, .accept_coded_past = true},
           executor);
    return all;
  }

  double error(const StoreChoice& store, const Request& request = {}) const {
    const AnyDenseCache own = cache(store);
    const Tensor rounded = outputs(own.view(), Arithmetic::relaxed, request);
    EXPECT_EQ(outputs(own.view(), Arithmetic::relaxed, request, Threads{3}).bits(), rounded.bits());
    return distance_of(rounded, outputs(own.view(), Arithmetic::exact, request));
  }

  std::string kernels(const StoreChoice& store) const {
    const AnyDenseCache own = cache(store);
    Tensor all = queries;
    Plan plan;
    plan.prepare(own.view(), {{0, queries.tokens}}, queries, all,
                 {.arithmetic = Arithmetic::relaxed});
    return plan.key_kernels() + " " + plan.value_kernels();
  }
};

TEST(Relaxed, TakesInt8WhereItGains) {
  const bool bytes = has_byte_products();
  const StoreChoice u8{U8<32>::format};
  EXPECT_EQ(RelaxedCall(600, 64, 1, 8).kernels(u8), bytes && std::string_view(isa()) != "neon_mmla"
                                                        ? "tiled/i16 tiled/i8"
                                                        : "tiled/i16 tiled/i16");
  EXPECT_EQ(RelaxedCall(600, 64, 1, 4).kernels(u8), "tiled/i16 tiled/i16");
  EXPECT_EQ(RelaxedCall(200, 64, 1, 8).kernels(u8), "tiled/i16 tiled/i16");
  EXPECT_EQ(RelaxedCall(600, 64, 1, 8).kernels({F16::format}), "tiled/f32 tiled/f32");
  const bool has_unit = detail::has_matrix_unit();
  const char* const packed = has_unit ? "packed/i8 packed/bf16" : "packed/i8 packed/i8";
  EXPECT_EQ(RelaxedCall(600, 64, 20, 4).kernels({F16::format}) == packed, bytes);
  if (!has_unit) return;
  EXPECT_EQ(RelaxedCall(1200, 64, 40, 4).kernels({BF16::format}), "packed/bf16 packed/bf16");
}

TEST(Relaxed, KeepsItsBoundInEveryStore) {
  std::vector<StoreChoice> all = stores();
  all.insert(all.end(), std::begin(compact_stores), std::end(compact_stores));
  for (const auto& [count, heads] : {std::pair(1, 13), {17, 4}}) {
    const RelaxedCall call(700, 64, count, heads);
    for (const StoreChoice& store : all) {
      EXPECT_LT(call.error(store), 0.02) << store.name() << ", " << count << " queries";
    }
  }
  for (const Index dim : {16, 24, 80, 96, 128, 256, 576}) {
    EXPECT_LT(RelaxedCall(400, dim, 1, 67).error({F16::format}), 0.02) << dim;
    EXPECT_LT(RelaxedCall(400, dim, 1, 9).error({U8<WholeHead>::format}), 0.02) << dim;
  }
}

TEST(Relaxed, KeepsItOnBiasedKeysAndOnSmallWeights) {
  const std::string_view name = isa();
  for (const detail::Harshness& harsh : detail::harsh_inputs) {
    const std::string_view kind = harsh.name;
    const bool is_bias = kind.starts_with("a key bias") && name != "neon_bf16";
    if (!is_bias && !kind.starts_with("values with") && !kind.starts_with("a heavy")) continue;
    for (const auto& [count, heads] : {std::pair(1, 16), {16, 4}}) {
      for (const Index length : {Index{100}, harsh.tokens + 300}) {
        RelaxedCall call(length, 128, count, heads);
        harsh.apply(call.queries, call.tokens);
        for (const Format format : {F32::format, F16::format, U8<32>::format, S8<32>::format}) {
          EXPECT_LT(call.error({format}), 0.02) << kind << ", " << detail::to_text(format) << ", "
                                                << count << " queries on " << length;
        }
      }
    }
  }
}

TEST(Relaxed, AHiddenTokenChangesNoBit) {
  RelaxedCall call(600, 32, 20, 4);
  const auto shown = std::make_unique<bool[]>(600);
  for (Index t = 0; t < 600; ++t) shown[to_size(t)] = t != 200;
  const Request request{.bias = bias(shown.get(), 1, 1, 600), .first_key = 70};
  using Plain = Order<0, 1, 2, 3>;
  const CacheView view{store_view<F32, Plain>(call.tokens.keys.data.data(), {1, 600, 1, 32}),
                       store_view<F32, Plain>(call.tokens.values.data.data(), {1, 600, 1, 32})};
  const Tensor expected = call.outputs(view, Arithmetic::relaxed, request);
  for (const Index t : {69, 200}) {
    call.tokens.keys.at(t, 0, 3) = call.tokens.values.at(t, 0, 3) = detail::spoiled_score;
  }
  EXPECT_EQ(call.outputs(view, Arithmetic::relaxed, request).bits(), expected.bits());
  for (Tensor* const side : {&call.tokens.keys, &call.tokens.values}) {
    const float own = std::exchange(side->at(300, 0, 5), detail::minus_infinity);
    const Tensor spoiled = call.outputs(view, Arithmetic::relaxed, request);
    EXPECT_FALSE(detail::is_finite(spoiled.at(19, 3, 5)));
    side->at(300, 0, 5) = own;
  }
  call.queries.at(2, 1, 31) = detail::spoiled_score;
  Tensor outputs = call.outputs(view, Arithmetic::relaxed, request);
  EXPECT_TRUE(std::ranges::none_of(outputs.row(2, 1), detail::is_finite));
  std::ranges::copy(expected.row(2, 1), outputs.row(2, 1).begin());
  EXPECT_EQ(outputs.bits(), expected.bits());
}

TEST(Relaxed, TakesSelectedKeysOfMla) {
  Random random(3);
  DenseCache<Store<F16, Order<0, 2, 1, 3>>, SharedWithKeys> cache({1, 96, 64}, {1, 2000});
  cache.append(0, random.tensor(2000, 1, 96));
  std::vector<std::int32_t> entries(600);
  for (std::int32_t& entry : entries) entry = static_cast<std::int32_t>(random.between(0, 1999));
  const Tensor queries = random.tensor(1, 64, 96);
  Tensor exact(1, 64, 64);
  Tensor rounded = exact;
  const Request request{.selection = {entries, 600}};
  attend(cache, {request}, queries, exact, {.scale = 0.1F});
  attend(cache, {request}, queries, rounded, {.scale = 0.1F, .arithmetic = Arithmetic::relaxed});
  EXPECT_LT(distance_of(rounded, exact), 0.02);
  EXPECT_TRUE(distance_of(rounded, exact) > 5e-3 || !has_byte_products());
}

}  // namespace
}  // namespace kvattn::tests
