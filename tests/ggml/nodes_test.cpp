// Which nodes the preloaded library takes, and what it makes of them.
#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

#include "flash_graph.hpp"

namespace kvattn::tests {
namespace {

/// A precision of ours whose arithmetic may be as far off.
Precision precision_like(ggml_type type) {
  if (type == GGML_TYPE_BF16) return Precision::bf16;
  return ggml_blck_size(type) > 1 ? Precision::s8 : Precision::f32;
}

double difference(std::span<const float> ours, std::span<const float> stock) {
  detail::RelativeError error;
  error.add(ours, std::vector<double>(stock.begin(), stock.end()));
  return error.value();
}

void expect_accurate(const FlashGraph& flash, const NodeSpec& spec, std::span<const float> ours) {
  const detail::Accuracy accuracy = flash.accuracy(ours);
  EXPECT_LE(accuracy.arithmetic.value(),
            accuracy.allowed(precision_like(spec.keys), precision_like(spec.values)));
}

void expect_taken(const NodeSpec& spec) {
  SCOPED_TRACE(::testing::Message() << ggml_type_name(spec.keys) << '/'
                                    << ggml_type_name(spec.values) << ", " << spec.queries);
  FlashGraph flash(spec);
  const std::vector<float> ours = flash.output(Side::preloaded);
  EXPECT_TRUE(flash.was_taken);
  expect_accurate(flash, spec, ours);

  // ggml rounds the queries to 8 bits for quantized keys, and sums f16 values in f16.
  const std::vector<float> stock = flash.output(Side::stock);
  EXPECT_FALSE(flash.was_taken);
  EXPECT_LE(difference(ours, stock), std::max(2 * flash.accuracy(ours).storage.value(), 1e-2));
}

/// For a graph that the test has changed, and that has floats.
void expect_as_stock(FlashGraph& flash) {
  const std::vector<float> ours = flash.output(Side::preloaded);
  EXPECT_TRUE(flash.was_taken);
  EXPECT_LE(difference(ours, flash.output(Side::stock)), 1e-2);
}

/// For one query and for a prompt, in floats and in both kinds of block.
void expect_always_taken(NodeSpec spec) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    for (const Index queries : {1, 70}) {
      spec.keys = spec.values = type;
      spec.queries = queries;
      expect_taken(spec);
    }
  }
}

void expect_left(FlashGraph& flash) {
  const std::vector<float> stock = flash.output(Side::stock);
  ASSERT_FALSE(stock.empty());
  EXPECT_EQ(flash.output(Side::preloaded), stock);
  EXPECT_FALSE(flash.was_taken);
}

void expect_left(const NodeSpec& spec) {
  FlashGraph flash(spec);
  expect_left(flash);
}

TEST(Taken, EveryMixOfTypes) {
  for (const ggml_type keys : cache_types()) {
    for (const ggml_type values : cache_types()) {
      for (const Index queries : {1, 5}) {
        expect_taken({.keys = keys,
                      .values = values,
                      .queries = queries,
                      .tokens = 256,
                      .mask = causal(140)});
      }
    }
  }
}

TEST(Taken, APromptInEveryType) {
  for (const ggml_type type : cache_types()) {
    expect_taken({.keys = type, .values = type, .queries = 70, .tokens = 256, .mask = causal(140)});
  }
}

TEST(Taken, AValueThatIsNoNumberSpoilsOnlyTheQueriesThatSeeIt) {
  for (const ggml_type type : cache_types()) {
    for (const Index queries : {2, 70}) {
      FlashGraph flash({.values = type, .queries = queries, .mask = causal(100)});
      const std::vector<float> clean = flash.output(Side::preloaded);
      const ggml_tensor& values = *flash.node->src[2];
      const auto last = detail::to_size(100 + queries - 1);
      std::memset(static_cast<char*>(values.data) + last * values.nb[1], 0xff, values.nb[1]);
      const std::vector<float> spoiled = flash.output(Side::preloaded);
      const std::size_t others = clean.size() - clean.size() / detail::to_size(queries);
      EXPECT_LE(difference(std::span(spoiled).first(others), std::span(clean).first(others)), 1e-3)
          << ggml_type_name(type);
      EXPECT_TRUE(std::isnan(spoiled.back())) << ggml_type_name(type);
    }
  }
}

TEST(Taken, WithAnyPrecisionOfItsSums) {
  const NodeSpec spec{.mask = causal(400)};
  FlashGraph flash(spec);
  for (const int precision : {10, 15, 20}) {  // f32, bf16 and f16
    flash.node->op_params[3] = precision;
    expect_accurate(flash, spec, flash.output(Side::preloaded));
    EXPECT_TRUE(flash.was_taken);
  }
}

TEST(Taken, RoundsOnlyIfAsked) {
  FlashGraph flash({.queries = 70, .mask = causal(400)});
  const double error = flash.accuracy(flash.output(Side::preloaded)).arithmetic.value();
  const char* const setting = std::getenv("KVATTN_GGML_ARITHMETIC");
  const bool is_relaxed = setting != nullptr && std::string_view(setting) == "relaxed";
  EXPECT_LE(error, is_relaxed ? 0.02 : 1e-5);
  if (is_relaxed && detail::has_bf16_products()) {
    EXPECT_GT(error, 1e-4);
  }
}

