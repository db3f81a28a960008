#include <map>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

std::string kernels_for(const StoreChoice& store, Index dim = 128, const Options& options = {}) {
  const AnyDenseCache cache = make_cache(store, store, {2, dim}, {2, 64});
  Tensor none(0, 2, dim);
  Plan plan;
  plan.prepare(cache.view(), {}, none, none, options);
  return plan.key_kernels() + " " + plan.value_kernels();
}

TEST(Plan, ChoosesDirectKernelsWhereDimOrTokenIsInnermost) {
  const std::map<Precision, std::pair<std::string, std::string>> products = {
      {Precision::f32, {"f32", "f32"}},  {Precision::f16, {"f32", "f32"}},
      {Precision::bf16, {"f32", "f32"}}, {Precision::u8, {"i16", "i16"}},
      {Precision::s8, {"i16", "i16"}},   {Precision::u4, {"i8", "i16"}},
      {Precision::s4, {"i8", "i16"}}};
  const std::string by_innermost[] = {"", "token-innermost/", "", "dim-innermost/"};
  // Intel's vectors multiply bf16 no faster than float32, and the tiles take only many rows.
  const bool has_bf16_dots = detail::has_bf16_products() && std::string_view(isa()) != "amx";
  for (const StoreChoice& store : stores(all_layouts())) {
    const std::string path = store.layout.tiled ? "tiled/" : by_innermost[store.layout.order[3]];
    auto [keys, values] = products.at(store.format.precision);
    if (store.format.precision == Precision::bf16 && has_bf16_dots) {
      // They serve where each lane has a result of its own.
      if (path != "dim-innermost/") keys = "bf16";
      if (path != "token-innermost/") values = "bf16";
    }
    std::string expected = path;
    expected.append(keys).append(" ").append(path).append(values);
    EXPECT_EQ(kernels_for(store), path.empty() ? "decoded/f32 decoded/f32" : expected)
        << store.name();
  }
}

TEST(Plan, KeepsOddHeadSizesOnDirectKernels) {
  EXPECT_EQ(kernels_for({F16::format}, 6), "tiled/f32 tiled/f32");
  EXPECT_EQ(kernels_for({U8<16>::format}, 80), "tiled/i16 tiled/i16");
  EXPECT_EQ(kernels_for({U4<16>::format}, 80), "tiled/i8 tiled/i16");
  EXPECT_EQ(kernels_for({U4<WholeHead>::format}, 80), "tiled/i8 tiled/i16");
  EXPECT_EQ(kernels_for({U4<32>::format}, 96), "tiled/i8 tiled/i16");
  EXPECT_EQ(kernels_for({U8<WholeHead>::format}, 6), "decoded/f32 tiled/i16");
}

TEST(Plan, DecodesForExactArithmetic) {
  EXPECT_EQ(kernels_for({U4<32>::format}, 128, {.arithmetic = Arithmetic::exact}),
            "decoded/f32 decoded/f32");
}

class PlanTest : public ::testing::Test {
 protected:
  PlanTest() {
    subject_.reset(2, 5000);
    subject_.append({{0, 5000}, {1, 3}}, subject_.new_tokens(5003));
  }
  CacheView view() { return subject_.cache().view(); }

  Subject subject_ = make_subject({U8<32>::format}, {F16::format}, {{1, 64}, 8});
  Tensor queries_ = subject_.new_queries(1);
  Tensor outputs_ = subject_.new_outputs(1);
  Plan plan_;
};

TEST_F(PlanTest, OneKvHeadUsesEveryThread) {
  plan_.prepare(view(), {{0}}, queries_, outputs_, {}, 8);
  EXPECT_EQ(plan_.threads(), 8);
}

TEST_F(PlanTest, TheWorkspaceDoesNotGrowWithTheBatch) {
  const auto workspace = [&](Index requests) {
    const Tensor queries = subject_.new_queries(requests);
    Tensor outputs = subject_.new_outputs(requests);
    Plan plan;
    plan.prepare(view(), std::vector<Request>(to_size(requests)), queries, outputs, {}, 2);
    return plan.workspace_bytes();
  };
  EXPECT_EQ(workspace(2000), workspace(200));
}

TEST_F(PlanTest, AHeadHasTheSameBitsOnOneThreadAsSpreadOverMany) {
  const Tensor queries = subject_.new_queries(70);
  Tensor outputs = subject_.new_outputs(70);
  attend(view(), std::vector<Request>(70), queries, outputs, Threads{2});
  attend(view(), 0, queries.slice(69, 1), outputs_, Threads{5});
  expect_same_bits(outputs.slice(69, 1), outputs_);
}

