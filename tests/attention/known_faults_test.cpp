// Faults that attention libraries have shipped. Those that need the caller's memory, forks,
// rollbacks or files are with the tests of those, and the conformance suite has the dependence on
// threads and batches.
#include <cmath>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// A store, and a page size or 0 for a dense cache.
class KnownFault : public ::testing::TestWithParam<std::tuple<StoreChoice, Index>> {
 protected:
  static const StoreChoice& store() { return std::get<0>(GetParam()); }
  static Index page_size() { return std::get<1>(GetParam()); }

  void fill(const Tensor& values, Index capacity = 0) {
    fill({Tensor(values.tokens, values.heads, 32), values}, capacity);
  }

  void fill(const Tokens& tokens, Index capacity = 0) {
    cache_ = any_maker(store(), store(), page_size())({tokens.keys.heads, 32}, 1,
                                                      std::max(capacity, tokens.size()));
    cache_.append({{0, tokens.size()}}, tokens.keys, tokens.values, {});
  }

  /// Expects each output row to be filled with its number. Storing may move a value by a part in a
  /// thousand, or in 256 as bf16; the faults are far larger.
  void expect_outputs(const std::vector<float>& expected, const Tensor& queries,
                      const std::vector<Request>& batch = {}, Options options = {}) {
    options.scale = 1;
    Tensor outputs = queries;
    attend(cache_, batch.empty() ? std::vector<Request>{{0, queries.tokens}} : batch, queries,
           outputs, options);
    for (std::size_t i = 0; i < outputs.data.size(); ++i) {
      const float right = expected.at(i / 32);
      ASSERT_NEAR(outputs.data[i], right, right * 2e-3) << "row " << i / 32;
    }
  }

  detail::TestedCache cache_;
};

TEST_P(KnownFault, EmptySoftmax) {
  fill(filled({1, 3}));
  const bool hidden[] = {false, false};
  float lse = 0;
  expect_outputs({0}, filled({0}), {{.bias = bias(hidden, 1, 1, 2)}}, {.lse = {&lse, 1}});
  EXPECT_EQ(lse, -detail::infinity);
  const float sink = 1.5;
  expect_outputs({0}, filled({0}), {{.end_key = 0}}, {.sinks = {&sink, 1}, .lse = {&lse, 1}});
  EXPECT_FLOAT_EQ(lse, sink);
  cache_.truncate(0, 0);
  expect_outputs({0}, filled({0}), {}, {.causal = false});
}

TEST_P(KnownFault, SoftcapAfterMask) {
  fill(filled({0, 100}));
  const float mask[] = {0, -detail::infinity};
  expect_outputs({0}, filled({0}), {{.bias = bias(mask, 1, 1, 2)}}, {.softcap = 2});
}

TEST_P(KnownFault, LogBase) {
  fill(filled({0, 4, 4, 4}));
  Tensor parts(2, 1, 32);
  float lse[2] = {};
  attend(cache_.view(), {{.end_key = 1}, {.first_key = 1}}, Tensor(2, 1, 32), parts, {.lse = lse});
  EXPECT_NEAR(lse[1], std::log(3), 1e-6);
  Tensor output(1, 1, 32);
  merge({{parts.slice(0, 1), {lse, 1}}, {parts.slice(1, 1), {lse + 1, 1}}}, output);
  EXPECT_NEAR(output.data[0], 3, 6e-3);
}

TEST_P(KnownFault, AlibiIgnored) {
  fill(filled({0, 1}));
  const float slope = 0.25;
  expect_outputs({0.5622F}, filled({0}), {}, {.alibi_slopes = {&slope, 1}});
}

TEST_P(KnownFault, PaddingAttended) {
  fill(Tensor(1500, 1, 32, 1), 1536);
  expect_outputs({1}, filled({0}));
}

TEST_P(KnownFault, SixteenBitAccumulator) {
  fill(Tensor(4096, 1, 32, 32));
  expect_outputs({32}, filled({0}));
}

TEST_P(KnownFault, ZeroRange) {
  fill({filled({0, 100}), filled({0, 100})});
  Tokens stored{filled({7, 7}), filled({7, 7})};
  cache_.read(0, 0, stored.keys, stored.values);
  for (const Tensor& side : {stored.keys, stored.values}) {
    for (const float x : side.row(0, 0)) EXPECT_EQ(x, 0);
    for (const float x : side.row(1, 0)) EXPECT_NEAR(x, 100, 0.1);
  }
  expect_outputs({50}, filled({0}));
}

TEST_P(KnownFault, WindowOffByOne) {
  fill(filled({0, 1, 2, 3, 4}));
  expect_outputs({3}, filled({0}), {}, {.window = 3});
}

TEST_P(KnownFault, CausalAlignment) {
  fill(filled({0, 1, 2, 3, 4}));
  expect_outputs({1.5, 2}, filled({0, 0}));
}

TEST_P(KnownFault, WorkspaceTooSmall) {
  fill(Tensor(600, 1, 32, 2));
  for (const Index heads : {8, 16, 8, 300}) {
    expect_outputs(std::vector<float>(to_size(heads), 2), Tensor(1, heads, 32));
  }
}