TEST(Taken, WithoutAMask) { expect_always_taken({.tokens = 300, .query_heads = 3, .heads = 3}); }

TEST(Taken, AWindow) { expect_always_taken({.mask = causal(400, 150)}); }

TEST(Taken, AMaskThatTheGraphCasts) {
  expect_always_taken({.mask = causal(400), .casts_mask = true});
}

TEST(Taken, AMaskOfNumbersForEachHead) {
  const auto numbers = [](MaskCell cell) {
    return static_cast<float>((cell.key + cell.query + 3 * cell.head) % 8) / 4;
  };
  expect_always_taken({.mask = numbers, .mask_heads = 8});
  expect_always_taken({.sequences = 2, .mask = numbers, .mask_heads = 2, .has_sinks = true});
}

TEST(Taken, AMaskThatTheGraphComputes) {
  FlashGraph flash({.queries = 3, .mask = [](MaskCell cell) {
                      return cell.key % 5 == 0 ? -INFINITY : static_cast<float>(cell.key % 3);
                    }});
  ggml_tensor*& mask = flash.node->src[3];
  mask = ggml_add(flash.context(), mask, mask);
  flash.rebuild();
  expect_as_stock(flash);
}

TEST(Taken, AMaskThatTheGraphChangesBetweenTwoNodes) {
  FlashGraph flash({.mask = causal(400)});
  const FlashGraph other({.mask = causal(400, 100)});
  ggml_tensor* const first = flash.node;
  ggml_tensor* const change = ggml_cpy(flash.context(), other.node->src[3], first->src[3]);
  flash.node = ggml_flash_attn_ext(flash.context(), first->src[0], first->src[1], first->src[2],
                                   first->src[3], 1, 0, 0);
  flash.rebuild({first, change});
  expect_as_stock(flash);
}

TEST(Taken, Sinks) { expect_always_taken({.mask = causal(400, 128), .has_sinks = true}); }

TEST(Taken, ASoftcap) { expect_always_taken({.mask = causal(400), .softcap = 1.5}); }

TEST(Taken, ValuesOfAnotherSize) {
  expect_always_taken({.key_dim = 96, .value_dim = 32, .mask = causal(400)});
}

TEST(Taken, Mla) {
  NodeSpec spec{.heads = 1, .key_dim = 160, .value_dim = 128, .mask = causal(200), .latent = true};
  expect_always_taken(spec);
  spec.queries = 2;
  for (const ggml_type type : cache_types()) {
    spec.keys = spec.values = type;
    expect_taken(spec);
  }
}

TEST(Taken, KeysThatEachQueryHasChosen) {
  const auto chosen = [](MaskCell cell) {
    return (cell.key * cell.key + 7 * cell.key * cell.query + cell.sequence) % 13 == 4 ? 0
                                                                                       : -INFINITY;
  };
  expect_always_taken({.query_heads = 32,
                       .heads = 1,
                       .key_dim = 96,
                       .sequences = 2,
                       .mask = chosen,
                       .casts_mask = true,
                       .has_sinks = true,
                       .latent = true});
}

TEST(Taken, SequencesInStreamsOfTheirOwn) {
  const auto lengths = [](MaskCell cell) { return causal(150 + 100 * cell.sequence)(cell); };
  NodeSpec spec{.query_heads = 4, .sequences = 3, .mask = lengths};
  expect_always_taken(spec);
  spec.queries_by_head = true;
  expect_always_taken(spec);
}

TEST(Taken, SequencesThatOnlyTheMaskTellsApart) {
  const auto blocks = [](MaskCell cell) {
    return cell.key / 170 == cell.query % 3 ? 0 : -INFINITY;
  };
  const auto interleaved = [](MaskCell cell) {
    return cell.key % 2 == cell.query % 2 ? 0 : -INFINITY;
  };
  expect_always_taken({.mask = blocks});
  expect_always_taken({.mask = interleaved});
}

TEST(Taken, SequencesWithListsOfRows) {
  if (flash_attention_with_rows() == nullptr) GTEST_SKIP() << "this ggml has no row lists";
  // They share a prompt, and then take turns, the later tokens in the earlier rows.
  const auto row = [](MaskCell cell) -> Index {
    if (cell.key >= 480) return -1;
    return cell.key < 300 ? 7 + cell.key : 900 - 2 * (cell.key - 300) - cell.sequence;
  };
  expect_always_taken({.sequences = 2, .mask = causal(300), .row = row, .has_sinks = true});
  expect_always_taken({.mask = causal(400), .row = [](MaskCell cell) { return cell.key / 2; }});
  expect_always_taken({.sequences = 2, .mask = causal(400), .row = [](MaskCell cell) {
                         return 2 * cell.key + cell.sequence;
                       }});
}

