// The conformance checks of masks, windows, sinks and the rest, in random combinations.
#pragma once

#include <kvattn/attention/merge.hpp>
#include <kvattn/testing/features.hpp>
#include <kvattn/testing/subject.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The errors of all three results, pooled over requests.
struct FeatureAccuracy {
  Accuracy outputs;
  Accuracy lse;
  Accuracy weights;

  void add(const Tensor& got, std::span<const float> got_lse, std::span<const float> got_weights,
           const Reference& ideal, const Reference& expected) {
    outputs.add(got.data, ideal.outputs, expected.outputs);
    weights.add(got_weights, ideal.weights, expected.weights);
    for (std::size_t i = 0; i < got_weights.size(); ++i) {
      if (expected.weights[i] == 0 && got_weights[i] != 0) {
        FAIL() << "hidden weight " << i << " is not 0";
      }
    }
    for (std::size_t i = 0; i < got_lse.size(); ++i) {
      ASSERT_EQ(is_minus_infinity(got_lse[i]), !expected.lse[i]) << "the lse of row " << i;
      if (!expected.lse[i]) continue;
      // An error in a logarithm is a relative error in the sum.
      lse.add(std::array{static_cast<float>(1 + (got_lse[i] - *expected.lse[i]))},
              std::array{1 + (ideal.lse[i].value_or(0) - *expected.lse[i])}, std::array{1.0});
    }
  }
};

/// Runs a batch on new queries. Each request must also give the same bits alone, on one thread, and
/// without its lse and weights.
inline void measure_features(Subject& subject, const Features& features,
                             FeatureAccuracy& accuracy) {
  const Options& options = features.options;
  std::ranges::fill(options.lse, 1e30F);
  for (const Request& request : features.batch) std::ranges::fill(request.weights.data, 1e30F);
  const Tensor queries = subject.new_queries(count_rows(features.batch));
  const Tensor outputs = subject.attend(features.batch, queries, options);
  Index first = 0;
  for (const Request& request : features.batch) {
    const Tensor own = queries.slice(first, request.queries);
    const Tensor answer = outputs.slice(first, request.queries);
    const auto lse = options.lse.empty() ? options.lse
                                         : options.lse.subspan(to_size(first * queries.heads),
                                                               to_size(own.tokens * queries.heads));
    accuracy.add(answer, lse, request.weights.data,
                 Reference(own, subject.appended(request.sequence), options, request),
                 Reference(own, subject.stored(request.sequence), options, request));
    Request bare = request;
    bare.weights = {};
    Options quiet = subject.completed(options);
    quiet.lse = {};
    Tensor alone = subject.new_outputs(request.queries);
    attend(subject.cache().view(), {bare}, own, alone, quiet);
    expect_same_bits(alone, answer);
    first += request.queries;
  }
}

/// Checks one random combination of features, on sequences that are filled already.
inline void expect_features_work(Subject& subject, std::span<const Index> lengths,
                                 Required required = Required::nothing) {
  const Features features(subject.random, lengths, subject.query_heads, subject.shape, required);
  FeatureAccuracy accuracy;
  for (Index rows = 0; rows < subject.enough_queries(); rows += count_rows(features.batch)) {
    measure_features(subject, features, accuracy);
  }
  for (const auto& [name, part] : {std::pair("outputs", accuracy.outputs),
                                   {"lse", accuracy.lse},
                                   {"weights", accuracy.weights}}) {
    SCOPED_TRACE(name);
    subject.expect_accurate(part, features.options.arithmetic);
  }
}

inline void draw_features(Subject& subject, int draws, Required required) {
  const Index lengths[] = {330, 70, 5};
  subject.reset(3, 330);
  subject.append({{0, 330}, {1, 70}, {2, 5}}, subject.new_tokens(405));
  for (int draw = 0; draw < draws; ++draw) {
    SCOPED_TRACE("draw " + std::to_string(draw));
    expect_features_work(subject, lengths, required);
  }
}

inline void combines_features(Subject& subject) { draw_features(subject, 3, Required::nothing); }
inline void verifies_draft_trees(Subject& subject) { draw_features(subject, 1, Required::tree); }
inline void attends_to_selected_keys(Subject& subject) {
  draw_features(subject, 2, Required::selection);
}

inline void merges_partial_results(Subject& subject) {
  subject.reset(1, 150);
  subject.append(0, subject.new_tokens(150));
  const Tensor queries = subject.new_queries(subject.enough_queries() + 40);
  const Tensor sinks = subject.random.tensor(1, subject.query_heads, 1);
  const Options whole = subject.completed({.sinks = sinks.data});
  std::vector<Tensor> outputs;
  std::vector<Tensor> lse;
  // The first queries see nothing of the second part.
  for (const Range keys : {Range{0, 131}, Range{131, 150}}) {
    Options options = whole;
    if (keys.first > 0) options.sinks = {};
    options.lse = lse.emplace_back(queries.tokens, queries.heads, 1).data;
    const Request request{.queries = queries.tokens, .first_key = keys.first, .end_key = keys.end};
    outputs.push_back(subject.attend({request}, queries, options));
  }
  merge({{outputs[0], lse[0].data}, {outputs[1], lse[1].data}}, outputs[0], lse[0].data);
  FeatureAccuracy accuracy;
  accuracy.add(outputs[0], lse[0].data, {}, Reference(queries, subject.appended(0), whole),
               Reference(queries, subject.stored(0), whole));
  subject.expect_accurate(accuracy.outputs);
  subject.expect_accurate(accuracy.lse);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
