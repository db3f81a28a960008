#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

TEST(Memory, ASteadyDecodeStepAllocatesNothing) {
  const OpenMP threads{2};
  detail::ExecutorRef(threads).run(2, [](int) {});  // OpenMP allocates as it starts its threads
  for (const StoreChoice& store : stores()) {
    AnyDenseCache cache = make_cache(store, store, {2, 64}, {2, 2100});
    const Tensor tokens(2, 2, 64, 1);
    const Tensor queries(2, 8, 64);
    Tensor outputs(2, 8, 64);
    const Tensor chunk(198, 2, 64, 1);
    const auto step = [&] {
      cache.append({{0}, {1}}, tokens, tokens, threads);
      attend(cache, {{0}, {1}}, queries, outputs, threads);
    };
    step();
    const long before = allocation_count();
    for (int i = 0; i < 10; ++i) {
      cache.append(0, chunk, chunk, threads);  // across every length at which a plan changes
      step();
    }
    EXPECT_EQ(allocation_count(), before) << store.name();
  }
}

TEST(Memory, AWorkspaceDoesNotGrowWithTheSequence) {
  AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {1, 64}, {.capacity = 70000});
  const Tensor tokens(7000, 1, 64);
  Tensor outputs(1, 1, 64);
  Plan plan;
  const auto prepare = [&] {
    plan.prepare(cache.view(), {{0}}, tokens.slice(0, 1), outputs, {.causal = false}, 4);
    return plan.workspace_bytes();
  };
  const Index at_first = prepare();
  for (int i = 0; i < 10; ++i) {
    cache.append(0, tokens, tokens);
    EXPECT_EQ(prepare(), at_first);
  }
  EXPECT_LT(at_first, 200000);
}

/// The first `sequences` of a pool, as forks of one with `tokens` rows of MLA.
AnyPagedCache latent_forks(Index sequences, Index tokens) {
  const StoreChoice store{F16::format, Order<0, 2, 1, 3>::layout};
  AnyPagedCache cache = make_paged_cache(to_config(store, {store.format, store.layout, true}),
                                         {1, 576, 512}, {.pages = 64});
  cache.create(0);
  cache.append(0, Random(1).tensor(tokens, 1, 576));
  for (Index id = 1; id < sequences; ++id) cache.fork(0, id);
  return cache;
}

TEST(Memory, AWorkspaceTakesAtMost8MiBAThread) {
  struct Case {
    Index sequences;
    Index tokens;
    int threads;
  };
  for (const Case& of : {Case{256, 16, 64}, {1536, 16, 256}, {64, 4096, 64}, {8, 4096, 2}}) {
    const AnyPagedCache cache = latent_forks(of.sequences, of.tokens);
    std::vector<Request> batch;
    for (Index id = 0; id < of.sequences; ++id) batch.push_back({id});
    const Tensor queries(of.sequences, 128, 576);
    Tensor outputs(of.sequences, 128, 512);
    Plan plan;
    plan.prepare(cache.view(), batch, queries, outputs, {.scale = 1}, of.threads);
    EXPECT_LE(plan.workspace_bytes(), of.threads * (Index{8} << 20)) << of.sequences;
  }
}

TEST(Memory, JobsThatItLeavesNoRoomToShareKeepTheirBits) {
  const AnyPagedCache cache = latent_forks(3, 4096);
  const Tensor queries = Random(2).tensor(3, 128, 576);
  Tensor alone(3, 128, 512);
  Tensor shared = alone;
  attend(cache, {{0}, {1}, {2}}, queries, alone, {.scale = 0.07F});
  attend(cache, {{0}, {1}, {2}}, queries, shared, {.scale = 0.07F}, Threads{2});
  expect_same_bits(shared, alone);
}

}  // namespace
}  // namespace kvattn::tests