TEST_P(KnownFault, InstructionSetsDisagree) {
  Tokens tokens{{64, 1, 32}, {64, 1, 32}};
  tokens.keys.at(5, 0, 0) = 1;
  for (Index t = 0; t < 64; ++t) std::ranges::fill(tokens.values.row(t, 0), static_cast<float>(t));
  fill(tokens);
  Tensor query(1, 1, 32);
  query.at(0, 0, 0) = 20;
  expect_outputs({5}, query);
}

TEST_P(KnownFault, LayoutMixedUp) {
  fill(filled({0, 10, 1, 11}, 2));
  expect_outputs({0.5, 10.5}, Tensor(1, 2, 32));
}

TEST_P(KnownFault, BeamsLoseCrossAttention) {
  fill(filled({2, 4}));
  expect_outputs({3, 3, 3, 3, 3}, Tensor(5, 1, 32), std::vector<Request>(5), {.causal = false});
}

/// Tokens of 64 dims, which are all `rest` but for the first.
Tensor extremes(Index tokens, float first, float rest) {
  Tensor tensor(tokens, 1, 64, rest);
  for (Index t = 0; t < tokens; ++t) tensor.at(t, 0, 0) = first;
  return tensor;
}

// In both, a whole span of factors is at its limit, and meets codes at one end of their range.

TEST_P(KnownFault, IntegerScoresSaturate) {
  const StoreChoice keys{{store().format.precision, 64}, store().layout};
  AnyDenseCache cache = make_cache(keys, {F32::format}, {1, 64, 1}, {.capacity = 2});
  cache.append(0, extremes(1, 7, -8), Tensor(1, 1, 1, 0));
  cache.append(0, extremes(1, -8, 7), Tensor(1, 1, 1, 1));
  for (const float sign : {1.0F, -1.0F}) {
    Tensor output(1, 1, 1);
    attend(cache, 0, Tensor(1, 1, 64, sign), output, {.scale = 1.0F / 930});  // scores 1 apart
    EXPECT_NEAR(output.data[0], 1 / (1 + std::exp(-sign)), 2e-3);
  }
}

TEST_P(KnownFault, IntegerOutputsSaturate) {
  AnyDenseCache cache = make_cache({F32::format}, store(), {1, 1, 64}, {.capacity = 64});
  cache.append(0, Tensor(64, 1, 1), extremes(64, -8, 7));
  Tensor output(1, 1, 64);
  attend(cache, 0, Tensor(1, 1, 1), output);
  EXPECT_NEAR(output.data[0], -8, 0.04);  // half a step of S8
  EXPECT_NEAR(output.data[1], 7, 0.04);
}

INSTANTIATE_TEST_SUITE_P(
    Stores, KnownFault, ::testing::Combine(::testing::ValuesIn(stores()), ::testing::Values(0, 16)),
    [](const auto& test) {
      return identifier(std::get<0>(test.param)) + (std::get<1>(test.param) == 0 ? "" : "_paged");
    });

TEST(KnownFaults, LongSumsDrift) {
  constexpr Index length = 1000000;
  AnyDenseCache cache = make_cache({F32::format}, {F32::format}, {1, 4}, {.capacity = length});
  cache.append(0, Tensor(length, 1, 4), Tensor(length, 1, 4, 0.1F));
  for (const Index queries : {1, 64}) {
    Tensor outputs(queries, 1, 4);
    attend(cache, 0, Tensor(queries, 1, 4), outputs);
    for (const float x : outputs.data) ASSERT_NEAR(x, 0.1, 1e-6) << queries << " queries";
  }
}

TEST(KnownFaults, LongSumsDriftInOnePart) {
  // With 32 heads and 33 queries, a request is not split. All heads read the same memory.
  constexpr Index length = 1000000;
  std::vector<float> tenths(length, 0.1F);
  const auto store = detail::view_external(F32::format, StoreChoice{F32::format}.spec().kernels,
                                           Order<0, 1, 2, 3>{}, tenths.data(), {1, length, 32, 1},
                                           Axes{0, 1, 0, 1}, {});
  std::array<bool, 32> sees = {true};  // the other heads skip every tile, which is quicker
  Tensor outputs(33, 32, 1);
  attend(CacheView{store, store}, {{.queries = 33, .bias = bias(sees.data(), 1, 32, 1)}},
         Tensor(33, 32, 1), outputs);
  EXPECT_NEAR(outputs.data[0], 0.1, 1e-6);
}

TEST(KnownFaults, KeyOutliers) {
  Tokens tokens{{256, 1, 32}, {256, 1, 32}};
  for (Index t = 0; t < 256; ++t) {
    tokens.keys.at(t, 0, 0) = 500;
    tokens.keys.at(t, 0, 1) = t % 2 == 0 ? 1 : -1;
    tokens.values.at(t, 0, 0) = t % 2 == 0 ? 1 : 0;
  }
  Subject subject = make_subject({F16::format}, {F16::format}, {{1, 32}});
  subject.reset(1, 256);
  subject.append(0, tokens);
  Tensor query(1, 1, 32);
  query.at(0, 0, 1) = 1;
  EXPECT_NEAR(subject.attend(0, query, {.scale = 1}).data[0], 0.8808, 1e-4);
}

}  // namespace
}  // namespace kvattn::tests
