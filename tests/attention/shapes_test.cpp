#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

void expect_stores_and_attends(Subject& subject, Index length) {
  subject.reset(2, length + subject.random.between(0, 20));
  subject.append({{1, length}, {0, 1}}, subject.new_tokens(length + 1));
  detail::expect_holds_what_was_appended(subject, 1);
  subject.expect_accurate(1, subject.new_queries(subject.enough_queries()), {.causal = false});
}

TEST(Shapes, EveryFormatInEveryLayout) {
  for (const StoreChoice& store : stores(all_layouts())) {
    SCOPED_TRACE(store.name());
    Subject subject = make_subject(store, store, {{2, 64, 96}, 10});
    expect_stores_and_attends(subject, 149);
  }
}

TEST(Shapes, EveryPairOfFormats) {
  for (const Precision keys : all_precisions()) {
    for (const Precision values : all_precisions()) {
      const StoreChoice key_store{{keys, 16}};
      const StoreChoice value_store{{values, 32}};
      SCOPED_TRACE(key_store.name() + " and " + value_store.name());
      Subject subject = make_subject(key_store, value_store, {{1, 80, 64}, 7});
      expect_stores_and_attends(subject, 100);
    }
  }
}

// With floats on the other side, no second format's error can hide this one's arithmetic.
TEST(Shapes, EachSideAloneSurvivesHarshInputs) {
  for (const Index group : {Index{2}, Index{4}, Index{8}, Index{32}, WholeHead}) {
    for (const StoreChoice& store : stores(std::array{Tiled::layout}, group)) {
      if (!detail::stated(store.format.precision).scaled()) continue;
      for (const bool keys : {true, false}) {
        SCOPED_TRACE(store.name() + (keys ? " keys" : " values"));
        const StoreChoice floats{F32::format};
        for (const Index dim : {std::max<Index>(16, group), Index{64}, Index{128}}) {
          SCOPED_TRACE(dim);
          Subject subject =
              make_subject(keys ? store : floats, keys ? floats : store, {{1, dim}, 4});
          detail::attends_to_harsh_inputs(subject);
        }
      }
    }
  }
}

// A row that is alone is rounded several groups at a time, and may take other products.
TEST(Shapes, ARowAloneGetsWhatItDoesInAPanel) {
  const auto compare = [](Subject subject, const detail::Harshness& harshness) {
    Tensor query = subject.new_queries(1);
    Tokens tokens = subject.new_tokens(85);
    harshness.apply(query, tokens);
    subject.reset(1, 85);
    subject.append(0, tokens);
    Tensor four = query;
    for (int i = 0; i < 3; ++i) four.extend(query);
    const Tensor in_panel = subject.attend(0, four, {.causal = false}).slice(3, 1);
    detail::RelativeError error;
    error.add(subject.attend(0, query).data,
              std::vector<double>(in_panel.data.begin(), in_panel.data.end()));
    EXPECT_LT(error.value(), 1e-3) << harshness.name;
  };
  for (const Index group : {16, 32, 96}) {
    for (const StoreChoice& store : stores(std::array{Tiled::layout}, group)) {
      if (!detail::stated(store.format.precision).scaled()) continue;
      for (const Index groups : {1, 2, 3, 5, 9}) {
        SCOPED_TRACE(::testing::Message() << groups << " groups of " << store.name());
        for (const detail::Harshness& harshness : detail::harsh_inputs) {
          compare(make_subject(store, {F32::format}, {{2, groups * group, 16}, 2}), harshness);
          compare(make_subject({F32::format}, store, {{2, 16, groups * group}, 2}), harshness);
        }
      }
    }
  }
}

TEST(Shapes, EveryLengthOfATile) {
  for (const StoreChoice& store : stores()) {
    SCOPED_TRACE(store.name());
    Subject subject = make_subject(store, store, {{1, 32}, 16});
    subject.reset(1, 66);
    for (Index length = 1; length <= 66; ++length) {
      SCOPED_TRACE(length);
      subject.append(0, subject.new_tokens(1));
      subject.expect_accurate(0, subject.new_queries(4), {.causal = false});
    }
  }
}

// Float kernels take up to four dims in a step.
TEST(Shapes, EverySmallHeadSize) {
  for (const Format format : {F16::format, BF16::format}) {
    for (Index dim = 1; dim <= 9; ++dim) {
      for (const Index query_heads : {1, 6}) {
        SCOPED_TRACE(::testing::Message() << query_heads << " heads of " << dim);
        Subject subject = make_subject({format}, {format}, {{1, dim}, query_heads});
        subject.reset(1, 37);
        subject.append(0, subject.new_tokens(37));
        subject.expect_accurate(0, subject.new_queries(1), {.causal = false});
        subject.expect_accurate(0, subject.new_queries(37));
      }
    }
  }
}

TEST(Shapes, SeededRandomOnes) {
  Random random(2024);
  constexpr Index usual_dims[] = {6, 32, 48, 64, 80, 96, 128, 192, 256};
  const auto random_dim = [&] {
    return random.between(0, 3) == 0 ? random.between(1, 140) : usual_dims[random.between(0, 8)];
  };
  for (int round = 0; round < 400; ++round) {
    const Shape shape{random.between(1, 3), random_dim(), random_dim()};
    const StoreChoice keys = random_store(random, shape.key_dim);
    const StoreChoice values = random_store(random, shape.value_dim);
    const Index query_heads = shape.heads * random.between(1, 11);
    const Index length = random.between(1, round % 8 == 0 ? 900 : 150);
    SCOPED_TRACE(::testing::Message()
                 << keys.name() << " and " << values.name() << ", " << query_heads << " / "
                 << shape.heads << " heads of " << shape.key_dim << " and " << shape.value_dim
                 << ", " << length << " tokens");
    const Threads threads{static_cast<int>(random.between(1, 3))};
    Subject subject = make_subject(keys, values, {shape, query_heads}, threads);
    expect_stores_and_attends(subject, length);
  }
}

}  // namespace
}  // namespace kvattn::tests
