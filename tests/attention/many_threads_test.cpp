// How work is dealt on large machines. Plans show that without such a machine.
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// Of 192 threads, those whose own share has a split to start. The cache is never touched.
int threads_with_work(Index heads, Index tokens, Index queries) {
  const AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {heads, 128}, {1, tokens});
  CacheView view = cache.view();
  view.lengths = {&tokens, 1};
  const Tensor inputs(queries, 4 * heads, 128);
  Tensor outputs(queries, 4 * heads, 128);
  Plan plan;
  plan.prepare(view, {{0, queries}}, inputs, outputs, {}, 192);

  detail::Problem problem;
  problem.queries = inputs;
  problem.outputs = outputs;
  problem.check(view, {{0, queries}}, detail::Stage::appended);
  const int threads = problem.plan(view, 192);
  EXPECT_EQ(threads, plan.threads());
  detail::Schedule& schedule = problem.schedule;
  schedule.make_parallel(192, plan.workspace_bytes() / (4 * detail::Softmax::row_floats(128)));
  int working = 0;
  for (int thread = 0; thread < threads; ++thread) {
    bool has_work = false;
    for (Index i = schedule.share_start(thread, threads);
         i < schedule.share_start(thread + 1, threads); ++i) {
      has_work = has_work || schedule.split(i).index % schedule.split(i).job->branch_splits == 0;
    }
    working += has_work ? 1 : 0;
  }
  return working;
}

TEST(ManyThreads, ShareADecodeStep) {
  EXPECT_GE(threads_with_work(8, 2048, 1), 64);
  for (const Index tokens : {8192, 8193, 9000, 12345, 32768, 131072}) {
    EXPECT_EQ(threads_with_work(8, tokens, 1), 192) << tokens;
  }
}

TEST(ManyThreads, ShareAnyNumberOfQueries) {
  for (Index queries = 2; queries <= 128; ++queries) {
    EXPECT_EQ(threads_with_work(8, 131072, queries), 192) << queries;
  }
}

TEST(ManyThreads, ShareOneKvHead) { EXPECT_EQ(threads_with_work(1, 131072, 1), 192); }

// The number of threads decides how many splits each one merges by itself.
TEST(ManyThreads, ChangeNoBit) {
  for (const Index queries : {1, 9, 40}) {
    Subject subject = make_subject({U8<32>::format}, {F16::format}, {{1, 32}, 8});
    subject.reset(1, 21000);
    subject.append(0, subject.new_tokens(21000));
    const Tensor inputs = subject.new_queries(queries);
    const Tensor expected = subject.attend(0, inputs);
    Plan plan;
    for (const int threads : {2, 3, 5, 64, 192}) {
      Tensor outputs = subject.new_outputs(queries);
      plan.prepare(subject.cache().view(), {{0, queries}}, inputs, outputs, {}, threads);
      for (int i = 0; i < threads; ++i) plan.work(i * 7 % threads, threads);
      expect_same_bits(outputs, expected);
    }
  }
}

// The partial results of all its splits would not fit in two threads' workspace.
TEST(ManyThreads, TwoShareALongLatentSequence) {
  const StoreChoice store{F16::format, Order<0, 2, 1, 3>::layout};
  Index tokens = 131072;
  const AnyDenseCache cache =
      make_cache(store, {store.format, store.layout, true}, {1, 576, 512}, {1, tokens});
  CacheView view = cache.view();
  view.lengths = {&tokens, 1};
  const Tensor inputs(1, 128, 576);
  Tensor outputs(1, 128, 512);
  detail::Problem problem;
  problem.queries = inputs;
  problem.outputs = outputs;
  problem.options.scale = 1;
  problem.check(view, {{0}}, detail::Stage::appended);
  ASSERT_EQ(problem.plan(view, 2), 2);
  problem.schedule.make_parallel(2, /*spare_rows=*/3000);
  EXPECT_EQ(problem.schedule.split(0).job->branches(), 16);
}

}  // namespace
}  // namespace kvattn::tests
