// The kernels of the softmax, and those that change scores before it, against scalar formulas.
#include <cmath>

#include "support/guarded.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests::softmax {
namespace {

using detail::hidden_score;
using detail::kernels;
using detail::most_lanes;
using detail::Softmax;
using detail::tile_tokens;

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
constexpr float infinite = std::numeric_limits<float>::infinity();
constexpr Index output_floats = 48;

/// A softmax that has been cleared, between two rows that nothing may touch.
struct State {
  static constexpr float fence = 7;
  Index stride = Softmax::row_floats(output_floats);
  std::vector<float> memory;
  Softmax rows;

  explicit State(Index count)
      : memory(to_size((count + 2) * stride), fence), rows{memory.data() + stride, count, stride} {
    kernels().clear(rows);
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    EXPECT_EQ(std::count(rows.output(-1), rows.output(0), fence), stride);
    EXPECT_EQ(std::count(rows.output(rows.rows), rows.output(rows.rows + 1), fence), stride);
  }

  float total(Index row) const {
    std::vector<float> totals(to_size(rows.rows + most_lanes));
    kernels().totals(rows, totals.data());
    return totals[to_size(row)];
  }
};

/// Scores as [tile][row][64], with NaN past each tile's tokens.
struct Pass {
  std::vector<Index> tokens;
  Index rows;
  Index stride = rows * tile_tokens + most_lanes;
  std::vector<float> data = std::vector<float>(tokens.size() * to_size(stride), not_a_number);

