// Programs fill public structs by position, or by names that must be in order, so a new field goes
// at the end. Here they are filled by position and read by name.
#include <kvattn/kvattn.hpp>
#include <kvattn/testing/conformance.hpp>

#include <gtest/gtest.h>

namespace kvattn::tests {
namespace {

TEST(FieldOrder, OfSizes) {
  const testing::Layer layer{{1, 2, 3}, 4};
  const Shape& shape = layer.shape;
  EXPECT_EQ((Axes{shape.heads, shape.key_dim, shape.value_dim, layer.query_heads}),
            (Axes{1, 2, 3, 4}));
  const DenseSize dense{2, 4, false};
  EXPECT_TRUE(dense.sequences == 2 && dense.capacity == 4 && !dense.huge_pages);
  const PagedSize paged{4, 16, 8, 1, 2, false, 3};
  EXPECT_TRUE(paged.pages == 4 && paged.page_size == 16 && paged.window == 8 &&
              paged.keep_first == 1 && paged.slack == 2 && !paged.huge_pages &&
              paged.sequences == 3);
  const PageBytes bytes{1, 2, 3};
  EXPECT_TRUE(bytes.keys == 1 && bytes.values == 2 && bytes.alignment == 3);
}

TEST(FieldOrder, OfTheCallersMemory) {
  const RowStrides strides{3, 2, 1};
  EXPECT_TRUE(strides.token == 3 && strides.head == 2 && strides.dim == 1);
  Half halves[2];
  const ConstRows view{halves, Precision::f16, 1, 2, 3, 4, 5, 6};
  EXPECT_TRUE(view.data == halves && view.precision == Precision::f16);
  EXPECT_EQ((Axes{view.tokens, view.heads, view.dim}), (Axes{1, 2, 3}));
  EXPECT_EQ((Axes{view.token_stride, view.head_stride, view.dim_stride}), (Axes{4, 5, 6}));
  const Scales planes{halves, halves + 1, {4, 3, 2, 1}};
  EXPECT_TRUE(planes.scales.data == halves && planes.offsets.data == halves + 1);
  EXPECT_EQ(planes.strides, (Axes{4, 3, 2, 1}));

  std::byte memory[2] = {};
  const PagePool pool{memory, std::span(memory).first(1), 3, 16, 5};
  EXPECT_TRUE(pool.keys.size() == 2 && pool.values.size() == 1 && pool.pages == 3 &&
              pool.page_size == 16 && pool.stride == 5);
  const Index lengths[] = {2};
  const std::int32_t entries[] = {1};
  const std::int32_t begins[] = {0, 1};
  const CacheView cache{{}, {}, lengths, {entries, 7, begins}};
  EXPECT_TRUE(cache.lengths.data() == lengths && cache.tables.entries.data() == entries &&
              cache.tables.stride == 7 && cache.tables.begins.data() == begins);
}

TEST(FieldOrder, OfOptions) {
  const float slopes[] = {0};
  const float sinks[] = {0};
  float lse[1] = {};
  const Options options{0.5F,           false, 2,    3, 4, 5, slopes, sinks, lse, Arithmetic::exact,
                        Prefetch::none, true,  0.25F};
  EXPECT_TRUE(options.scale == 0.5F && !options.causal && options.window == 2 &&
              options.lookahead == 3 && options.keep_first == 4 && options.softcap == 5);
  EXPECT_TRUE(options.alibi_slopes.data() == slopes && options.sinks.data() == sinks &&
              options.lse.data() == lse);
  EXPECT_TRUE(options.arithmetic == Arithmetic::exact && options.prefetch == Prefetch::none);
  EXPECT_TRUE(options.accept_coded_past && options.sample_below == 0.25F);
  const Partial part{rows(slopes, 1, 1, 1), sinks};
  EXPECT_TRUE(part.outputs.data == slopes && part.lse.data() == sinks);
}

TEST(FieldOrder, OfRequests) {
  const BiasStrides strides{4, 2, 1};
  EXPECT_TRUE(strides.query == 4 && strides.head == 2 && strides.key == 1);
  float shares[2] = {};
  const Index heads[] = {0};
  const Weights weights{shares, heads, 2, 9};
  EXPECT_TRUE(weights.data.data() == shares && weights.heads.data() == heads && weights.keys == 2 &&
              weights.first_key == 9);
  const std::int32_t entries[] = {4, -1, 0};
  const Selection selection{entries, 3, 2, true};
  EXPECT_TRUE(selection.entries.data() == entries && selection.count == 3 && selection.block == 2 &&
              selection.per_head);

  const bool hidden[] = {false};
  const Bias mask = bias(hidden, 1, 1, 1, strides).starting_at(8);
  const Index parents[] = {-1};
  const Request request{7, 1, 5, mask, 3, 4, true, weights, parents, selection};
  EXPECT_TRUE(request.sequence == 7 && request.queries == 1 && request.position == 5 &&
              request.bias.first_key == 8 && request.first_key == 3 && request.end_key == 4);
  EXPECT_TRUE(request.causal == true && request.weights.keys == 2 &&
              request.parents.data() == parents && request.selection.count == 3);
}

TEST(FieldOrder, OfAConfiguration) {
  const CacheConfig config{
      Precision::bf16, Precision::s8,       Precision::u4,       8,    WholeHead,
      Tiled{},         Order<0, 2, 1, 3>{}, Order<0, 1, 2, 3>{}, false};
  EXPECT_EQ(config, CacheConfig::parse(
                        "kv_cache_precision=bf16; key_cache_precision=s8; value_cache_precision=u4;"
                        "key_cache_group_size=8; value_cache_group_size=head;"
                        "kv_cache_layout=tiled; key_cache_layout=0,2,1,3;"
                        "value_cache_layout=0,1,2,3; values_shared_with_keys=false"));
}

TEST(FieldOrder, OfPromptFiles) {
  const std::int32_t ids[] = {5, 6};
  const SaveOptions saving{"model", ids};
  EXPECT_TRUE(saving.model == "model" && saving.tokens.data() == ids);
  const LoadOptions loading{"model", ids};
  EXPECT_TRUE(loading.model == "model" && loading.match->data() == ids);
  const PromptInfo info{1, "model", {5, 6}};
  EXPECT_TRUE(info.length == 1 && info.model == "model" && info.tokens.size() == 2);
}

}  // namespace
}  // namespace kvattn::tests
