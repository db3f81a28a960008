// Integer values are mixed with rounded weights. Those too small to round to anything must still
// count, together, for what they weigh.
#include <cmath>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

std::vector<StoreChoice> integer_stores(std::span<const Layout> layouts, Index group) {
  std::vector<StoreChoice> all = stores(layouts, group);
  std::erase_if(all, [](const StoreChoice& store) {
    return !detail::stated(store.format.precision).scaled();
  });
  return all;
}

/// One key of 64 scores `lead` and has the value (1, -1, ...); the others score 0 and have the
/// opposite.
Subject one_against_the_rest(const StoreChoice& values, float lead) {
  Tokens tokens{{64, 1, 1}, {64, 1, 32}};
  tokens.keys.at(9, 0, 0) = lead;
  for (Index i = 0; i < 64 * 32; ++i) {
    tokens.values.data[to_size(i)] = (i / 32 == 9) == (i % 2 == 0) ? 1 : -1;
  }
  Subject subject = make_subject({F32::format}, values, {{1, 1, 32}});
  subject.reset(1, 64);
  subject.append(0, tokens);
  return subject;
}

TEST(SmallWeights, KeepTheirShareOfTheOutput) {
  const Subject subject = one_against_the_rest({U4<32>::format}, 6);
  // The answer is 0.730 for a value of 1, which an f16 scale of 2/15 stores as 1.001.
  const double one = subject.stored(0).values.at(9, 0, 0);
  ASSERT_NEAR(one, 1, 2e-3);
  const double weight = std::exp(6.0);
  EXPECT_NEAR(subject.attend(0, Tensor(1, 1, 1, 1)).data[0], (weight * one - 63) / (weight + 63),
              1e-4);
}

TEST(SmallWeights, KeepItAtAnyLeadInEveryStore) {
  for (const Index group : {4, 16, 32}) {
    for (const StoreChoice& store : integer_stores(typical_layouts, group)) {
      for (int step = 4; step <= 32; ++step) {
        const float lead = static_cast<float>(step) / 2;
        const Subject subject = one_against_the_rest(store, lead);
        for (const Index queries : {1, 4, 200}) {
          const Tensor ones(queries, 1, 1, 1);
          const Options options{.causal = false};
          const double right = detail::reference_attention(ones, subject.stored(0), options)[0];
          ASSERT_NEAR(subject.attend(0, ones, options).data[0], right, 1e-4)
              << store.name() << ", ahead by " << lead;
        }
      }
    }
  }
}

/// `change` makes normal inputs harsh. Each format's arithmetic must then add under half of what
/// its storing does, however little that is.
template <class Change>
void expect_no_bias(Index length, Change change) {
  const testing::Layer layer{{1, 4, 32}, 4};
  Random random(3);
  Tensor queries = random.tensor(1, 4, 4);
  Tokens tokens = random.tokens(length, layer.shape);
  change(queries, tokens);
  for (const StoreChoice& store : integer_stores(std::array{Tiled::layout}, 32)) {
    Subject subject = make_subject({F32::format}, store, layer);
    subject.reset(1, length);
    subject.append(0, tokens);
    detail::Accuracy accuracy;
    subject.measure(accuracy, 0, queries);
    EXPECT_LT(accuracy.arithmetic.value(), accuracy.storage.value() / 2) << store.name();

    Tensor many = queries;  // enough for the matrix kernels
    while (many.tokens < 16) many.extend(queries);
    detail::RelativeError wide;
    wide.add(subject.attend(0, many, {.causal = false}).data,
             detail::reference_attention(queries, subject.stored(0)));
    EXPECT_LT(wide.value(), accuracy.storage.value() / 2) << store.name();
  }
}

TEST(SmallWeights, LeaveNoBiasInALongContext) {
  expect_no_bias(100000, [](Tensor& queries, Tokens& tokens) {
    detail::add_value_means(tokens);
    for (float& x : queries.data) x = x < 0 ? -2 : 2;  // scores of deviation 2
  });
  expect_no_bias(100000, [](Tensor& queries, Tokens& tokens) {
    detail::add_value_means(tokens);
    detail::put_few_keys_ahead(queries, tokens, 6);
  });
}

// The heavy tokens' values cancel, and all that the light ones share is below half of an int16
// unit.
TEST(SmallWeights, LeaveNoBiasWhereOnlyLightTokensShareAMean) {
  expect_no_bias(20000, [](Tensor& queries, Tokens& tokens) {
    detail::put_few_keys_ahead(queries, tokens, 12);
    for (Index t = 0; t < tokens.size(); ++t) {
      if (tokens.keys.at(t, 0, 0) > 0) continue;
      for (Index d = 0; d < 32; ++d) tokens.values.at(t, 0, d) = d % 2 == 0 ? 1 : -1;
    }
  });
}

}  // namespace
}  // namespace kvattn::tests
