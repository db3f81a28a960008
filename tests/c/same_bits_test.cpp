// Each field of the C interface means what its namesake in C++ does: the results have the same
// bits.
#include <kvattn/kvattn.hpp>

#include <random>
#include <thread>
#include <vector>

#include "c/support.hpp"

namespace kvattn::tests::c_interface {
namespace {

using Floats = std::vector<float>;

Floats random_floats(Index count, unsigned seed) {
  std::mt19937 random(seed);
  Floats all(static_cast<std::size_t>(count));
  for (float& each : all) each = std::normal_distribution<float>()(random);
  return all;
}

kvattn_tensor to_c(const ConstRows& rows, std::int32_t type = KVATTN_F32) {
  kvattn_tensor tensor = kvattn_rows(rows.data, type, rows.tokens, rows.heads, rows.dim);
  tensor.token_stride = rows.token_stride;
  tensor.head_stride = rows.head_stride;
  tensor.dim_stride = rows.dim_stride;
  return tensor;
}

/// One model on both sides: a layer with a window, one of MLA, and a state.
class CSameBits : public ::testing::Test {
 protected:
  static constexpr Index query_heads = 8;
  static constexpr const char* latent = "u8, values_shared_with_keys=true";

  void SetUp() override {
    const kvattn_layer layers[] = {
        {sizeof *layers, KVATTN_LAYER_KEYS, "compact4", 2, 64, 32, 1200, 4, 100, 0, 0},
        {sizeof *layers, KVATTN_LAYER_KEYS, latent, 2, 64, 32, 0, 0, 0, 0, 0},
        {sizeof *layers, KVATTN_LAYER_STATE, nullptr, 0, 0, 0, 0, 0, 0, 0, 8}};
    const kvattn_budget budget{sizeof budget, 1, 32 << 20, 256};
    const auto prompt = sized<kvattn_prompt>();
    Index reused = 0;
    ASSERT_TRUE(succeeds(kvattn_cache_new(layers, 3, &budget, &theirs.handle)));
    ASSERT_TRUE(succeeds(kvattn_threads_new(2, &threads.handle)));
    for (const Index sequence : {3, 5}) {
      ours.create(sequence);
      ASSERT_TRUE(succeeds(kvattn_sequence_create(theirs, sequence, &prompt, &reused)));
    }
  }

  /// A step on both sides. With `kept`, only those positions of the last request's tokens stay.
  void step(const std::vector<Request>& batch, const std::vector<kvattn_request>& requests,
            Options options = {}, kvattn_options given = sized<kvattn_options>(),
            const std::vector<Index>& kept = {}) {
    const Index n = detail::count_rows(batch);
    const std::vector<std::int32_t> ids(static_cast<std::size_t>(n), 7);
    const Floats inputs = random_floats(n * query_heads * 64, ++seed);
    const ConstRows keys = rows(inputs.data(), n, 2, 64, {.token = 256, .head = 1, .dim = 2});
    const ConstRows values = rows(inputs.data() + 9, n, 2, 32);
    const ConstRows queries =
        rows(inputs.data(), n, query_heads, 64, {.token = 64, .head = n * 64});
    Floats results[2] = {random_floats(n * query_heads * 33, 1),
                         random_floats(n * query_heads * 33, 2)};
    options.lse = std::span(results[0]).subspan(static_cast<std::size_t>(n * query_heads * 32));
    given.lse = results[1].data() + n * query_heads * 32;
    const kvattn_tensor tensors[] = {
        to_c(keys), to_c(values), to_c(queries),
        kvattn_rows(results[1].data(), KVATTN_F32, n, query_heads, 32)};

    Step own = ours.begin(batch, ids);
    OwnedStep other;
    ASSERT_TRUE(succeeds(kvattn_step_begin(theirs, requests.data(), std::ssize(requests),
                                           ids.data(), n, &other.handle)));
    for (const Index layer : {0, 1}) {
      if (layer == 1 && !options.scale) options.scale = given.scale = 0.1F;  // MLA needs one
      own.attend(layer, keys, layer == 0 ? values : ConstRows{}, queries,
                 rows(results[0].data(), n, query_heads, 32), options);
      ASSERT_TRUE(
          succeeds(kvattn_step_attend(other, layer, tensors, layer == 0 ? tensors + 1 : nullptr,
                                      tensors + 2, tensors + 3, &given, threads)));
      EXPECT_TRUE(results[0] == results[1]) << "layer " << layer << " in step " << seed;
    }
    for (const Request& request : batch) count_step(own, other, request.sequence);
    if (!kept.empty()) {
      const Index sequence = batch.back().sequence;
      own.keep(sequence, kept[0], kept);
      ASSERT_TRUE(
          succeeds(kvattn_step_keep(other, sequence, kept[0], kept.data(), std::ssize(kept))));
    }
    own.commit();
    ASSERT_TRUE(succeeds(kvattn_step_commit(other)));
  }