TEST(Taken, AListOfRowsThatTheGraphWrites) {
  if (flash_attention_with_rows() == nullptr) GTEST_SKIP() << "this ggml has no row lists";
  FlashGraph flash({.mask = causal(400), .row = [](MaskCell cell) { return cell.key; }});
  const FlashGraph other({.mask = causal(400), .row = [](MaskCell cell) { return 2 * cell.key; }});
  flash.rebuild({ggml_cpy(flash.context(), other.node->src[5], flash.node->src[5])});
  expect_as_stock(flash);
}

TEST(Taken, ARowThatDoesNotExistFailsTheGraph) {
  if (flash_attention_with_rows() == nullptr) GTEST_SKIP() << "this ggml has no row lists";
  for (const int stray : {-1, 1024}) {
    FlashGraph flash({.mask = causal(400), .row = [](MaskCell cell) { return cell.key; }});
    int& row = static_cast<int*>(flash.node->src[5]->data)[70];
    row = stray;
    EXPECT_EQ(flash.compute(Side::preloaded), GGML_STATUS_FAILED);
    row = 0;
    expect_as_stock(flash);
  }
}

TEST(Taken, RandomShapesMasksAndLists) {
  for (unsigned seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](Index end) {
      return static_cast<Index>(random() % detail::to_size(end));
    };
    const std::vector<ggml_type> types = cache_types();
    NodeSpec spec{.keys = types[detail::to_size(below(std::ssize(types)))],
                  .values = types[detail::to_size(below(std::ssize(types)))],
                  .queries = 1 + below(seed % 8 == 0 ? 40 : 4),
                  .tokens = 1 + below(300),
                  .heads = 1 + below(3),
                  .key_dim = 32 * (1 + below(3)),
                  .value_dim = 32 * (1 + below(2)),
                  .sequences = 1 + below(3),
                  .casts_mask = true,  // so that it is taken however sparse it is
                  .has_sinks = below(4) == 0,
                  .queries_by_head = below(4) == 0};
    spec.query_heads = spec.heads * (1 + below(4));
    if (below(5) == 0) spec.mask_heads = spec.heads;
    spec.mask = [stretch = 1 + below(40), chats = 1 + below(4),
                 biased = below(3) == 0](MaskCell at) {
      const Index mixed = (at.key / stretch * 7919 + at.head + at.sequence) % 101;
      if (mixed > 30 && mixed % chats != at.query % chats) return -INFINITY;
      return biased && at.key % 7 == 0 ? 1.5F : 0.0F;
    };
    if (below(2) == 0 && flash_attention_with_rows() != nullptr) {
      spec.row = [rows = 2 * spec.tokens, step = 1 + below(3)](MaskCell cell) {
        return (cell.key * step + 50 * cell.sequence) % rows;
      };
    }
    FlashGraph flash(spec, static_cast<int>(1 + below(4)));
    expect_accurate(flash, spec, flash.output(Side::preloaded));
    EXPECT_TRUE(flash.was_taken);
  }
}

TEST(Taken, AChatThatHasOnlyJustBegun) { expect_always_taken({.mask = causal(2)}); }

TEST(Taken, AQueryThatSeesNothing) {
  expect_taken(
      {.queries = 5, .mask = [](MaskCell cell) { return cell.query == 2 ? -INFINITY : 0; }});
}

TEST(Left, OtherTypes) {
  expect_left({.keys = GGML_TYPE_Q4_K, .key_dim = 256, .mask = causal(400)});
  expect_left({.values = GGML_TYPE_Q4_K, .value_dim = 256, .mask = causal(400)});
}

TEST(Left, Alibi) {
  expect_left({.mask = [](MaskCell cell) { return static_cast<float>(-cell.key); }, .max_bias = 8});
}

TEST(Left, AnUnknownParameterOrInput) {
  FlashGraph flash({.mask = causal(400)});
  flash.node->op_params[9] = 1;
  expect_left(flash);
  flash.node->op_params[9] = 0;
  flash.node->src[7] = flash.node->src[0];
  expect_left(flash);
}

TEST(Sparse, ABoundOnTheKeysIsTakenIfGgmlHasOne) {
  const NodeSpec spec{.mask = causal(400, 100)};
  FlashGraph flash(spec);
  const auto set_bound = reinterpret_cast<void (*)(ggml_tensor*, std::int32_t)>(
      dlsym(RTLD_DEFAULT, "ggml_flash_attn_ext_set_n_kv_max"));
  if (set_bound == nullptr) {
    flash.node->op_params[4] = 100;
    return expect_left(flash);
  }
  set_bound(flash.node, 100);
  expect_accurate(flash, spec, flash.output(Side::preloaded));
  EXPECT_TRUE(flash.was_taken);
}

TEST(Left, WhatGgmlRunsFaster) {
  const auto scattered = [](MaskCell cell) { return cell.key % 64 == 0 ? 0 : -INFINITY; };
  expect_left({.tokens = 4096, .query_heads = 2, .mask = scattered});
}

}  // namespace
}  // namespace kvattn::tests
