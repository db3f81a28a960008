// A prompt, and what its queries give when it is decoded a token at a time.
#pragma once

#include "support/tails.hpp"

namespace kvattn::tests {

class DecodingTest : public ::testing::TestWithParam<StorePair> {
 protected:
  static constexpr Index longest = 900;
  static constexpr Options exact{.arithmetic = Arithmetic::exact};

  /// Its sequence 0 has the prompt's first tokens.
  AnyPagedCache start(Index length, Index window = 0) const {
    AnyPagedCache cache = make_paged_cache(to_config(GetParam().keys, GetParam().values), shape_,
                                           {.pages = 40, .window = window});
    cache.create(0);
    append(cache, 0, tokens_.slice(0, length));
    return cache;
  }

  Tensor decoded(Index first, Index count, const Options& options = exact) const {
    AnyPagedCache cache = start(first);
    Tensor all(0, query_heads, shape_.key_dim);
    for (Index t = first; t < first + count; ++t) all.extend(decode(cache, t, options));
    return all;
  }

  /// Appends the prompt's token `t`, and answers its query.
  Tensor decode(AnyPagedCache& cache, Index t, const Options& options = exact) const {
    Tensor outputs(1, query_heads, shape_.key_dim);
    append(cache, 0, tokens_.slice(t, 1));
    attend(cache, 0, queries_.slice(t, 1), outputs, options);
    return outputs;
  }

  /// One tile that is read from codes in place of f16 is far outside the usual bound.
  static void expect_alike(const Tensor& got, const Tensor& expected, double most = 1e-5) {
    ASSERT_EQ(got.tokens, expected.tokens);
    for (Index t = 0; t < got.tokens; ++t) {
      ASSERT_LT(relative_error(got.slice(t, 1), expected.slice(t, 1)), most) << "query " << t;
    }
  }

  static bool has_8_bit_keys() { return GetParam().keys.format.precision == Precision::u8; }

  static constexpr Index query_heads = 4;
  const Shape shape_{2, 32};
  Random random_{1};
  Tokens tokens_ = random_.tokens(longest, shape_);
  Tensor queries_ = random_.tensor(longest, query_heads, shape_.key_dim);
};

}  // namespace kvattn::tests
