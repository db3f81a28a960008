// What the preloaded library makes of a node of ggml_lightning_indexer.
#include <gtest/gtest.h>

#include "flash_graph.hpp"

namespace kvattn::tests {
namespace {

/// Null in a release without it.
auto lightning_indexer() {
  using Tensor = ggml_tensor*;
  return reinterpret_cast<Tensor (*)(ggml_context*, Tensor, Tensor, Tensor, Tensor)>(
      dlsym(RTLD_DEFAULT, "ggml_lightning_indexer"));
}

struct IndexerSpec {
  ggml_type keys = GGML_TYPE_F16;
  Index queries = 1;
  Index tokens = 300;
  Index heads = 32;
  Index dim = 128;
  Index sequences = 1;
  Index masks = 1;
  std::function<float(MaskCell)> mask = causal(200);
};

/// Each input is a view, which leaves out its tensor's last query or key, as llama.cpp's may.
class IndexerGraph : public NodeGraph {
 public:
  explicit IndexerGraph(const IndexerSpec& spec, int threads = 3)
      : NodeGraph(threads),
        spec_(spec),
        q_(by_token(GGML_TYPE_F32, {spec.dim, spec.heads, spec.queries + 1, spec.sequences})),
        k_(by_token(spec.keys, {spec.dim, 1, spec.tokens + 1, spec.sequences})),
        w_(by_token(GGML_TYPE_F32, {spec.heads, spec.queries + 1, 1, spec.sequences})) {
    ggml_tensor* const mask =
        ggml_new_tensor_4d(context(), GGML_TYPE_F16, spec.tokens + 1, spec.queries, 1, spec.masks);
    for (Index i = 0, width = spec.tokens + 1; i < ggml_nelements(mask); ++i) {
      static_cast<Half*>(mask->data)[i] =
          Half(spec.mask({i % width, i / width % spec.queries, 0, i / width / spec.queries}));
    }
    node = lightning_indexer()(context(), shortened(q_.tensor->view_src, 2),
                               shortened(k_.tensor->view_src, 2), shortened(w_.tensor->view_src, 1),
                               shortened(mask, 0));
    rebuild();
  }

  /// The relative error of the visible keys' scores. All others must be minus infinity.
  double error(std::span<const float> scores) const {
    EXPECT_EQ(std::ssize(scores), ggml_nelements(node));
    std::vector<float> visible;
    std::vector<double> expected;
    Index shown = 0;
    for (Index i = 0; const float score : scores) {
      const Index row = i / spec_.tokens;
      const double exact =
          score_of({i++ % spec_.tokens, row % spec_.queries, 0, row / spec_.queries});
      if (std::isinf(exact)) {
        shown += score == -INFINITY ? 0 : 1;
      } else {
        visible.push_back(score);
        expected.push_back(exact);
      }
    }
    EXPECT_EQ(shown, 0);
    detail::RelativeError all;
    all.add(visible, expected);
    return all.value();
  }

 private:
  ggml_tensor* shortened(ggml_tensor* whole, std::size_t axis) const {
    std::array lengths = std::to_array(whole->ne);
    --lengths[axis];
    return ggml_view_4d(context(), whole, lengths[0], lengths[1], lengths[2], lengths[3],
                        whole->nb[1], whole->nb[2], whole->nb[3], 0);
  }

  /// In float64, from the keys as they are stored.
  double score_of(MaskCell at) const {
    double score = spec_.mask({at.key, at.query, 0, at.sequence % spec_.masks});
    const float* const key =
        k_.stored.data() + (at.sequence * (spec_.tokens + 1) + at.key) * spec_.dim;
    const Index first = (at.sequence * (spec_.queries + 1) + at.query) * spec_.heads;
    for (Index row = first; row < first + spec_.heads && !std::isinf(score); ++row) {
      const double product =
          std::inner_product(key, key + spec_.dim, q_.stored.data() + row * spec_.dim, 0.0);
      score += std::max(product, 0.0) * w_.stored[detail::to_size(row)];
    }
    return score;
  }

  IndexerSpec spec_;
  Array q_;
  Array k_;
  Array w_;
};

class Indexer : public ::testing::Test {
 protected:
  void SetUp() override {
    if (lightning_indexer() == nullptr) GTEST_SKIP() << "this ggml has no indexer";
  }

