// The views of ggml's tensors, against the real library.
#include <kvattn/interop/ggml.hpp>

#include <gtest/gtest.h>

#include <cstring>

#include "common/ggml_layer.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

using bench::GgmlLayer;
using bench::LayerShape;

constexpr LayerShape small_layer{
    .sequences = 2, .queries = 3, .tokens = 301, .query_heads = 8, .heads = 2, .dim = 96};

/// What ggml says that a tensor holds.
Tensor dequantized(const ggml_tensor* tensor, Index sequence, Index tokens) {
  Tensor numbers(tokens, tensor->ne[2], tensor->ne[0]);
  const char* const start = GgmlLayer::token_at(tensor, sequence, 0);
  if (tensor->type == GGML_TYPE_F32) {
    std::memcpy(numbers.data.data(), start, numbers.data.size() * sizeof(float));
  } else {
    ggml_get_type_traits(tensor->type)
        ->to_float(start, numbers.data.data(), std::ssize(numbers.data));
  }
  return numbers;
}

struct Filled : GgmlLayer {
  std::vector<Tensor> queries;
  std::vector<Tokens> original;

  Filled(const LayerShape& shape, ggml_type keys, ggml_type values, int threads = 3)
      : GgmlLayer(shape, keys, values, threads) {
    Random random(5);
    for (Index sequence = 0; sequence < shape.sequences; ++sequence) {
      queries.push_back(random.tensor(shape.queries, shape.query_heads, shape.dim));
      original.push_back(random.tokens(shape.tokens, {shape.heads, shape.dim}));
      store(q, sequence, 0, queries.back().data);
      store(k, sequence, 0, original.back().keys.data);
      store(v, sequence, 0, original.back().values.data);
    }
  }

  Tokens held(Index sequence) const {
    const Index tokens = original[0].size();
    return {dequantized(k, sequence, tokens), dequantized(v, sequence, tokens)};
  }

  std::vector<float> ours() const {
    std::vector<Request> batch;
    for (Index sequence = 0; sequence < q->ne[3]; ++sequence) {
      batch.push_back({.sequence = sequence,
                       .queries = q->ne[1],
                       .bias = bias_from_ggml(mask, sequence, q->ne[1])});
    }
    ggml_tensor* const output =
        ggml_new_tensor_4d(context(), GGML_TYPE_F32, v->ne[0], q->ne[2], q->ne[1], q->ne[3]);
    attend(view_from_ggml(k, v), batch, queries_from_ggml(q), outputs_from_ggml(output),
           {.causal = false});
    const auto* const first = static_cast<const float*>(output->data);
    return {first, first + ggml_nelements(output)};
  }

  detail::Accuracy accuracy(std::span<const float> output) const {
    detail::Accuracy all;
    const std::size_t each = output.size() / queries.size();
    for (std::size_t i = 0; i < queries.size(); ++i) {
      all.add(output.subspan(i * each, each), detail::reference_attention(queries[i], original[i]),
              detail::reference_attention(queries[i], held(static_cast<Index>(i))));
    }
    return all;
  }
};

struct Types {
  ggml_type keys;
  ggml_type values;
  const char* key_kernels;
  const char* value_kernels;
};

class Ggml : public ::testing::TestWithParam<Types> {};

INSTANTIATE_TEST_SUITE_P(All, Ggml,
                         ::testing::Values(Types{GGML_TYPE_F32, GGML_TYPE_F32, "f32", "f32"},
                                           Types{GGML_TYPE_F16, GGML_TYPE_F16, "f32", "f32"},
                                           Types{GGML_TYPE_BF16, GGML_TYPE_BF16, "f32", "f32"},
                                           Types{GGML_TYPE_Q8_0, GGML_TYPE_Q8_0, "i16", "i16"},
                                           Types{GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, "i16", "i16"},
                                           Types{GGML_TYPE_Q4_0, GGML_TYPE_Q4_0, "i8", "i16"}));

TEST_P(Ggml, ReadsWhatGgmlReads) {
  const Filled layer(small_layer, GetParam().keys, GetParam().values);
  const CacheView view = view_from_ggml(layer.k, layer.v);
  EXPECT_EQ(stored(view, 1, {0, small_layer.tokens}).keys.data, layer.held(1).keys.data);
  EXPECT_EQ(stored(view, 1, {0, small_layer.tokens}).values.data, layer.held(1).values.data);

  AnyDenseCache copy = make_cache({view.keys.format()}, {view.values.format()},
                                  {small_layer.heads, small_layer.dim}, {1, 512});
  copy_sequence(view, 1, copy, 0);
  EXPECT_EQ(stored(copy.view(), 0, {0, small_layer.tokens}).keys.data, layer.held(1).keys.data);
  EXPECT_EQ(stored(copy.view(), 0, {0, small_layer.tokens}).values.data, layer.held(1).values.data);
}

