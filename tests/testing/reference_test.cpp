#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

Tensor column(const std::vector<float>& numbers, Index heads = 1) {
  Tensor tensor(std::ssize(numbers) / heads, heads, 1);
  tensor.data = numbers;
  return tensor;
}

TEST(Reference, WeighsByTheSoftmaxOfScaledScores) {
  const Tokens tokens{column({0, 1}), column({0, 1})};
  EXPECT_NEAR(detail::reference_attention(column({1}), tokens, {.scale = 2})[0], 0.88079708, 1e-8);
}

TEST(Reference, QueriesAreTheLastTokensUnlessNotCausal) {
  const Tokens tokens{column({0, 0, 0}), column({0, 3, 6})};
  EXPECT_EQ(detail::reference_attention(column({0, 0}), tokens), std::vector({1.5, 3.0}));
  EXPECT_EQ(detail::reference_attention(column({0, 0}), tokens, {.causal = false}),
            std::vector({3.0, 3.0}));
}

TEST(Reference, ANodeSeesItsAncestorsAndStandsAtItsDepth) {
  const Tokens tokens{Tensor(5, 1, 1), column({1, 2, 4, 8, 16})};
  const Index parents[] = {-1, -1, 0};
  const auto outputs = [&](const Options& options) {
    return detail::Reference(Tensor(3, 1, 1), tokens, options, {.parents = parents}).outputs;
  };
  EXPECT_EQ(outputs({.window = 2}), std::vector({3.0, 5.0, 10.0}));
  EXPECT_EQ(outputs({.causal = false})[2], 23.0 / 4);
}

TEST(Reference, ASelectionCountsEachVisibleKeyOnce) {
  const Tokens tokens{Tensor(5, 1, 1), column({1, 2, 4, 8, 16})};
  const std::int32_t entries[] = {2, -1, 0, 0, 1, 2, 2, -1};
  const Request request{.end_key = 5, .selection = {entries, 4, 2}};
  EXPECT_EQ(detail::Reference(Tensor(2, 1, 1), tokens, {}, request).outputs,
            std::vector({1.5, 28.0 / 3}));
}

TEST(Reference, NeighbouringQueryHeadsShareAKvHead) {
  const Tokens tokens{column({0, 0}, 2), column({1, 2}, 2)};
  EXPECT_EQ(detail::reference_attention(Tensor(1, 4, 1), tokens),
            std::vector({1.0, 1.0, 2.0, 2.0}));
}

TEST(Reference, CapsThenSlopesThenAddsTheBiasAndASink) {
  const float slope = 0.25;
  const float sink = 0;
  const float added[] = {0.5, -detail::infinity};
  const Tokens tokens{column({2, 0}), column({1, 9})};
  const detail::Reference answer(column({1}), tokens,
                                 {.softcap = 2, .alibi_slopes = {&slope, 1}, .sinks = {&sink, 1}},
                                 {.bias = bias(added, 1, 1, 2)});
  const double weight = std::exp(2 * std::tanh(1.0) - 0.25 + 0.5);
  EXPECT_NEAR(answer.outputs[0], weight / (weight + 1), 1e-12);
  EXPECT_NEAR(answer.lse[0].value_or(0), std::log(weight + 1), 1e-12);
}

TEST(Reference, ANanIsAnEnormousError) {
  detail::RelativeError error;
  error.add(std::vector({3.0F, 4.5F}), std::vector({3.0, 4.0}));
  EXPECT_DOUBLE_EQ(error.value(), 0.1);
  error.add(std::vector({detail::not_a_number}), std::vector({1.0}));
  EXPECT_GT(error.value(), 1e100);
}

}  // namespace
}  // namespace kvattn::tests