  /// As docs/sparse.md states it for the formats that ggml's types are read as.
  static double most_error(ggml_type keys) {
    if (keys == GGML_TYPE_F32) return 1e-6;
    if (keys == GGML_TYPE_BF16) return 5e-3;
    return keys == GGML_TYPE_Q4_0 || keys == GGML_TYPE_Q4_1 ? 2e-2 : 1e-3;
  }

  static void expect_right(const IndexerSpec& spec) {
    SCOPED_TRACE(::testing::Message() << ggml_type_name(spec.keys) << ", " << spec.queries << " of "
                                      << spec.heads << " heads");
    IndexerGraph indexer(spec);
    const double error = indexer.error(indexer.output(Side::preloaded));
    EXPECT_TRUE(indexer.was_taken);
    EXPECT_LE(error, most_error(spec.keys));
  }

  static void expect_left(IndexerGraph& indexer) {
    EXPECT_EQ(indexer.compute(Side::preloaded), GGML_STATUS_SUCCESS);
    EXPECT_FALSE(indexer.was_taken);
  }
};

TEST_F(Indexer, ScoresKeysOfEveryType) {
  for (const ggml_type keys : cache_types()) {
    expect_right({.keys = keys, .heads = 4});
    expect_right({.keys = keys});
    expect_right({.keys = keys, .queries = 5});
  }
}

TEST_F(Indexer, ScoresAPrompt) {
  expect_right({.queries = 70, .tokens = 256, .heads = 8, .dim = 64, .mask = causal(0)});
}

TEST_F(Indexer, ScoresSequencesWithMasksOfTheirOwnOrShared) {
  const auto lengths = [](MaskCell cell) { return causal(50 + 70 * cell.sequence)(cell); };
  for (const Index masks : {1, 2, 4}) {
    expect_right({.queries = masks, .heads = 8, .sequences = 4, .masks = masks, .mask = lengths});
  }
}

TEST_F(Indexer, AddsAnyMask) {
  // The first query sees nothing, and the others see chats that lie apart and then take turns.
  const auto chats = [](MaskCell cell) {
    const Index owner = 1 + (cell.key < 384 ? cell.key / 128 : cell.key % 3);
    return owner == cell.query ? static_cast<float>(cell.key % 5 * 8) : -INFINITY;
  };
  expect_right({.queries = 4, .tokens = 600, .mask = chats});
}

TEST_F(Indexer, IgnoresWhatHiddenCellsHold) {
  for (const ggml_type type : cache_types()) {
    IndexerGraph indexer({.keys = type});
    const std::vector<float> clean = indexer.output(Side::preloaded);
    const ggml_tensor& keys = *indexer.node->src[1];
    for (const int byte : {0xff, 0x7b}) {  // no number, and a large one
      std::memset(static_cast<char*>(keys.data) + 201 * keys.nb[2], byte, 99 * keys.nb[2]);
      EXPECT_EQ(indexer.output(Side::preloaded), clean) << ggml_type_name(type) << ", " << byte;
    }
  }
}

TEST_F(Indexer, GivesTheSameBitsOnAnyNumberOfThreads) {
  const IndexerSpec spec{.queries = 2, .tokens = 4096, .sequences = 2, .mask = causal(4000)};
  const std::vector<float> alone = IndexerGraph(spec, 1).output(Side::preloaded);
  for (const int threads : {2, 7}) {
    EXPECT_EQ(IndexerGraph(spec, threads).output(Side::preloaded), alone);
  }
}

TEST_F(Indexer, IsAsItWasAfterTheCall) {
  IndexerGraph indexer({});
  const ggml_tensor before = *indexer.node;
  indexer.compute(Side::preloaded);
  EXPECT_TRUE(indexer.was_taken);
  EXPECT_EQ(indexer.node->op, before.op);
  EXPECT_TRUE(std::ranges::equal(indexer.node->op_params, before.op_params));
}

TEST_F(Indexer, IsLeftWithAnotherType) {
  IndexerGraph indexer({.keys = GGML_TYPE_Q4_K, .dim = 256});
  expect_left(indexer);
}

TEST_F(Indexer, IsLeftWithAnotherParameterInputOrShape) {
  IndexerGraph indexer({.queries = 2});
  indexer.node->op_params[0] = 1;
  expect_left(indexer);
  indexer.node->op_params[0] = 0;
  indexer.node->src[4] = indexer.node->src[0];
  expect_left(indexer);
  indexer.node->src[4] = nullptr;
  indexer.node->src[2]->nb[1] += sizeof(float);
  expect_left(indexer);
}

}  // namespace
}  // namespace kvattn::tests