TEST_P(Ggml, RunsOnTheDirectKernels) {
  const Filled layer(small_layer, GetParam().keys, GetParam().values);
  Tensor outputs(6, small_layer.query_heads, small_layer.dim);
  Plan plan;
  plan.prepare(view_from_ggml(layer.k, layer.v), {{0, 3}, {1, 3}}, queries_from_ggml(layer.q),
               outputs);
  EXPECT_EQ(plan.key_kernels(), std::string("dim-innermost/") + GetParam().key_kernels);
  const bool rounds = GetParam().values == GGML_TYPE_BF16 && detail::has_bf16_products();
  EXPECT_EQ(plan.value_kernels(),
            std::string("dim-innermost/") + (rounds ? "bf16" : GetParam().value_kernels));
}

TEST_P(Ggml, AgreesWithFloat64AndWithGgml) {
  for (const Index queries : {1, 3, 70}) {
    LayerShape shape = small_layer;
    shape.queries = queries;
    const Filled layer(shape, GetParam().keys, GetParam().values);
    const std::vector<float> output = layer.ours();
    const detail::Accuracy ours = layer.accuracy(output);
    const CacheView view = view_from_ggml(layer.k, layer.v);
    EXPECT_LE(ours.arithmetic.value(),
              ours.allowed(view.keys.info->precision, view.values.info->precision));

    const std::span<const float> flash = layer.compute(layer.graph_of(layer.flash_attention()));
    detail::RelativeError difference;
    difference.add(output, std::vector<double>(flash.begin(), flash.end()));
    // In 16 bits, ggml's own arithmetic costs more than the format: it rounds queries and sums.
    const double theirs = layer.accuracy(flash).arithmetic.value();
    EXPECT_LE(theirs, std::max(ours.storage.value(), 4e-3));
    EXPECT_LE(difference.value(), std::max(ours.storage.value(), theirs + 1e-5));
  }
}

TEST_P(Ggml, WhatTheMaskHidesChangesNoBit) {
  const Filled layer(small_layer, GetParam().keys, GetParam().values);
  const std::vector<float> clean = layer.ours();
  for (ggml_tensor* const side : {layer.k, layer.v}) {
    char* const spare = GgmlLayer::token_at(side, 0, small_layer.tokens);
    std::memset(spare, 0xff, to_size(GgmlLayer::token_at(side, 1, 0) - spare));  // NaN in any type
  }
  EXPECT_EQ(layer.ours(), clean);
}

TEST(GgmlViews, TakeTransposedValuesAndAMaskWithSpareRows) {
  Filled layer(small_layer, GGML_TYPE_F16, GGML_TYPE_F16);
  const std::vector<float> plain = layer.ours();
  ggml_context* const context = layer.context();
  layer.v = ggml_transpose(context, ggml_cont(context, ggml_transpose(context, layer.v)));
  layer.compute(layer.graph_of(layer.v));
  ggml_tensor* const padded = ggml_set_zero(ggml_new_tensor_2d(context, GGML_TYPE_F16, 512, 64));
  std::memcpy(padded->data, layer.mask->data, layer.mask->nb[3]);
  layer.mask = padded;
  detail::RelativeError difference;
  difference.add(layer.ours(), std::vector<double>(plain.begin(), plain.end()));
  EXPECT_LE(difference.value(), 1e-5);
}

TEST(GgmlViews, NameWhatDoesNotFit) {
  const Filled layer(small_layer, GGML_TYPE_Q8_0, GGML_TYPE_Q5_0);
  ggml_context* const context = layer.context();
  const auto refused = [&](const char* cause, const ggml_tensor* values) {
    expect_refused(cause, [&] { view_from_ggml(layer.k, values); });
  };
  refused("values has type q5_0; it must be f32, f16, bf16, q8_0 or q4_0", layer.v);
  refused("values is null", nullptr);
  refused("must not be transposed", ggml_transpose(context, layer.k));
  refused("they must agree", ggml_new_tensor_4d(context, GGML_TYPE_F16, 96, 256, 2, 2));
  ggml_set_no_alloc(context, true);
  refused("has no memory yet", ggml_new_tensor_4d(context, GGML_TYPE_F16, 96, 512, 2, 2));
  ggml_set_no_alloc(context, false);

  expect_refused("queries has type q8_0", [&] { queries_from_ggml(layer.k); });
  expect_refused("must follow each other", [&] { queries_from_ggml(ggml_cont(context, layer.q)); });
  expect_refused("queries, for this mask, is 4", [&] { bias_from_ggml(layer.mask, 0, 4); });
  expect_refused("sequence, for this mask, is 2", [&] { bias_from_ggml(layer.mask, 2, 3); });
}

}  // namespace
}  // namespace kvattn::tests
