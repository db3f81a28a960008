// Masks, windows, sinks, weights and many queries: where they meet, and what they refuse.
#include <cmath>

#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

using detail::infinity;
using detail::not_a_number;

class FeatureTest : public ::testing::Test {
 protected:
  FeatureTest() {
    subject_.reset(2, 1200);
    subject_.append({{0, 1200}, {1, 3}}, subject_.new_tokens(1203));
  }

  Tensor answer(const Request& request, const Options& options = {}) {
    return subject_.attend({request}, queries_.slice(0, request.queries), options);
  }

  const Threads threads_{3};
  Subject subject_ = make_subject({F32::format}, {F32::format}, {{2, 32}, 4}, threads_);
  Tensor queries_ = subject_.new_queries(1200);
};

TEST_F(FeatureTest, OneCallMixesPrefillAndDecodeWithABlockingForEach) {
  const Tensor queries = queries_.slice(0, 501);
  Tensor outputs = subject_.new_outputs(501);
  Plan plan;
  plan.prepare(subject_.cache().view(), {{0, 500}, {1}}, queries, outputs, {.softcap = 30}, 4);
  EXPECT_EQ(plan.blocking(0), "gemm");
  EXPECT_EQ(plan.blocking(1), "gemv");
  EXPECT_EQ(plan.key_kernels(), "tiled/f32");
  expect_refused("request is 2", [&] { plan.blocking(2); });
}

TEST_F(FeatureTest, APrefillsWorkspaceDoesNotGrowWithItsQueries) {
  const auto workspace = [&](Index queries) {
    Plan plan;
    Tensor outputs = subject_.new_outputs(queries);
    plan.prepare(subject_.cache().view(), {{0, queries}}, queries_.slice(0, queries), outputs);
    return plan.workspace_bytes();
  };
  EXPECT_EQ(workspace(1200), workspace(400));
  EXPECT_LT(workspace(1200), 288 * 2048);  // a job's rows, and 2 KiB for each
}

TEST_F(FeatureTest, ChunksOfAPrefillAgreeWithTheWhole) {
  const Tensor whole = answer({0, 1200});
  Tensor chunks(0, 4, 32);
  for (Index first = 0; first < 1200; first += 75) {
    chunks.extend(subject_.attend({{0, 75, first}}, queries_.slice(first, 75)));
  }
  const std::vector<double> expected = detail::reference_attention(queries_, subject_.stored(0));
  for (const Tensor& got : {whole, chunks}) {
    detail::RelativeError error;
    error.add(got.data, expected);
    EXPECT_LT(error.value(), 1e-5);
  }
}

TEST_F(FeatureTest, ATreeMaskCoversOnlyTheDraft) {
  // Two drafts follow token 1197, and neither sees the other.
  const bool tree[] = {true, false, false, true};
  const Tensor both = answer({.queries = 2, .bias = bias(tree, 2, 1, 2).starting_at(1198)});
  const Tokens tokens = subject_.stored(0);
  for (const Index draft : {0, 1}) {
    Tokens path = tokens.slice(0, 1198);
    path.extend(tokens.slice(1198 + draft, 1));
    detail::RelativeError error;
    error.add(both.slice(draft, 1).data,
              detail::reference_attention(queries_.slice(draft, 1), path));
    EXPECT_LT(error.value(), 1e-5);
  }
}

// Tiles where the bias is zero are not given it, whether or not it serves all heads.
TEST_F(FeatureTest, OneNumberInABiasOfZerosCounts) {
  const Tensor queries = queries_.slice(0, 2);
  const Tokens tokens = subject_.stored(0);
  for (const Index heads : {1, 4}) {
    for (Index row = 0; row < 2 * heads; ++row) {
      for (const Index key : {0, 63, 64, 199}) {
        Tensor numbers(2, heads, 200);
        numbers.at(row / heads, row % heads, key) = 100;
        Tensor outputs = subject_.new_outputs(2);
        const Request request{
            .queries = 2, .bias = bias(numbers.data.data(), 2, heads, 200), .end_key = 200};
        attend(subject_.cache().view(), {request}, queries, outputs);
        const Index head = heads == 1 ? 3 : row % heads;
        EXPECT_NEAR(outputs.at(row / heads, head, 0), tokens.values.at(key, head / 2, 0), 1e-5)
            << "key " << key << " of row " << row << ", with " << heads << " heads";
      }
    }
  }
}

TEST_F(FeatureTest, TheLowestFloatMasksWithoutHiding) {
  constexpr float lowest = std::numeric_limits<float>::lowest();
  const float some[] = {0, lowest, lowest};
  expect_same_bits(answer({.sequence = 1, .bias = bias(some, 1, 1, 3)}),
                   answer({.sequence = 1, .end_key = 1}));
  expect_same_bits(answer({.sequence = 1, .bias = bias(&lowest, 1, 1, 1)}),
                   answer({1}, {.scale = 0}));
}

TEST_F(FeatureTest, ABadBiasOrAnInfiniteScoreUnderASoftcapGivesNoNumber) {
  for (const float bad : {not_a_number, -not_a_number, infinity}) {
    const float numbers[] = {0, bad, 0};
    EXPECT_FALSE(std::isfinite(answer({.sequence = 1, .bias = bias(numbers, 1, 1, 3)}).data[0]));
    queries_.data[0] = bad;
    const float sinks[] = {1e30F, 0, 0, 0};
    EXPECT_FALSE(std::isfinite(answer({1}, {.softcap = 5, .sinks = sinks}).data[0]));
    queries_.data[0] = 0;
  }
}

