// `append_and_attend`: what its queries see, in any batch and with any options.
#include "support/decoding.hpp"

namespace kvattn::tests {
namespace {

class Step : public DecodingTest {
 protected:
  /// The outputs of one step that takes the prompt's tokens from `first` on.
  Tensor step(Index first, const Request& request, const Options& options = exact) {
    cache_ = start(first);
    const Tokens tokens = tokens_.slice(first, request.queries);
    Tensor outputs(request.queries, query_heads, 32);
    append_and_attend(cache_, {request}, tokens.keys, tokens.values,
                      queries_.slice(first, request.queries), outputs, options, Threads{2});
    return outputs;
  }

  /// A mask for the queries from `first` up to `end`: causal, but for the tokens of an `image`.
  static std::vector<float> mask(Index first, Index end, float hidden, detail::Range image = {}) {
    std::vector<float> all;
    for (Index query = first; query < end; ++query) {
      const Index seen = image.contains(query) ? image.end : query + 1;
      for (Index key = 0; key < end; ++key) all.push_back(key < seen ? 0 : hidden);
    }
    return all;
  }

  static constexpr Options masked{.causal = false, .arithmetic = Arithmetic::exact};
  AnyPagedCache cache_ = start(0);
};

TEST_P(Step, GivesWhatDecodingGivesAndStoresWhatAppendingStores) {
  const Tensor expected = decoded(0, longest);
  for (const auto& [first, count] : {std::pair<Index, Index>{0, 512},
                                     {1, 1},
                                     {60, 64},
                                     {63, 65},
                                     {127, 300},
                                     {128, 128},
                                     {200, 700},
                                     {300, 0}}) {
    SCOPED_TRACE(::testing::Message() << count << " after " << first);
    expect_alike(step(first, {.queries = count}), expected.slice(first, count));
    expect_same_bits(stored(cache_, 0), stored(start(first + count), 0));
  }
}

TEST_P(Step, TakesTheOptionsOfAttention) {
  const Tensor numbers = random_.tensor(1, 1, query_heads);
  const std::array slopes{0.01F, 0.02F, 0.0F, 0.1F};
  Tensor lse(400, query_heads, 1);
  Options options{.window = 150,
                  .keep_first = 3,
                  .softcap = 5,
                  .alibi_slopes = slopes,
                  .sinks = numbers.data,
                  .arithmetic = Arithmetic::exact};
  const Tensor expected = decoded(70, 400, options);
  options.lse = lse.data;
  const Index heads[] = {2};
  Tensor weights(400, 1, 470, 1e30F);
  const Request request{.queries = 400,
                        .weights = {.data = weights.data, .heads = heads, .keys = 470}};
  expect_alike(step(70, request, options), expected);

  for (const Index query : {0, 57, 200, 399}) {
    const AnyPagedCache cache = start(70 + query + 1);
    Tensor own_lse(1, query_heads, 1);
    Tensor own_weights(1, 1, 470);
    Tensor outputs(1, query_heads, 32);
    options.lse = own_lse.data;
    attend(cache, {{.weights = {own_weights.data, heads, 470}}}, queries_.slice(70 + query, 1),
           outputs, options);
    expect_alike(lse.slice(query, 1), own_lse);
    expect_alike(weights.slice(query, 1), own_weights);
  }
}

TEST_P(Step, ACausalMaskOrSelectionIsAsGoodAsTheFlag) {
  const Tensor expected = decoded(30, 400);
  for (const float hidden : {detail::minus_infinity, -0x1.fffffep127F, -1e4F}) {
    const std::vector<float> causal = mask(30, 430, hidden);
    const Bias array = bias(causal.data(), 400, 1, 430);
    expect_alike(step(30, {.queries = 400, .bias = array}, masked), expected);
    expect_alike(step(30, {.queries = 400, .position = -400, .bias = array}, masked), expected);
  }
  std::vector<char> shown;
  std::vector<std::int32_t> entries;
  for (const float x : mask(30, 430, -1)) {
    entries.push_back(x == 0 ? static_cast<std::int32_t>(shown.size() % 430) : -1);
    shown.push_back(x == 0 ? 1 : 0);
  }
  expect_alike(step(30, {.queries = 400, .bias = bias<bool>(shown.data(), 400, 1, 430)}, masked),
               expected);
  expect_alike(step(30, {.queries = 400, .selection = {entries, 430}}, masked), expected);
}

TEST_P(Step, PaddingThatSeesNothingDoesNotUndoTheRounds) {
  const auto outputs_with = [&](float hidden) {
    std::vector<float> padded = mask(0, 512, hidden);
    for (std::size_t i = 0; i < padded.size(); ++i) padded[i] = i % 512 < 16 ? hidden : padded[i];
    return step(0, {.queries = 512, .bias = bias(padded.data(), 512, 1, 512)}, masked)
        .slice(16, 496);
  };
  const Tensor expected = outputs_with(detail::minus_infinity);
  for (const float hidden : {-0x1.fffffep127F, -1e9F, -1e4F}) {
    expect_alike(outputs_with(hidden), expected);
  }
}

TEST_P(Step, TokensThatSeeEachOtherAreNotCutApart) {
  // With equal keys, a query's weights tell which it saw, however they are stored.
  std::ranges::fill(tokens_.keys.data, 0.0F);
  const Index heads[] = {0};
  Tensor weights(600, 1, 610);
  const auto expect_seen = [&](Request request, const Options& options, const auto& count_of) {
    request.weights = {weights.data, heads, 610};
    step(10, request, options);
    for (Index query = 0; query < 600; ++query) {
      ASSERT_EQ(std::ranges::count_if(weights.row(query, 0), [](float w) { return w > 0; }),
                count_of(10 + query))
          << query;
    }
  };
  for (const detail::Range image : {detail::Range{100, 140}, {120, 420}, {10, 610}}) {
    const std::vector<float> array = mask(10, 610, detail::minus_infinity, image);
    expect_seen({.queries = 600, .bias = bias(array.data(), 600, 1, 610)}, masked,
                [&](Index at) { return image.contains(at) ? image.end : at + 1; });
  }
  expect_seen({.queries = 600}, masked, [](Index) { return 610; });
  expect_seen({.queries = 600}, {.causal = false, .lookahead = 200},
              [](Index at) { return std::min<Index>(610, at + 201); });
  // A bias that is low for all keys hides none.
  const float low = -2e4F;
  expect_seen({.queries = 600, .bias = bias(&low, 1, 1, 1)}, masked, [](Index) { return 610; });
}

TEST_P(Step, TextAroundAnImageIsAsInDecoding) {
  const Tensor expected = decoded(0, 700);
  const std::vector<float> array = mask(0, 700, detail::minus_infinity, {200, 456});
  const Tensor outputs = step(0, {.queries = 700, .bias = bias(array.data(), 700, 1, 700)}, masked);
  expect_alike(outputs.slice(0, 200), expected.slice(0, 200));
  expect_alike(outputs.slice(456, 244), expected.slice(456, 244));
}

TEST_P(Step, ADraftTreeIsAsWithAttend) {
  const Index parents[] = {-1, -1, 0, 2, 1};
  const Request request{.queries = 5, .parents = parents};
  const Tensor outputs = step(253, request);
  Tensor expected = outputs;
  attend(cache_, {request}, queries_.slice(253, 5), expected, exact);
  expect_same_bits(outputs, expected);
}

TEST_P(Step, ARequestHasTheSameBitsInAnyBatchAndCache) {
  const Request batch[] = {{2, 300}, {0, 1}, {3, 0}, {1, 130}};
  AnyDenseCache cache = make_cache(GetParam().keys, GetParam().values, shape_, {4, 512, false});
  Tokens tokens = tokens_.slice(0, 0);
  Tensor queries = queries_.slice(0, 0);
  Tensor expected = queries;
  for (const Request& request : batch) {
    const Index first = 63 * request.sequence;
    append(cache, request.sequence, tokens_.slice(0, first));
    tokens.extend(tokens_.slice(first, request.queries));
    queries.extend(queries_.slice(first, request.queries));
    expected.extend(step(first, {.queries = request.queries}, {}));
  }
  Tensor outputs = queries;
  append_and_attend(cache, batch, tokens.keys, tokens.values, queries, outputs, Threads{3});
  expect_same_bits(outputs, expected);
}

INSTANTIATE_TEST_SUITE_P(Tails, Step, ::testing::ValuesIn(stores_with_tails),
                         ::testing::PrintToStringParamName());

TEST(PlainStep, HasTheBitsOfAnAppendAndAnAttend) {
  Random random(2);
  const StoreChoice latent{BF16::format, Order<0, 2, 1, 3>::layout};
  for (const StorePair& stores : {StorePair{{U8<16>::format}, {S4<16>::format}},
                                  {latent, {latent.format, latent.layout, true}}}) {
    const Shape shape{2, 32, 16};
    const Tokens tokens = random.tokens(300, shape);
    const ConstRows values = stores.values.shared ? ConstRows{} : tokens.values;
    const Tensor queries = random.tensor(300, 2, 32);
    AnyDenseCache cache = make_cache(stores.keys, stores.values, shape, {2, 300, false});
    Tensor outputs(300, 2, 16);
    Tensor expected = outputs;
    append_and_attend(cache, 0, tokens.keys, values, queries, outputs, {.scale = 0.2F});
    cache.append(1, tokens.keys, values);
    attend(cache, 1, queries, expected, {.scale = 0.2F});
    expect_same_bits(outputs, expected);
  }
}

}  // namespace
}  // namespace kvattn::tests