  float& at(Index tile, Index row, Index t) {
    return data[to_size(tile * stride + row * tile_tokens + t)];
  }
  /// Calls `visit(tile, row, t)` for each score.
  template <class Visit>
  void for_each(Visit visit) const {
    for (Index tile = 0; tile < std::ssize(tokens); ++tile) {
      const Index count = tokens[to_size(tile)];
      for (Index i = 0; i < rows * count; ++i) visit(tile, i / count, i % count);
    }
  }
  void weigh(const State& state) {
    kernels().weigh(state.rows, {data.data(), stride, std::ssize(tokens), tokens.data()});
  }
};

/// What a row's state stands for: itself, times 2^maximum.
struct Unscaled {
  double sum = 0;
  double outputs[output_floats] = {};
};

void expect_state(const State& state, const std::vector<Unscaled>& expected) {
  for (Index r = 0; r < state.rows.rows; ++r) {
    const Unscaled& row = expected[to_size(r)];
    const double factor = std::exp2(double{state.rows.maximum(r)});
    ASSERT_NEAR(state.total(r) * factor / row.sum, 1, 1e-5) << "row " << r;
    for (Index d = 0; d < output_floats; ++d) {
      ASSERT_NEAR(state.rows.output(r)[d] * factor / row.sum, row.outputs[d] / row.sum, 1e-5);
    }
  }
}

/// Weighs random scores around a `level`, and adds values to the outputs by those weights.
void add_pass(const State& state, std::vector<Unscaled>& expected, Pass pass, float level) {
  Random random(pass.data.size() + to_size(pass.tokens[0]));
  pass.for_each([&](Index tile, Index r, Index t) {
    // In odd rows the maximum rises from tile to tile, and in even ones it falls.
    const auto slope = static_cast<float>(r % 2 == 1 ? 5 * tile : -5 * tile);
    pass.at(tile, r, t) = t % 7 == 6 ? hidden_score : level + slope + 3 * random.normal();
  });
  Pass weights = pass;
  weights.weigh(state);
  pass.for_each([&](Index tile, Index r, Index t) {
    const double score = pass.at(tile, r, t);
    const float weight = weights.at(tile, r, t);
    const double exact = std::exp2(score - state.rows.maximum(r));
    ASSERT_NEAR(weight, exact, 4e-6 * exact) << "tile " << tile << ", row " << r << ", token " << t;
    ASSERT_LE(weight, 256);
    Unscaled& row = expected[to_size(r)];
    const double unscaled = std::exp2(score);
    row.sum += unscaled;
    for (Index d = 0; d < output_floats; ++d) {
      const float value = static_cast<float>((d + 3 * t + tile) % 11) / 11;
      state.rows.output(r)[d] += weight * value;
      row.outputs[d] += unscaled * value;
    }
    for (Index past = t + 1; t + 1 == pass.tokens[to_size(tile)] && past % 16 != 0; ++past) {
      ASSERT_EQ(weights.at(tile, r, past), 0);
    }
  });
}

TEST(SoftmaxKernels, AClearedStateHasNoWeightAndNoOutput) {
  const State state(5);
  for (Index r = 0; r < 5; ++r) {
    EXPECT_EQ(state.total(r), 0);
    EXPECT_EQ(state.rows.maximum(r), detail::initial_maximum);
    EXPECT_EQ(std::count(state.rows.output(r), state.rows.sums(r), 0.0F), output_floats);
  }
}

TEST(SoftmaxKernels, WeighPassesWhoseMaximaRiseAndFall) {
  for (Index tokens = 1; tokens <= tile_tokens && !HasFailure(); ++tokens) {
    SCOPED_TRACE(tokens);
    const Index rows = 1 + tokens % 6;
    const State state(rows);
    std::vector<Unscaled> expected(to_size(rows));
    for (const float level : {-200.0F, -197.0F, -180.0F, -190.0F}) {
      add_pass(state, expected, {{tokens, 64, 65 - tokens}, rows}, level);
      expect_state(state, expected);
    }
  }
}

TEST(SoftmaxKernels, TheLargestScoreMayLieAnywhere) {
  for (Index top = 0; top < 2 * tile_tokens - 5; ++top) {
    const State state(1);
    Pass pass{{64, 59}, 1};
    pass.for_each([&](Index i, Index, Index t) { pass.at(i, 0, t) = 64 * i + t == top ? 500 : 0; });
    pass.weigh(state);
    ASSERT_EQ(state.rows.maximum(0), 500) << top;
    ASSERT_EQ(state.total(0), 1) << top;
  }
}

TEST(SoftmaxKernels, HiddenScoresWeighNothingAndOthersThatAreNotFiniteGiveNaN) {
  constexpr float scores[] = {hidden_score, not_a_number, infinite, -infinite};
  const State state(4);
  Pass pass{{21}, 4};
  pass.for_each(
      [&](Index, Index r, Index t) { pass.at(0, r, t) = r == 0 || t == 17 ? scores[r] : 1; });
  pass.weigh(state);
  EXPECT_EQ(state.total(0), 0);
  for (Index r = 1; r < 4; ++r) EXPECT_TRUE(std::isnan(state.total(r))) << scores[r];
}

TEST(SoftmaxKernels, MergingGivesTheStateOverTheTokensOfBoth) {
  constexpr Index rows = 5;
  constexpr float none = -infinite;
  constexpr std::pair<float, float> levels[] = {{0, 2}, {0, 12}, {12, 0}, {none, -300}, {9, none}};
  for (const auto& [own, others] : levels) {
    const State state(rows);
    const State other(rows);
    std::vector<Unscaled> expected(rows);
    if (own != none) add_pass(state, expected, {{64, 30}, rows}, own);
    if (others != none) add_pass(other, expected, {{41}, rows}, others);
    kernels().merge(state.rows, other.rows);
    expect_state(state, expected);
  }
}

/// A row of a tile, on which `change(scores, tokens)` must do what `formula(score, t)` says.
template <class Change, class Formula>
void check_scores(Change change, Formula formula) {
  const Guarded memory(tile_tokens * Index{sizeof(float)});
  auto* const scores = reinterpret_cast<float*>(memory.data());
  const Tensor given = Random(1).tensor(1, 1, tile_tokens);
  for (Index tokens = 1; tokens <= tile_tokens; ++tokens) {
    for (Index t = 0; t < tile_tokens; ++t) scores[t] = 20 * given.at(0, 0, t);
    change(scores, tokens);
    for (Index t = 0; t < tokens; ++t) {
      const double expected = formula(double{20 * given.at(0, 0, t)}, t);
      ASSERT_NEAR(scores[t], expected, 1e-6 * (std::abs(expected) + 10)) << t << " of " << tokens;
    }
  }
}

TEST(ScoreKernels, HideAnyRange) {
  for (Index first = 0; first <= tile_tokens; ++first) {
    for (Index end = first; end <= tile_tokens; ++end) {
      std::vector<float> scores(tile_tokens + most_lanes, 1);
      std::vector<float> expected = scores;
      std::fill(scores.begin() + first, scores.begin() + end, not_a_number);
      std::fill(expected.begin() + first, expected.begin() + end, hidden_score);
      kernels().hide_scores(scores.data(), {first, end});
      ASSERT_EQ(scores, expected);
    }
  }
}

TEST(ScoreKernels, CapAllButWhatIsNotFinite) {
  for (const float cap : {2.0F, 50.0F}) {
    check_scores([&](float* scores, Index tokens) { kernels().cap_scores(scores, tokens, cap); },
                 [&](double score, Index) { return cap * std::tanh(score / cap); });
  }
  float scores[tile_tokens] = {infinite, -infinite, not_a_number};
  kernels().cap_scores(scores, 3, 50);
  EXPECT_EQ(scores[0], infinite);
  EXPECT_EQ(scores[1], -infinite);
  EXPECT_TRUE(std::isnan(scores[2]));
}

TEST(ScoreKernels, SlopeAwayFromTheQueryOnBothSides) {
  for (const Index away : {-1000, -21, 0, 5}) {
    check_scores(
        [&](float* scores, Index tokens) { kernels().slope_scores(scores, tokens, 0.375F, away); },
        [&](double x, Index t) { return x - 0.375 * static_cast<double>(std::abs(away + t)); });
  }
}

TEST(ScoreKernels, AddABiasInNaturalUnits) {
  Tensor bias = Random(2).tensor(1, 1, tile_tokens);
  bias.data[5] = bias.data[62] = -infinite;
  bias.data[18] = std::numeric_limits<float>::lowest();
  check_scores(
      [&](float* scores, Index tokens) { kernels().bias_scores(scores, tokens, bias.data.data()); },
      [&](double score, Index t) -> double {
        if (bias.at(0, 0, t) == -infinite) return hidden_score;
        return std::max<double>(score + bias.at(0, 0, t) / std::log(2.0), detail::lowest_bias);
      });
  float scores[tile_tokens] = {not_a_number, 1, 1};
  const float odd[tile_tokens] = {-infinite, not_a_number, -not_a_number};
  kernels().bias_scores(scores, 3, odd);
  EXPECT_EQ(scores[0], hidden_score);
  EXPECT_TRUE(std::isnan(scores[1]) && std::isnan(scores[2]));
}

TEST(ScoreKernels, LoadAMaskAndCountWhatItHides) {
  constexpr Index room = 3 * tile_tokens;
  const Guarded memory(room);
  Random random(1);
  for (Index i = 0; i < room; ++i) {
    memory.data()[i] = static_cast<std::byte>(random.between(0, 1) * random.between(1, 255));
  }
  for (const Index stride : {0, 1, 3}) {
    for (Index count = 1; count <= tile_tokens; ++count) {
      std::byte* const mask = memory.data() + room - 1 - (count - 1) * stride;
      std::vector<float> bias(tile_tokens, 1);
      std::vector<float> expected = bias;
      for (Index t = 0; t < detail::round_up(count, kernels().lanes); ++t) {
        expected[to_size(t)] = t < count && mask[t * stride] == std::byte{0} ? -infinite : 0;
      }
      kernels().load_mask(mask, stride, count, bias.data());
      ASSERT_EQ(bias, expected) << count << " with a stride of " << stride;
      std::fill(expected.begin() + count, expected.end(), 0);
      const auto [biased, hidden] = kernels().load_tile_bias({mask, Precision::f32, stride},
                                                             /*is_mask=*/true, count, bias.data());
      ASSERT_EQ(bias, expected) << count << " with a stride of " << stride;
      ASSERT_EQ(hidden, std::ranges::count(bias, -infinite));
      ASSERT_EQ(biased, hidden);
    }
  }
  float odd[tile_tokens] = {infinite, not_a_number, -not_a_number, -3e38F, -0.0F, -infinite};
  const auto [biased, hidden] =
      kernels().load_tile_bias(detail::float_row(odd), /*is_mask=*/false, tile_tokens, odd);
  EXPECT_EQ(biased, 5);
  EXPECT_EQ(hidden, 1);
}

TEST(ScoreKernels, ExponentiateWithinTheCallersMemory) {
  const Guarded memory(tile_tokens * Index{sizeof(float)});
  for (Index count = 1; count <= tile_tokens; ++count) {
    float* const scores = reinterpret_cast<float*>(memory.data()) + tile_tokens - count;
    const auto score = [](Index t) { return t == 9 ? hidden_score : static_cast<float>(t) / 8; };
    for (Index t = 0; t < count; ++t) scores[t] = score(t);
    kernels().exponentiate(scores, count, 6, 0.75F);
    for (Index t = 0; t < count; ++t) {
      const double expected = 0.75 * std::exp2(double{score(t)} - 6);
      ASSERT_NEAR(scores[t], expected, 4e-7 * expected) << t << " of " << count;
    }
  }
}

}  // namespace
}  // namespace kvattn::tests::softmax