TEST_F(PlanTest, RequestsMayNotShareTheirWeights) {
  const Index heads[] = {1};
  std::vector<float> room(6);
  const auto from = [&](std::size_t first) {
    return Request{.sequence = 1, .weights = {std::span(room).subspan(first), heads, 3}};
  };
  const Tensor queries = subject_.new_queries(2);
  expect_refused("requests 0 and 1 overlap", [&] { subject_.attend({from(0), from(2)}, queries); });
  subject_.attend({from(0), from(3)}, queries);
  EXPECT_NEAR(room[0] + room[1] + room[2], 1, 1e-5);
}

TEST_F(PlanTest, TakesItsWorkAlongWhenMoved) {
  plan_.prepare(view(), {{0}}, queries_, outputs_);
  Plan moved = std::move(plan_);
  EXPECT_EQ(plan_.threads(), 0);
  plan_.work(0, 1);
  moved.work(0, 1);
  expect_same_bits(outputs_, subject_.attend(0, queries_));
}

TEST_F(PlanTest, ATinyCallTakesOneThread) {
  plan_.prepare(view(), {{1}}, queries_, outputs_, {}, 8);
  EXPECT_EQ(plan_.threads(), 1);
}

TEST_F(PlanTest, RunsAgainOnAnyNumberOfRealThreads) {
  const Tensor expected = subject_.attend(0, queries_);
  plan_.prepare(view(), {{0}}, queries_, outputs_, {}, 7);
  for (int run = 0; run < 45; ++run) {
    const int count = 1 + run % 9;
    std::ranges::fill(outputs_.data, 0.0F);
    const auto work = [&](int thread) { plan_.work(thread, count); };
    Threads::run(count, Task(&work));
    expect_same_bits(outputs_, expected);
  }
}

TEST_F(PlanTest, ReadersShareACache) {
  const Tensor expected = subject_.attend(0, queries_);
  const auto read = [&](int) { expect_same_bits(subject_.attend(0, queries_), expected); };
  Threads::run(4, Task(&read));
}

TEST_F(PlanTest, AnExecutorMayAttendWhileItWaits) {
  struct Stealing {
    std::function<void()> other_work;
    static int threads() { return 2; }
    void run(int, Task task) const {
      task(0);
      other_work();
      task(1);
    }
  };
  attend(view(), 0, queries_, outputs_, Stealing{[&] { subject_.attend(1, queries_); }});
  expect_same_bits(outputs_, subject_.attend(0, queries_));
}

TEST_F(PlanTest, BadArgumentsAreNamedAndNothingIsWritten) {
  const Tensor before = outputs_;
  const auto refused = [&](const char* words, Request request, const ConstRows& queries,
                           const Options& options = {}, int threads = 1) {
    plan_.prepare(view(), {{0}}, queries_, outputs_);
    expect_refused(words,
                   [&] { plan_.prepare(view(), {request}, queries, outputs_, options, threads); });
    plan_.work(0, 1);
    expect_same_bits(outputs_, before);
  };
  refused("sequence is 2", {2}, queries_);
  refused("rows in a request is -1", {0, -1}, queries_);
  refused("queries are 1 x 8 x 64 (tokens x heads x dim); they must be 2 x 8 x 64", {0, 2},
          queries_);
  refused("queries are 1 x 8 x 32", {0}, Tensor(1, 8, 32));
  refused("outputs are 1 x 8 x 64", {0}, Tensor(1, 4, 64));
  refused("queries have 0 heads", {0}, Tensor(1, 0, 64));
  refused("queries are null", {0}, rows(static_cast<const float*>(nullptr), 1, 8, 64));
  refused("options.scale is nan", {0}, queries_, {.scale = detail::not_a_number});
  refused("options.window is 0; it must be at least 1, or left out", {0}, queries_, {.window = 0});
  refused("the bias is null", {.bias = {rows(static_cast<const float*>(nullptr), 1, 1, 5000)}},
          queries_);
  refused("threads is 0", {0}, queries_, {}, 0);
}

TEST_F(PlanTest, CausalQueriesNeedTheirOwnTokens) {
  expect_refused("has 3 tokens for 4 causal queries",
                 [&] { subject_.attend(1, subject_.new_queries(4)); });
}

TEST_F(PlanTest, AnEmptyBatchIsNoWork) {
  Tensor none(0, 8, 64);
  EXPECT_NO_THROW(attend(view(), std::vector<Request>{}, none, none, Threads{3}));
}

TEST(Plan, QueryHeadsAreAMultipleOfKvHeads) {
  Subject subject = make_subject({F16::format}, {F16::format}, {{4, 8}, 6});
  subject.reset(1, 1);
  expect_refused("6 heads; that must be a positive multiple of 4",
                 [&] { subject.attend(0, subject.new_queries(1)); });
}

}  // namespace
}  // namespace kvattn::tests