  static void count_step(Step& own, kvattn_step* other, Index sequence) {
    void* state = nullptr;
    ASSERT_TRUE(succeeds(kvattn_step_state(other, 2, sequence, &state)));
    EXPECT_EQ(++*reinterpret_cast<char*>(own.state(2, sequence).data()),
              ++*static_cast<char*>(state));
  }

  static kvattn_request request_of(Index sequence, Index queries) {
    return {sizeof(kvattn_request), 0, sequence, queries, 0, nullptr, 0, nullptr};
  }

  unsigned seed = 0;
  ModelCache ours{{layer_spec(CacheConfig::parse("compact4"), {2, 64, 32}, {1200, 4, 100}),
                   layer_spec(CacheConfig::parse(latent), {2, 64, 32}), state_spec(8)},
                  {32 << 20, 256, false}};
  OwnedCache theirs;
  OwnedThreads threads;
};

TEST_F(CSameBits, WithEachOption) {
  step({{3, 1300}, {5, 10}}, {request_of(3, 1300), request_of(5, 10)});
  const Floats each_head = random_floats(query_heads, 99);
  const auto with = [&](const Options& options, auto field, auto value) {
    auto given = sized<kvattn_options>();
    given.*field = value;
    step({{5, 1}, {3, 20}}, {request_of(5, 1), request_of(3, 20)}, options, given);
  };
  with({.scale = 0.3F}, &kvattn_options::scale, 0.3F);
  with({.causal = false}, &kvattn_options::non_causal, 1);
  with({.window = 50}, &kvattn_options::window, 50);
  with({.keep_first = 2}, &kvattn_options::keep_first, 2);
  with({.softcap = 2}, &kvattn_options::softcap, 2.F);
  with({.alibi_slopes = each_head}, &kvattn_options::alibi_slopes, each_head.data());
  with({.sinks = each_head}, &kvattn_options::sinks, each_head.data());
  with({.arithmetic = Arithmetic::exact}, &kvattn_options::arithmetic, KVATTN_EXACT);
  with({.arithmetic = Arithmetic::relaxed}, &kvattn_options::arithmetic, KVATTN_RELAXED);
  auto sampled = sized<kvattn_options>();
  sampled.sample_below = 0.5F;
  step({{3, 1}}, {request_of(3, 1)}, {.sample_below = 0.5F}, sampled);

  Index used = 0;
  Index live = 0;
  Index size = 0;
  const std::vector<std::int32_t> ids(900, 1);
  ASSERT_TRUE(succeeds(kvattn_cache_bytes(theirs, &used, &live)));
  ASSERT_TRUE(succeeds(kvattn_sequence_step_size(theirs, 5, ids.data(), 900, &size)));
  EXPECT_EQ(used, ours.bytes_used());
  EXPECT_EQ(live, ours.bytes_live());
  EXPECT_EQ(size, ours.step_size(5, ids));
  EXPECT_LT(size, 256);
}

TEST_F(CSameBits, WithMasksAndTrees) {
  step({{3, 100}}, {request_of(3, 100)});
  const Floats added = random_floats(query_heads * 103, 98);
  const kvattn_tensor by_head = kvattn_rows(added.data(), KVATTN_F32, 1, query_heads, 103);
  kvattn_request request = request_of(3, 3);
  request.bias = &by_head;
  request.first_key = 30;
  step({{.sequence = 3,
         .queries = 3,
         .bias = bias(added.data(), 1, query_heads, 103),
         .first_key = 30}},
       {request});

  const bool apart[] = {true, false, false, true};
  const kvattn_tensor mask = kvattn_rows(apart, KVATTN_BOOL, 2, 1, 2);
  request = request_of(3, 2);
  request.bias = &mask;
  request.bias_first_key = 103;
  step({{.sequence = 3, .queries = 2, .bias = bias(apart, 2, 1, 2).starting_at(103)}}, {request});

  const Index parents[] = {-1, 0, 0, 2};
  request = request_of(3, 4);
  request.parents = parents;
  step({{.sequence = 3, .queries = 4, .parents = parents}}, {request}, {}, sized<kvattn_options>(),
       {105, 107, 108});
  step({{3, 1}}, {request_of(3, 1)});
  EXPECT_EQ(ours.length(3), 109);
}

/// MLA's keys in pages of bf16, with queries as [item][head][token][dim]; and several callers who
/// share the view and the pool.
TEST(CSameBitsInArrays, ForSeveralCallers) {
  constexpr Index n = 40;
  const Floats inputs = random_floats(2 * 8 * n * 64, 1);
  const ConstRows keys = rows(inputs.data(), 2 * n, 1, 64);
  const ConstRows item = rows(inputs.data(), n, 8, 64, {.token = 64, .head = n * 64});
  const Index lengths[] = {n, n};
  const std::int32_t pages[] = {5, 0, 3, 1, 4, 2};
  std::vector<BFloat16> memory(2 * 6 * 16 * 64);

  const auto store = store_view<BF16, Order<0, 1, 2, 3>>(memory.data(), {6, 16, 1, 64});
  const WritableCacheView own{store, shared_with_keys(store, 48), lengths, {pages, 3}};
  Floats expected(2 * n * 8 * 48);
  write(own, {{0, n}, {1, n}}, keys);
  attend(own, {{0, n}, {1, n}}, batch_of(item, 2, 8 * n * 64), rows(expected.data(), 2 * n, 8, 48),
         {.scale = 0.1F});

  kvattn_tensor key_array = kvattn_rows(&memory[memory.size() / 2], KVATTN_BF16, 16, 1, 64);
  key_array.items = 6;
  kvattn_tensor value_array = key_array;
  value_array.dim = 48;
  const kvattn_tables tables{sizeof tables, 0, 2, lengths, pages, 3};
  auto first = sized<kvattn_request>();
  first.queries = n;
  kvattn_request requests[] = {first, first};
  requests[1].sequence = 1;
  const kvattn_tensor new_keys = to_c(keys);
  kvattn_tensor queries = to_c(item);
  queries.items = 2;
  auto options = sized<kvattn_options>();
  options.scale = 0.1F;
  OwnedView view;
  OwnedThreads threads;
  ASSERT_TRUE(succeeds(kvattn_threads_new(3, &threads.handle)));
  ASSERT_TRUE(succeeds(kvattn_view_arrays(&key_array, &value_array, &view.handle)));
  ASSERT_TRUE(succeeds(kvattn_write(view, &tables, requests, 2, &new_keys, nullptr, threads)));

  const auto call_often = [&] {
    for (int i = 0; i < 20; ++i) {
      Floats result(expected.size());
      const kvattn_tensor outputs = kvattn_rows(result.data(), KVATTN_F32, 2 * n, 8, 48);
      EXPECT_TRUE(succeeds(
          kvattn_attend(view, &tables, requests, 2, &queries, &outputs, &options, threads)));
      EXPECT_TRUE(result == expected);
    }
  };
  std::thread other(call_often);
  call_often();
  other.join();
}

}  // namespace
}  // namespace kvattn::tests::c_interface
