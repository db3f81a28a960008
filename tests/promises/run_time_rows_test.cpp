// The names for rows, biases and views whose type is chosen at run time, and for batches of rows.
#include <kvattn/kvattn.hpp>

#include <gtest/gtest.h>

namespace {

TEST(Promised, RunTimeTypesAndBatchesOfRows) {
  using kvattn::Precision;
  // Two items, as [batch][head][token][dim] with 2 heads, 2 tokens and 1 dim.
  const float stored[] = {1, 2, 3, 4, 5, 6, 7, 8};
  const void* const untyped = stored;
  const auto store =
      kvattn::store_view<kvattn::Order<0, 2, 1, 3>>(untyped, Precision::f32, {2, 2, 2, 1});
  const kvattn::RowStrides strides{.token = 1, .head = 2};
  const kvattn::ConstRows queries =
      batch_of(kvattn::rows(untyped, Precision::f32, 2, 2, 1, strides), 2, 4);
  float results[8] = {};
  const kvattn::Rows outputs =
      batch_of(kvattn::rows(results, Precision::f32, 2, 2, 1, strides), 2, 4);
  const float own_key_only[] = {0, -1e30F, -1e30F, 0};
  const kvattn::Bias mask = kvattn::bias(own_key_only, Precision::f32, 2, 1, 2);
  attend(kvattn::CacheView{store, store},
         {{.sequence = 0, .queries = 2, .bias = mask}, {.sequence = 1, .queries = 2, .bias = mask}},
         queries, outputs);
  for (int i = 0; i < 8; ++i) EXPECT_FLOAT_EQ(results[i], stored[i]);
}

}  // namespace