TEST_F(FeatureTest, ASinkOfMinusInfinityIsNone) {
  const std::vector<float> sinks(4, -infinity);
  expect_same_bits(answer({1}, {.sinks = sinks}), answer({1}));
}

TEST_F(FeatureTest, AStepWithEveryFeatureAllocatesNothing) {
  const std::vector<float> numbers(1200, 0.01F);
  const auto four = std::span(numbers).first(4);
  std::vector<float> lse(4);
  std::vector<float> weights(1200);
  const Index head = 3;
  const Tensor query = queries_.slice(0, 1);
  Tensor output = subject_.new_outputs(1);
  const auto step = [&] {
    attend(subject_.cache().view(),
           {{.bias = bias(numbers.data(), 1, 1, 1200), .weights = {weights, {&head, 1}, 1200}}},
           query, output,
           {.window = 900, .softcap = 9, .alibi_slopes = four, .sinks = four, .lse = lse});
    merge({{output, lse}, {output, lse}}, output, lse);
  };
  step();
  const long before = allocation_count();
  step();
  EXPECT_EQ(allocation_count(), before);
}

TEST_F(FeatureTest, RefusesWhatItCannotAnswer) {
  std::vector<float> room(5000, 1);
  const auto floats = [&](std::size_t count) { return std::span(room).first(count); };
  const std::vector<float> bad(4, not_a_number);
  const std::pair<const char*, Options> options[] = {
      {"options.lookahead is -1", {.lookahead = -1}},
      {"options.keep_first is -1", {.keep_first = -1}},
      {"softcap, if it is not 0, is -1", {.softcap = -1}},
      {"softcap, if it is not 0, is nan", {.softcap = not_a_number}},
      {"alibi_slopes has 2 entries; it must have one for each of the 4",
       {.alibi_slopes = floats(2)}},
      {"sinks has 5 entries", {.sinks = floats(5)}},
      {"an ALiBi slope is nan", {.alibi_slopes = bad}},
      {"a sink is nan", {.sinks = bad}},
      {"options.lse is 3; it must be at least 4", {.lse = floats(3)}}};
  for (const auto& each : options) expect_refused(each.first, [&] { answer({}, each.second); });

  const Index heads[] = {1, 1, 4};
  const std::pair<const char*, Request> requests[] = {
      {"position is", {.position = INT64_MIN}},
      {"first_key is -1", {.first_key = -1}},
      {"end_key is 4", {.first_key = 5, .end_key = 4}},
      {"the bias is for 2 queries", {.bias = bias(room.data(), 2, 1, 1200)}},
      {"the bias is for 1 queries and 2 heads", {.bias = bias(room.data(), 1, 2, 1200)}},
      {"it must have 1, or 1200", {.bias = bias(room.data(), 1, 1, 1199)}},
      {"bias.first_key is -1", {.bias = bias(room.data(), 1, 1, 1).starting_at(-1)}},
      {"weights.heads is empty", {.weights = {room, {}, 1200}}},
      {"head 1 twice", {.weights = {room, {heads, 2}, 1200}}},
      {"a head in weights.heads is 4", {.weights = {room, {heads + 2, 1}, 1200}}},
      {"must cover the visible ones, 0 to 1199", {.weights = {room, {heads, 1}, 1200, 1}}},
      {"weights.data is 1199", {.weights = {floats(1199), {heads, 1}, 1200}}}};
  for (const auto& each : requests) expect_refused(each.first, [&] { answer(each.second); });
  expect_refused("bias is null", [] { bias(static_cast<const bool*>(nullptr), 1, 1, 1); });
  EXPECT_EQ(std::ranges::count(room, 1), 5000);
}

TEST(Merge, IgnoresAPartThatSawNothingAndTakesAnyRows) {
  const Tensor garbage(1, 1, 300, not_a_number);
  const std::vector<Half> twos(300, Half(2));
  const float none = -infinity;
  const float some = -1000;
  Tensor output(1, 1, 300);
  float lse = 0;
  merge({{garbage, {&none, 1}}, {rows(twos.data(), 1, 1, 300), {&some, 1}}}, output, {&lse, 1});
  EXPECT_EQ(output.data, std::vector<float>(300, 2));
  EXPECT_EQ(lse, -1000);
  merge({{garbage, {&none, 1}}}, output, {&lse, 1});
  EXPECT_EQ(output.data, std::vector<float>(300, 0));
  EXPECT_EQ(lse, -infinity);
  merge({{output, {&not_a_number, 1}}, {output, {&some, 1}}}, output);
  EXPECT_TRUE(std::isnan(output.data[0]));

  expect_refused("parts is 0", [&] { merge({}, output); });
  expect_refused("a part's lse is 0", [&] { merge({{garbage}}, output); });
  expect_refused("a part's outputs are 1 x 1 x 2", [&] { merge({{Tensor(1, 1, 2)}}, output); });
}

}  // namespace
}  // namespace kvattn::tests
