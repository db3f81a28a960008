// The cache, shape and executor under test, behind one interface so that checks compile once.
#pragma once

#include <kvattn/attention/attend.hpp>
#include <kvattn/testing/accuracy.hpp>
#include <kvattn/testing/inputs.hpp>

#include <gtest/gtest.h>

#include <functional>

namespace kvattn::testing {

/// A layer for which to run the suite.
struct Layer {
  Shape shape = {};
  Index query_heads = 0;  // 0 means shape.heads
};

}  // namespace kvattn::testing

namespace kvattn::detail::inline KVATTN_ABI {

/// A cache of any type. The functions share its ownership.
struct TestedCache {
  std::function<void(Batch, const ConstRows& keys, const ConstRows& values, ExecutorRef)> append;
  std::function<Index(Index sequence)> length;
  std::function<void(Index sequence, Index length)> truncate;
  std::function<void(Index sequence, Index first, const Rows& keys, const Rows& values)> read;
  std::function<CacheView()> view;
};

using CacheMaker = std::function<TestedCache(const Shape&, Index sequences, Index capacity)>;

/// The fixture of a check. It records what was appended, to compute the expected results.
class Subject {
 public:
  Subject(CacheMaker maker, const testing::Layer& layer, ExecutorRef threads)
      : shape(resolved(layer.shape)),
        query_heads(layer.query_heads == 0 ? shape.heads : layer.query_heads),
        executor(threads),
        maker_(std::move(maker)) {}

  const Shape shape;
  const Index query_heads;
  const ExecutorRef executor;
  Random random{1};

  /// Starts again with an empty cache.
  void reset(Index sequences, Index capacity) {
    cache_ = maker_(shape, sequences, capacity);
    appended_.assign(to_size(sequences), new_tokens(0));
  }

  TestedCache& cache() { return cache_; }
  Tokens new_tokens(Index count) { return random.tokens(count, shape); }
  Tensor new_queries(Index count) { return random.tensor(count, query_heads, shape.key_dim); }

  /// Filled with a number that no right answer has, in case some are not written.
  Tensor new_outputs(Index count) const { return {count, query_heads, shape.value_dim, 1e30F}; }

  /// The largest magnitude that both sides take.
  float largest() const {
    const CacheView view = cache_.view();
    return std::min(stated(view.keys.info->precision).largest,
                    stated(view.values.info->precision).largest);
  }

  bool has_compact_store() const {
    const CacheView view = cache_.view();
    return stated(view.keys.info->precision).compact || stated(view.values.info->precision).compact;
  }

  bool shares_values() const { return cache_.view().values.is_shared_with_keys(); }

  /// Adds the default scale if values are shared with keys, as attention then requires one. The
  /// references are over what `read` returns, so every query must take the tokens that way.
  Options completed(Options options = {}) const {
    options.accept_coded_past = true;
    if (shares_values() && !options.scale) {
      options.scale = 1 / std::sqrt(static_cast<float>(shape.key_dim));
    }
    return options;
  }

  void append(Batch batch, Tokens tokens) {
    cache_.append(batch, tokens.keys, tokens.values, executor);
    for (Index i = 0; shares_values() && i < tokens.size() * shape.heads; ++i) {
      std::copy_n(tokens.keys.data.begin() + i * shape.key_dim, shape.value_dim,
                  tokens.values.data.begin() + i * shape.value_dim);
    }
    Index first = 0;
    for (const Request& request : batch) {
      appended_[to_size(request.sequence)].extend(tokens.slice(first, request.queries));
      first += request.queries;
    }
  }
  void append(Index sequence, const Tokens& tokens) { append({{sequence, tokens.size()}}, tokens); }

  void truncate(Index sequence, Index length) {
    cache_.truncate(sequence, length);
    appended_[to_size(sequence)] = appended(sequence).slice(0, length);
  }

  const Tokens& appended(Index sequence) const { return appended_[to_size(sequence)]; }

  Tokens stored(Index sequence) const {
    const Index length = cache_.length(sequence);
    Tokens tokens{{length, shape.heads, shape.key_dim}, {length, shape.heads, shape.value_dim}};
    cache_.read(sequence, 0, tokens.keys, tokens.values);
    return tokens;
  }

  Tensor attend(Batch batch, const Tensor& queries, const Options& options = {}) const {
    Tensor outputs = new_outputs(queries.tokens);
    kvattn::attend(cache_.view(), batch, queries, outputs, completed(options), executor);
    return outputs;
  }
  Tensor attend(Index sequence, const Tensor& queries, const Options& options = {}) const {
    return attend({{sequence, queries.tokens}}, queries, options);
  }

  /// Enough queries that their pooled error is steady, and not the luck of one row.
  Index enough_queries() const { return ceil_div(64, query_heads); }

  void measure(Accuracy& accuracy, Index sequence, const Tensor& queries,
               const Options& options = {}) const {
    accuracy.add(attend(sequence, queries, options), queries, appended(sequence), stored(sequence),
                 options);
  }

  void expect_accurate(const Accuracy& accuracy, Arithmetic arithmetic = Arithmetic::fast,
                       bool harsh = false) const {
    const CacheView view = cache_.view();
    EXPECT_LE(
        accuracy.arithmetic.value(),
        accuracy.allowed(view.keys.info->precision, view.values.info->precision, arithmetic, harsh))
        << "relative error against float64 attention over what read returns";
  }

  void expect_accurate(Index sequence, const Tensor& queries, const Options& options = {},
                       bool harsh = false) const {
    Accuracy accuracy;
    measure(accuracy, sequence, queries, options);
    expect_accurate(accuracy, options.arithmetic, harsh);
  }

 private:
  CacheMaker maker_;
  TestedCache cache_;
  std::vector<Tokens> appended_;
};

inline void expect_same_bits(const Tensor& got, const Tensor& expected) {
  EXPECT_TRUE(got.bits() == expected.bits()) << "the bits differ";
}

inline void expect_same_bits(const Tokens& got, const Tokens& expected) {
  expect_same_bits(got.keys, expected.keys);
  expect_same_bits(got.values, expected.values);
}

/// Expects `call` to throw a `Kind` whose message has `words`. Without exceptions it would abort,
/// so it is not made.
template <class Kind = ArgumentError>
void expect_refused([[maybe_unused]] const char* words,
                    [[maybe_unused]] const std::function<void()>& call) {
#ifdef __cpp_exceptions
  try {
    call();
    ADD_FAILURE() << "expected an error with: " << words;
  } catch (const Kind& error) {
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, words, error.what());
  }
#endif
}

}  // namespace kvattn::detail::inline KVATTN_ABI
